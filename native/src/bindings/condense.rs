use std::sync::{Mutex, MutexGuard, PoisonError};

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use pyo3::sync::MutexExt;

use super::chunk::PyChunk;
use super::convert::{Size, one_each, samples_to_python};
use super::keys::PyRecognizer;
use super::run;
use crate::condense::shapes::Tokenizer;
use crate::condense::windows::{Output, Reason};
use crate::condense::words::Vocabulary;
use crate::condense::{Condenser, Input};
use crate::types::CondenseSpec;

/// What goes on, and each record's verdict, digest and reason, and whether it continues an event.
type Admitted = (PyChunk, Vec<u8>, Vec<u8>, Vec<u8>, Vec<u8>);

fn lock<'a, T>(py: Python, mutex: &'a Mutex<T>) -> MutexGuard<'a, T> {
    mutex.lock_py_attached(py).unwrap_or_else(PoisonError::into_inner)
}

fn released(out: Output) -> PyChunk {
    PyChunk(out.chunk.finish())
}

#[pyclass(name = "Tokenizer", module = "sidecar.kernel._native", frozen)]
pub struct PyTokenizer(Mutex<Tokenizer>);

#[pymethods]
impl PyTokenizer {
    #[new]
    fn new(words: Vec<(Vec<u8>, u32)>, stems: Vec<(Vec<u8>, u32)>, units: Vec<(Vec<u8>, u8, f64)>) -> Self {
        Self(Mutex::new(Tokenizer::new(Vocabulary::new(words, stems, units))))
    }
}

/// What one `condense` rule has learned and counted.
#[pyclass(name = "Condenser", module = "sidecar.kernel._native", frozen)]
pub struct PyCondenser(Mutex<Condenser>, Py<PyTokenizer>);

#[pymethods]
impl PyCondenser {
    #[new]
    fn new(spec: CondenseSpec, tokenizer: Py<PyTokenizer>, recognizer: &PyRecognizer) -> PyResult<Self> {
        if spec.window_ns <= 0 || spec.max_window_ns <= 0 {
            return Err(PyValueError::new_err("a window must be longer than zero"));
        }
        Ok(Self(Mutex::new(Condenser::new(spec, recognizer.0.clone())), tokenizer))
    }

    fn __len__(&self, py: Python) -> usize {
        lock(py, &self.0).patterns()
    }

    #[getter]
    fn size_bytes(&self, py: Python) -> usize {
        lock(py, &self.0).size_bytes()
    }

    #[getter]
    fn held(&self, py: Python) -> usize {
        lock(py, &self.0).held()
    }

    #[getter]
    fn evictions(&self, py: Python) -> u64 {
        lock(py, &self.0).evictions
    }

    #[getter]
    fn errors(&self, py: Python) -> u64 {
        lock(py, &self.0).errors
    }

    #[getter]
    fn incomplete_requests(&self, py: Python) -> u64 {
        lock(py, &self.0).requests.incomplete
    }

    fn admit(
        this: &Bound<Self>,
        chunk: &PyChunk,
        view: &PyChunk,
        groups: PyBackedBytes,
        selected: PyBackedBytes,
        now_ns: i64,
        max_bytes: Size,
    ) -> PyResult<Admitted> {
        one_each(&chunk.0, view.0.len())?;
        one_each(&chunk.0, selected.len())?;
        let (py, Self(condenser, tokenizer)) = (this.py(), this.get());
        let (groups, max_bytes) = (groups.as_chunks().0, max_bytes.limit());
        let input = Input { chunk: &chunk.0, view: &view.0, groups, selected: &selected, now_ns, max_bytes };
        let (condenser, tokenizer) = (&mut *lock(py, condenser), &mut *lock(py, &tokenizer.get().0));
        let (out, digests, reasons, continues) = run(py, selected.len(), || condenser.admit(tokenizer, &input));
        let verdicts = reasons.iter().map(|&reason| u8::from(reason == Reason::Summary as u8)).collect();
        Ok((released(out), verdicts, digests.into_flattened(), reasons, continues))
    }

    fn forget(&self, py: Python, view: &PyChunk, groups: PyBackedBytes) -> PyChunk {
        released(lock(py, &self.0).forget(&mut lock(py, &self.1.get().0), &view.0, groups.as_chunks().0))
    }

    fn take_tallies(&self, py: Python) -> Vec<(Vec<u8>, usize, Vec<usize>)> {
        lock(py, &self.0).take_tallies()
    }

    fn source_names(&self, py: Python, chunk: &PyChunk) -> Vec<Vec<u8>> {
        let condenser = lock(py, &self.0);
        chunk.0.records().map(|record| condenser.name_of(&record)).collect()
    }

    fn next_due(&self, py: Python) -> Option<i64> {
        lock(py, &self.0).next_due()
    }

    fn expire(&self, py: Python, now_ns: i64, most: usize, max_bytes: usize) -> PyChunk {
        released(lock(py, &self.0).expire(now_ns, most, max_bytes))
    }

    fn shrink(&self, py: Python, max_bytes: Size) -> PyChunk {
        released(lock(py, &self.0).shrink(max_bytes.limit()))
    }

    fn drain(&self, py: Python, most: usize, max_bytes: usize) -> PyChunk {
        released(lock(py, &self.0).drain(most, max_bytes))
    }

    fn open_counts(&self, py: Python, part: u64, parts: u64) -> (PyChunk, Vec<u8>) {
        let (out, index) = lock(py, &self.0).open_counts(part, parts);
        (released(out), index)
    }

    fn changed_counts(&self, py: Python, is_whole: bool) -> (PyChunk, Vec<u8>) {
        let (out, index) = lock(py, &self.0).changed_counts(is_whole);
        (released(out), index)
    }

    fn top<'py>(&self, py: Python<'py>, count: Size) -> PyResult<Vec<(u64, Bound<'py, PyAny>)>> {
        samples_to_python(py, lock(py, &self.0).top(count.limit()))
    }

    fn hide(&self, py: Python, names: Vec<Vec<u8>>) {
        lock(py, &self.0).hide(names);
    }

    fn dump(&self, py: Python) -> Vec<u8> {
        lock(py, &self.0).learner.dump()
    }

    fn load(&self, py: Python, saved: PyBackedBytes) {
        lock(py, &self.0).learner.load(&saved);
    }
}
