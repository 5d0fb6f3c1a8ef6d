//! The compiled kernel. Each module matches the file of the same name in `sidecar/kernel/python`, which defines
//! what it must do. A few have no twin, because they only make it faster. Only `bindings` knows about Python.
//!
//! A folder uses only those after it here: `bindings`, `condense`, `keys`, `bridge`, `formats`, `records`, `text`,
//! `values`.

#![forbid(unsafe_code)]

#[cfg(feature = "python")]
mod bindings;
pub mod bridge;
pub mod condense;
pub mod error;
pub mod formats;
pub mod keys;
pub mod records;
pub mod text;
pub mod types;
pub mod values;
