use std::sync::Arc;

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::PyBytes;

use super::chunk::PyChunk;
use super::convert::one_each;
use super::run;
use crate::keys::fingerprints::Fingerprinter;
use crate::keys::keyer::Keyer;
use crate::text::masks::{Masks, Scratch};
use crate::text::pattern::Pattern;
use crate::text::recognizer::Recognizer;
use crate::types::{FingerprintSpec, KeySpec, MaskSpec};

/// Let RE2 validate and measure a pattern, so that both kernels refuse the same ones in the same words.
fn pattern_size(py: Python, pattern: &str) -> PyResult<usize> {
    py.import("sidecar.kernel.syntax")?.call_method1("pattern_size", (pattern,))?.extract()
}

/// A user's regular expression, in RE2's syntax. An invalid pattern raises ValueError with the cause.
#[pyclass(name = "Pattern", module = "sidecar.kernel._native", frozen)]
pub struct PyPattern(pub Pattern);

#[pymethods]
impl PyPattern {
    #[new]
    fn new(py: Python, pattern: &str) -> PyResult<Self> {
        let size_bytes = pattern_size(py, pattern)?;
        py.detach(|| Pattern::new(pattern, size_bytes)).map(Self).map_err(PyValueError::new_err)
    }

    fn found_in(&self, text: &[u8]) -> bool {
        self.0.found_in(text)
    }
}

/// Steps through a table of the formats of multi-line events. It keeps no state, so all tenants can share one.
#[pyclass(name = "Recognizer", module = "sidecar.kernel._native", frozen)]
pub struct PyRecognizer(pub Arc<Recognizer>);

#[pymethods]
impl PyRecognizer {
    #[new]
    fn new(states: Vec<Vec<(String, usize, usize)>>, prefixes: Vec<[String; 3]>) -> PyResult<Self> {
        let made = Recognizer::new(&states, &prefixes).map(|recognizer| Self(recognizer.into()));
        made.ok_or_else(|| PyValueError::new_err("the table has an invalid pattern or action"))
    }

    fn split<'a>(&self, line: &'a [u8]) -> (Vec<u8>, &'a [u8]) {
        let mut writer = Vec::new();
        let text = self.0.split(line, &mut writer);
        (writer, text)
    }

    fn step(&self, state: usize, text: &[u8]) -> (u8, usize, usize) {
        let (action, next, end) = self.0.step(state, text);
        (action as u8, next, end)
    }
}

#[pyclass(name = "Masks", module = "sidecar.kernel._native", frozen)]
pub struct PyMasks(Arc<Masks>);

#[pymethods]
impl PyMasks {
    #[new]
    fn new(py: Python, spec: MaskSpec) -> PyResult<Self> {
        let size = |pattern: &Option<String>| pattern.as_deref().map_or(Ok(0), |pattern| pattern_size(py, pattern));
        let (keep_bytes, pattern_bytes) = (size(&spec.keep)?, size(&spec.pattern)?);
        py.detach(|| Masks::new(&spec, keep_bytes, pattern_bytes))
            .map(|masks| Self(masks.into()))
            .map_err(PyValueError::new_err)
    }

    fn apply<'py>(&self, py: Python<'py>, text: &[u8]) -> Bound<'py, PyBytes> {
        PyBytes::new(py, self.0.apply(text, &mut Scratch::default()))
    }

    fn is_severity(&self, name: &[u8], text: &[u8]) -> bool {
        self.0.is_severity(name, text)
    }
}

#[pyclass(name = "Keyer", module = "sidecar.kernel._native", frozen)]
pub struct PyKeyer(Keyer);

#[pymethods]
impl PyKeyer {
    #[new]
    #[pyo3(signature = (spec, masks = None))]
    fn new(spec: KeySpec, masks: Option<&PyMasks>) -> Self {
        Self(Keyer::new(spec, masks.map(|masks| masks.0.clone())))
    }

    fn digest(&self, py: Python, chunk: &PyChunk, seed: u64) -> (Vec<u8>, usize) {
        let (digests, missing) = run(py, chunk.0.len(), || self.0.digest(&chunk.0, seed));
        (digests.into_flattened(), missing)
    }
}

#[pyclass(name = "Fingerprinter", module = "sidecar.kernel._native", frozen)]
pub struct PyFingerprinter(Fingerprinter);

#[pymethods]
impl PyFingerprinter {
    #[new]
    #[pyo3(signature = (spec, masks = None))]
    fn new(spec: FingerprintSpec, masks: Option<&PyMasks>) -> PyResult<Self> {
        let made = Fingerprinter::new(spec, masks.map(|masks| masks.0.clone()));
        made.map(Self).ok_or_else(|| PyValueError::new_err("unknown hash function"))
    }

    fn write(&self, py: Python, chunk: &PyChunk, view: &PyChunk) -> PyResult<(PyChunk, usize, usize)> {
        one_each(&chunk.0, view.0.len())?;
        let (edited, missing, errors) = run(py, chunk.0.len(), || self.0.write(&chunk.0, &view.0));
        Ok((PyChunk(edited), missing, errors))
    }
}
