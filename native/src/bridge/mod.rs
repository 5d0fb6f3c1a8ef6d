//! Converts between protocols by way of flat records, which have all their fields in their bodies.

mod forward;
mod otlp;
mod values;
mod vector;

pub use forward::{flatten_entries, write_entries};
pub use otlp::{Conventions, Name, flatten_otlp, write_otlp};
pub use vector::{flatten_vector, write_vector};
