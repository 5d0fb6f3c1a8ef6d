//! Searches and masks text, and encodes values for comparison.

pub mod canonical;
pub mod masks;
pub mod pattern;
pub(crate) mod prose;
pub mod recognizer;
pub(crate) mod search;
