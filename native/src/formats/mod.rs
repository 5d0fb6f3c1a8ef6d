//! Turns bytes into chunks, and chunks into bytes.

pub mod columns;
pub mod entries;
pub mod envelopes;
pub mod lines;
pub mod protobufs;
