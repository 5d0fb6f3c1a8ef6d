//! Chunks of records, and what rules do with a whole chunk.

pub mod chunk;
pub(crate) mod counts;
pub mod gather;
pub mod groups;
pub(crate) mod held;
pub mod json_out;
pub(crate) mod memory;
