//! Digests of records, and the table of those that have been seen.

pub mod fingerprints;
pub mod keyer;
pub mod table;
