//! What `aggregate` and `join` use to handle many records in one step.

use std::borrow::Cow;

use pyo3::exceptions::{PyIndexError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::PyBytes;

use super::chunk::PyChunk;
use super::convert::{Size, one_each};
use crate::records::groups::{Groups, Timing};
use crate::records::json_out::JsonWriter;
use crate::types::Path;
use crate::values::walk;

#[pyclass(name = "Groups", module = "sidecar.kernel._native", frozen)]
pub struct PyGroups(Groups);

#[pymethods]
impl PyGroups {
    #[new]
    #[pyo3(signature = (chunk, digests, now_ns = 0, record_clock = true, items = None))]
    fn new(
        chunk: &PyChunk,
        digests: &[u8],
        now_ns: i64,
        record_clock: bool,
        items: Option<Vec<Option<Bound<PyBytes>>>>,
    ) -> PyResult<Self> {
        let (chunk, (digests, _)) = (&chunk.0, digests.as_chunks());
        one_each(chunk, digests.len())?;
        items.iter().try_for_each(|items| one_each(chunk, items.len()))?;
        let times = chunk.rows().iter().map(|row| row.time_ns.filter(|_| record_clock).unwrap_or(now_ns));
        let sizes = items.map(|items| items.iter().map(|item| Some(item.as_ref()?.as_bytes().len())).collect());
        Ok(Self(Groups::new(digests, times.collect(), sizes)))
    }

    fn firsts(&self) -> &[u8] {
        &self.0.firsts
    }

    fn following(&self) -> &Vec<usize> {
        &self.0.following
    }

    fn ahead(&self, mask: &[u8], within: Size) -> Vec<u8> {
        self.0.ahead(mask, within.limit())
    }

    fn run(
        &self,
        start: usize,
        stop: Size,
        most: Size,
        max_bytes: Size,
        window: (i64, u128),
        timeout: (i64, u128),
    ) -> Vec<usize> {
        let timing = Timing { opened_ns: window.0, window_ns: window.1, last_ns: timeout.0, timeout_ns: timeout.1 };
        self.0.run(start, stop.limit(), most.limit(), max_bytes.limit(), timing)
    }
}

/// Return how many of the first records fit the layout, and a msgpack array of each wanted field's values in them.
#[pyfunction]
pub fn gather(chunk: &PyChunk, indexes: Vec<usize>, layout: &[u8], max_bytes: Size) -> PyResult<(usize, Vec<u8>)> {
    let chunk = &chunk.0;
    if indexes.iter().any(|&index| index >= chunk.len()) {
        return Err(PyIndexError::new_err("list index out of range"));
    }
    let bodies = indexes.iter().map(|&index| chunk.record(&chunk.rows()[index]).body);
    crate::records::gather::gather(bodies, layout, max_bytes.limit())
        .ok_or_else(|| PyValueError::new_err("not a layout"))
}

/// Each record's value at `path` as text: the bytes of a string or a binary, or else compact JSON.
#[pyfunction]
pub fn read_texts<'py>(py: Python<'py>, chunk: &PyChunk, path: Path) -> Vec<Option<Bound<'py, PyBytes>>> {
    let values: Vec<Option<Cow<[u8]>>> = chunk.0.read(&path).collect();
    let mut writer = JsonWriter::default();
    let texts = values.iter().map(|value| {
        let value = value.as_deref()?;
        let text = walk::text_or_binary(value).filter(|_| walk::skip(value, 0).ok() == Some(value.len()));
        Some(PyBytes::new(py, text.or_else(|| writer.write(value))?))
    });
    texts.collect()
}
