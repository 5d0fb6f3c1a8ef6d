//! Reads and edits single msgpack values.

pub(crate) mod embedded;
pub(crate) mod json_text;
pub(crate) mod numbers;
pub mod paths;
pub mod times;
pub mod walk;
