//! Vector's events and OTLP's logs, transcoded from the wire to msgpack. A record's source is its whole field.
//!
//! The field numbers are those of `protos/sidecar/peers`.

mod otlp;
mod values;
mod vector;
pub(crate) mod wire;

pub(crate) use otlp::hex;
pub use otlp::read_otlp;
pub(crate) use values::TIMESTAMP;
pub use vector::read_vector;
pub(crate) use vector::vector_metadata;
