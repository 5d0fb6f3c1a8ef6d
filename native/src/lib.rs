//! The compiled kernel. Each module matches the file of the same name in `sidecar/kernel/python`, which defines
//! what it must do. Only `bindings` knows about Python.

#![forbid(unsafe_code)]

#[cfg(feature = "python")]
mod bindings;
pub mod bridge;
pub mod canonical;
pub mod chunk;
pub mod columns;
pub mod condense;
mod embedded;
pub mod entries;
pub mod envelopes;
pub mod error;
pub mod fingerprints;
pub mod gather;
pub mod groups;
mod held;
pub mod json_out;
pub mod keys;
pub mod lines;
pub mod masks;
mod numbers;
pub mod paths;
pub mod pattern;
mod prose;
pub mod protobufs;
mod search;
pub mod table;
pub mod times;
pub mod types;
pub mod walk;
