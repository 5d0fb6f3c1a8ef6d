//! Records on their way to a next hop of another protocol.

use std::collections::HashMap;

use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;

use super::chunk::PyChunk;
use super::run;
use crate::bridge::{self, Conventions, Name};

fn names(keys: Vec<String>) -> Vec<Name> {
    keys.iter().map(|key| key.as_str().into()).collect()
}

fn read_conventions(py: Python) -> PyResult<Conventions> {
    let module = py.import("sidecar.kernel.conventions")?;
    let listed = |tuple: &str| module.getattr(tuple)?.extract().map(names);
    let scales: Vec<(Vec<String>, HashMap<String, u32>)> = module.getattr("SEVERITY_SCALES")?.extract()?;
    let severity_scales = scales.into_iter().map(|(keys, scale)| {
        (names(keys), scale.into_iter().map(|(level, number)| (level.into_bytes(), number)).collect())
    });
    Ok(Conventions {
        text: listed("TEXT")?,
        level: listed("LEVEL")?,
        otlp_severity_number: listed("OTLP_SEVERITY_NUMBER")?,
        severity_scales: severity_scales.collect(),
        trace_id: listed("TRACE_ID")?,
        span_id: listed("SPAN_ID")?,
    })
}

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
    static CONVENTIONS: PyOnceLock<Conventions> = PyOnceLock::new();
    let conventions = CONVENTIONS.get_or_try_init(py, || read_conventions(py))?;
    Ok(run(py, chunk.0.len(), || bridge::write_otlp(&chunk.0, now_ns, max_bytes, conventions))?)
}
