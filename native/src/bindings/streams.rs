//! From bytes to chunks, and back.

use bytes::Bytes;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use pyo3::types::PyBytes;

use super::chunk::PyChunk;
use super::convert::joined;
use super::{RECORD_BYTES, run};
use crate::formats::{entries, lines, protobufs};
use crate::types::{Bounds, Shape};
use crate::values::{paths, walk};

/// Finds where values end in a stream. It reads each byte once, however the stream is cut.
#[pyclass(name = "Splitter", module = "sidecar.kernel._native")]
pub struct PySplitter(walk::Splitter);

#[pymethods]
impl PySplitter {
    #[new]
    fn new() -> Self {
        Self(walk::Splitter::default())
    }

    fn feed(&mut self, py: Python, data: PyBackedBytes) -> usize {
        run(py, data.len() / RECORD_BYTES, || self.0.feed(&data))
    }

    #[getter]
    fn broken(&self) -> bool {
        self.0.broken
    }

    #[getter]
    fn missing_bytes(&self) -> u64 {
        self.0.missing_bytes()
    }
}

/// Where the value at `at` ends.
#[pyfunction]
pub fn skip(data: PyBackedBytes, at: usize) -> PyResult<usize> {
    Ok(walk::skip(&data, at)?)
}

/// The value of a map's member, as msgpack.
#[pyfunction]
pub fn member<'a>(map: &'a [u8], name: &[u8]) -> Option<&'a [u8]> {
    paths::member(map, name)
}

/// Read `count` entries, or all of them, and return where they end. `bare` also accepts a map with no time.
#[pyfunction]
#[pyo3(signature = (data, start, count, tag, bounds, bare = false))]
pub fn read_entries(
    py: Python,
    data: PyBackedBytes,
    start: usize,
    count: Option<usize>,
    tag: &[u8],
    bounds: Bounds,
    bare: bool,
) -> PyResult<(PyChunk, usize)> {
    let data = Bytes::from_owner(data);
    let records = count.unwrap_or(data.len().saturating_sub(start) / RECORD_BYTES);
    let (chunk, end) = run(py, records, || entries::read_entries(&data, start, count, tag, &bounds, bare))?;
    Ok((PyChunk(chunk), end))
}

/// Read `[tag, time, record]` frames up to the first other or invalid frame, and return where they end.
#[pyfunction]
pub fn read_messages(py: Python, data: PyBackedBytes, start: usize, bounds: Bounds) -> (PyChunk, usize) {
    let records = data.len().saturating_sub(start) / RECORD_BYTES;
    let (chunk, end) = run(py, records, || entries::read_messages(&data, start, &bounds));
    (PyChunk(chunk), end)
}

/// A record for each line of text or of JSON.
#[pyfunction]
pub fn read_lines(py: Python, data: PyBackedBytes, as_json: bool, tag: &[u8], bounds: Bounds) -> PyChunk {
    let data = Bytes::from_owner(data);
    PyChunk(run(py, data.len() / RECORD_BYTES, || lines::read_lines(&data, as_json, tag, &bounds)))
}

/// A record for each of a batch of Vector's events.
#[pyfunction]
pub fn read_vector(py: Python, data: PyBackedBytes, bounds: Bounds) -> PyResult<PyChunk> {
    let data = Bytes::from_owner(data);
    Ok(PyChunk(run(py, data.len() / RECORD_BYTES, || protobufs::read_vector(&data, &bounds))?))
}

/// A record for each log of an OTLP export.
#[pyfunction]
pub fn read_otlp(py: Python, data: PyBackedBytes, tag: &[u8], bounds: Bounds) -> PyResult<PyChunk> {
    let data = Bytes::from_owner(data);
    Ok(PyChunk(run(py, data.len() / RECORD_BYTES, || protobufs::read_otlp(&data, tag, &bounds))?))
}

/// Whether any record has metadata or a group, which `[time, record]` has no place for.
#[pyfunction]
pub fn has_metadata(chunk: &PyChunk) -> bool {
    entries::has_metadata(&chunk.0)
}

/// Return the packed records and the number of values, including group markers.
#[pyfunction]
pub fn pack_entries<'py>(py: Python<'py>, chunk: &PyChunk, shape: Shape) -> PyResult<(Bound<'py, PyBytes>, usize)> {
    joined(py, |put| entries::pack_entries(&chunk.0, shape, put))
}
