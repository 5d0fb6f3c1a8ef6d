use std::sync::{Mutex, MutexGuard, PoisonError};

use foldhash::HashMap;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use pyo3::sync::MutexExt;
use pyo3::types::PyMapping;

use super::chunk::PyChunk;
use super::convert::{Size, one_each, samples_to_python};
use super::run;
use crate::keys::table::Table;
use crate::types::{Digest, TableSpec};

/// The keys that a `deduplicate` rule has seen. A lock protects them while the GIL is released.
#[pyclass(name = "Table", module = "sidecar.kernel._native", frozen)]
pub struct PyTable(Mutex<Table>);

impl PyTable {
    fn lock(&self, py: Python) -> MutexGuard<'_, Table> {
        self.0.lock_py_attached(py).unwrap_or_else(PoisonError::into_inner)
    }

    /// Do work that may touch up to `most` entries.
    fn sweep<T: Send>(&self, py: Python, most: usize, work: impl Send + FnOnce(&mut Table) -> T) -> T {
        let table = &mut *self.lock(py);
        run(py, most.min(table.len()), || work(table))
    }
}

fn cut_short(what: &str) -> PyErr {
    PyValueError::new_err(format!("the {what} are cut short"))
}

fn digests_of<'a>(chunk: &PyChunk, digests: &'a [u8]) -> PyResult<&'a [Digest]> {
    let (digests, []) = digests.as_chunks() else { return Err(cut_short("digests")) };
    one_each(&chunk.0, digests.len())?;
    Ok(digests)
}

#[pymethods]
impl PyTable {
    #[new]
    fn new(spec: TableSpec) -> Self {
        Self(Mutex::new(Table::new(spec)))
    }

    fn __len__(&self, py: Python) -> usize {
        self.lock(py).len()
    }

    #[getter]
    fn size_bytes(&self, py: Python) -> usize {
        self.lock(py).size_bytes()
    }

    #[getter]
    fn held(&self, py: Python) -> usize {
        self.lock(py).held
    }

    #[getter]
    fn evictions(&self, py: Python) -> u64 {
        self.lock(py).evictions
    }

    #[getter]
    fn errors(&self, py: Python) -> u64 {
        self.lock(py).errors
    }

    #[getter]
    fn with_ids(&self, py: Python) -> bool {
        self.lock(py).with_ids
    }

    #[setter]
    fn set_with_ids(&self, py: Python, wanted: bool) {
        self.lock(py).with_ids = wanted;
    }

    #[pyo3(signature = (chunk, digests, now_ns, max_bytes, remote_keys = None))]
    fn admit(
        &self,
        py: Python,
        chunk: &PyChunk,
        digests: PyBackedBytes,
        now_ns: i64,
        max_bytes: Size,
        remote_keys: Option<Bound<PyMapping>>,
    ) -> PyResult<(PyChunk, Vec<u8>)> {
        let digests = digests_of(chunk, &digests)?;
        let remote_keys: HashMap<Digest, i64> = match remote_keys {
            Some(remote_keys) => remote_keys.items()?.iter().map(|item| item.extract()).collect::<PyResult<_>>()?,
            None => HashMap::default(),
        };
        let table = &mut *self.lock(py);
        let (out, verdicts) =
            run(py, digests.len(), || table.admit(&chunk.0, digests, now_ns, max_bytes.limit(), &remote_keys));
        Ok((PyChunk(out), verdicts))
    }

    fn unknown(&self, py: Python, chunk: &PyChunk, digests: PyBackedBytes, now_ns: i64) -> PyResult<Vec<Digest>> {
        let (digests, table) = (digests_of(chunk, &digests)?, &*self.lock(py));
        Ok(run(py, digests.len(), || table.unknown(&chunk.0, digests, now_ns)))
    }

    fn forget(&self, py: Python, digests: PyBackedBytes) -> PyResult<PyChunk> {
        let (digests, []) = digests.as_chunks() else { return Err(cut_short("digests")) };
        let table = &mut *self.lock(py);
        Ok(PyChunk(run(py, digests.len(), || table.forget(digests))))
    }

    fn next_due(&self, py: Python) -> Option<i128> {
        self.lock(py).next_due()
    }

    #[pyo3(signature = (now_ns, most, max_bytes = usize::MAX))]
    fn expire(&self, py: Python, now_ns: i64, most: Size, max_bytes: usize) -> PyChunk {
        let has_work = self.next_due(py).is_some_and(|due| due <= now_ns.into());
        let most = most.limit();
        PyChunk(self.sweep(py, if has_work { most } else { 0 }, |table| table.expire(now_ns, most, max_bytes)))
    }

    fn shrink(&self, py: Python, max_bytes: Size) -> PyChunk {
        let excess = self.size_bytes(py).saturating_sub(max_bytes.limit());
        PyChunk(self.sweep(py, excess / super::RECORD_BYTES, |table| table.shrink(max_bytes.limit())))
    }

    #[pyo3(signature = (most, max_bytes = usize::MAX))]
    fn drain(&self, py: Python, most: Size, max_bytes: usize) -> PyChunk {
        PyChunk(self.sweep(py, most.limit(), |table| table.drain(most.limit(), max_bytes)))
    }

    fn open_counts(&self, py: Python, part: usize, parts: usize) -> (PyChunk, Vec<u8>) {
        let (chunk, index) = self.sweep(py, usize::MAX, |table| table.open_counts(part, parts));
        (PyChunk(chunk), index)
    }

    fn changed_counts(&self, py: Python, is_whole: bool) -> (PyChunk, Vec<u8>) {
        let (chunk, index) = self.lock(py).changed_counts(is_whole);
        (PyChunk(chunk), index)
    }

    fn load_count(&self, py: Python, digest: Digest, count: u64, now_ns: i64) {
        self.lock(py).load_count(digest, count, now_ns);
    }

    fn oldest(&self, py: Python) -> Option<i64> {
        self.lock(py).oldest()
    }

    fn top<'py>(&self, py: Python<'py>, count: Size) -> PyResult<Vec<(u64, Bound<'py, PyAny>)>> {
        let table = &*self.lock(py);
        samples_to_python(py, run(py, table.len(), || table.top(count.limit())))
    }

    fn dump(&self, py: Python, most: Size) -> Vec<u8> {
        self.sweep(py, most.limit(), |table| table.dump(most.limit()))
    }

    fn load(&self, py: Python, saved: PyBackedBytes, now_ns: i64) -> PyResult<()> {
        let table = &mut *self.lock(py);
        if !saved.len().is_multiple_of(table.saved_bytes()) {
            return Err(cut_short("saved keys"));
        }
        run(py, saved.len() / table.saved_bytes(), || table.load(&saved, now_ns));
        Ok(())
    }
}
