use std::borrow::Cow;
use std::collections::hash_map::Entry;
use std::sync::Arc;

use foldhash::HashMap;
use pyo3::exceptions::PyIndexError;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use pyo3::types::{PyBytes, PyTuple};

use super::convert::{Size, chunk_from_python, joined, one_each, origin_to_python, record_to_python};
use super::keys::PyPattern;
use super::run;
use crate::records::chunk::Chunk;
use crate::types::{Bounds, Path};
use crate::values::{paths, walk};

/// A chunk is immutable, and may keep its whole input buffer in memory. `records()` returns copies.
#[pyclass(name = "Chunk", module = "sidecar.kernel._native", frozen)]
pub struct PyChunk(pub Chunk);

#[pymethods]
impl PyChunk {
    #[new]
    #[pyo3(signature = (records = Vec::new()))]
    fn new(records: Vec<Bound<PyAny>>) -> PyResult<Self> {
        chunk_from_python(&records).map(Self)
    }

    fn __len__(&self) -> usize {
        self.0.len()
    }

    #[staticmethod]
    fn merge(chunks: Vec<Bound<Self>>) -> Self {
        Self(Chunk::merge(&chunks.iter().map(|chunk| &chunk.get().0).collect::<Vec<_>>()))
    }

    fn records<'py>(&self, py: Python<'py>) -> PyResult<Vec<Bound<'py, PyAny>>> {
        let mut origins = HashMap::default();
        let records = self.0.records().map(|record| match origins.entry(Arc::as_ptr(record.origin)) {
            Entry::Occupied(made) => record_to_python(&record, made.get()),
            Entry::Vacant(place) => record_to_python(&record, place.insert(origin_to_python(py, record.origin)?)),
        });
        records.collect()
    }

    fn record<'py>(&self, py: Python<'py>, index: isize) -> PyResult<Bound<'py, PyAny>> {
        let index = if index < 0 { self.0.len().checked_add_signed(index) } else { Some(index.unsigned_abs()) };
        let row = index.and_then(|index| self.0.rows().get(index));
        let record = self.0.record(row.ok_or_else(|| PyIndexError::new_err("list index out of range"))?);
        record_to_python(&record, &origin_to_python(py, record.origin)?)
    }

    fn text<'py>(&self, py: Python<'py>, index: usize, path: Path) -> PyResult<Option<Bound<'py, PyBytes>>> {
        let row = self.0.rows().get(index).ok_or_else(|| PyIndexError::new_err("list index out of range"))?;
        let value = paths::read(&self.0.record(row), &path);
        Ok(value.as_deref().and_then(walk::text_or_binary).map(|text| PyBytes::new(py, text)))
    }

    fn times(&self) -> Vec<Option<i64>> {
        self.0.rows().iter().map(|row| row.time_ns).collect()
    }

    #[pyo3(signature = (mask = None))]
    fn size(&self, mask: Option<PyBackedBytes>) -> PyResult<usize> {
        mask.iter().try_for_each(|mask| one_each(&self.0, mask.len()))?;
        Ok(self.0.size(mask.as_deref()))
    }

    fn take(&self, mask: PyBackedBytes) -> PyResult<Self> {
        one_each(&self.0, mask.len())?;
        Ok(Self(self.0.take(&mask)))
    }

    fn take_with(&self, mask: &[u8], released: Vec<(Bound<Self>, Vec<usize>)>) -> PyResult<Self> {
        let released: Vec<_> = released.iter().map(|(chunk, indexes)| (&chunk.get().0, &indexes[..])).collect();
        one_each(&self.0, mask.len())?;
        released.iter().try_for_each(|(chunk, indexes)| one_each(chunk, indexes.len()))?;
        Ok(Self(self.0.take_with(mask, &released)))
    }

    fn largest(&self) -> (usize, usize) {
        self.0.largest()
    }

    fn slice(&self, start: Size, stop: Size) -> Self {
        Self(self.0.slice(start.within(self.0.len())..stop.within(self.0.len())))
    }

    fn split(&self, py: Python, path: Path) -> Vec<(Cow<'_, [u8]>, Self)> {
        let parts = run(py, self.0.len(), || self.0.split(&path));
        parts.into_iter().map(|(name, part)| (name, Self(part))).collect()
    }

    fn runs<'py>(&self, py: Python<'py>) -> PyResult<Vec<(Bound<'py, PyAny>, Bound<'py, PyBytes>)>> {
        let runs = self.0.runs().map(|rows| {
            let (sources, ()) = joined(py, |put| rows.iter().for_each(|row| put(self.0.record(row).source)))?;
            Ok((origin_to_python(py, self.0.record(&rows[0]).origin)?, sources))
        });
        runs.collect()
    }

    fn flagged(&self, flags: u8) -> Vec<u8> {
        self.0.flagged(flags)
    }

    fn positions(&self, mask: PyBackedBytes) -> PyResult<(i64, Vec<u8>)> {
        one_each(&self.0, mask.len())?;
        Ok(self.0.positions(&mask))
    }

    fn flag(&self, mask: PyBackedBytes, flags: u8) -> PyResult<Self> {
        one_each(&self.0, mask.len())?;
        Ok(Self(self.0.flag(&mask, flags)))
    }

    fn mentions(&self, text: &[u8]) -> bool {
        self.0.mentions(text)
    }

    fn present(&self, py: Python, path: Path) -> Vec<u8> {
        run(py, self.0.len(), || self.0.present(&path))
    }

    fn among(&self, py: Python, path: Path, values: Vec<PyBackedBytes>) -> Vec<u8> {
        run(py, self.0.len(), || self.0.among(&path, &values))
    }

    fn matching(&self, py: Python, path: Path, pattern: &PyPattern) -> Vec<u8> {
        run(py, self.0.len(), || self.0.matching(&path, &pattern.0))
    }

    fn containing(&self, py: Python, pattern: &PyPattern) -> Vec<u8> {
        run(py, self.0.len(), || self.0.containing(&pattern.0))
    }

    fn compare(&self, py: Python, path: Path, bound: PyBackedBytes) -> Vec<u8> {
        run(py, self.0.len(), || self.0.compare(&path, &bound))
    }

    fn kinds(&self, py: Python, path: Path) -> Vec<u8> {
        run(py, self.0.len(), || self.0.kinds(&path))
    }

    #[pyo3(signature = (path, with_own = false))]
    fn inside(&self, py: Python, path: Path, with_own: bool) -> Self {
        Self(run(py, self.0.len(), || self.0.inside(&path, with_own)))
    }

    fn read(&self, py: Python, path: Path) -> Vec<Option<Cow<'_, [u8]>>> {
        run(py, self.0.len(), || self.0.read(&path).collect())
    }

    fn flat_paths<'py>(&self, py: Python<'py>, path: Path) -> PyResult<Vec<(Bound<'py, PyTuple>, Vec<u8>)>> {
        let found = run(py, self.0.len(), || self.0.flat_paths(&path));
        found.into_iter().map(|(flat, mask)| Ok((PyTuple::new(py, flat)?, mask))).collect()
    }

    fn write(&self, py: Python, path: Path, values: Vec<Option<PyBackedBytes>>) -> PyResult<(Self, usize)> {
        one_each(&self.0, values.len())?;
        let (chunk, failed) = run(py, self.0.len(), || self.0.write(&path, &values));
        Ok((Self(chunk), failed))
    }

    fn copy(&self, py: Python, source: Path, target: Path, bounds: Bounds) -> (Self, usize) {
        let (chunk, failed) = run(py, self.0.len(), || self.0.copy(&source, &target, bounds));
        (Self(chunk), failed)
    }

    fn remove(&self, py: Python, path: Path) -> Self {
        Self(run(py, self.0.len(), || self.0.remove(&path)))
    }

    fn with_times(&self, times: Vec<Option<i64>>) -> PyResult<Self> {
        one_each(&self.0, times.len())?;
        Ok(Self(self.0.with_times(&times)))
    }

    fn timed(&self, py: Python, path: Path) -> (Self, usize) {
        let (chunk, untimed) = run(py, self.0.len(), || self.0.timed(&path));
        (Self(chunk), untimed)
    }
}
