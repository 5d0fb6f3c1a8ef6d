//! Records on their way to a next hop of another protocol.

use pyo3::prelude::*;

use super::chunk::PyChunk;
use super::run;
use crate::bridge;

/// Fluent Bit's metadata and groups become fields.
#[pyfunction]
pub fn flatten_entries(py: Python, chunk: &PyChunk, max_bytes: usize) -> PyResult<PyChunk> {
    Ok(PyChunk(run(py, chunk.0.len(), || bridge::flatten_entries(&chunk.0, max_bytes))?))
}

/// An event's metadata becomes a field.
#[pyfunction]
pub fn flatten_vector(py: Python, chunk: &PyChunk, max_bytes: usize) -> PyResult<PyChunk> {
    Ok(PyChunk(run(py, chunk.0.len(), || bridge::flatten_vector(&chunk.0, max_bytes))?))
}

/// A log's resource and scope become fields.
#[pyfunction]
pub fn flatten_otlp(py: Python, chunk: &PyChunk, body_name: &[u8], max_bytes: usize) -> PyResult<PyChunk> {
    Ok(PyChunk(run(py, chunk.0.len(), || bridge::flatten_otlp(&chunk.0, body_name, max_bytes))?))
}

/// Flat records as `[time, record]` entries.
#[pyfunction]
pub fn write_entries(py: Python, chunk: &PyChunk, now_ns: i64, max_bytes: usize) -> PyResult<Vec<u8>> {
    Ok(run(py, chunk.0.len(), || bridge::write_entries(&chunk.0, now_ns, max_bytes))?)
}

/// Flat records as a batch of Vector's events.
#[pyfunction]
pub fn write_vector(py: Python, chunk: &PyChunk, now_ns: i64, max_bytes: usize) -> PyResult<Vec<u8>> {
    Ok(run(py, chunk.0.len(), || bridge::write_vector(&chunk.0, now_ns, max_bytes))?)
}

/// Flat records as an OTLP export.
#[pyfunction]
pub fn write_otlp(py: Python, chunk: &PyChunk, now_ns: i64, max_bytes: usize) -> PyResult<Vec<u8>> {
    Ok(run(py, chunk.0.len(), || bridge::write_otlp(&chunk.0, now_ns, max_bytes))?)
}
