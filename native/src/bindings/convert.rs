//! To and from the values of `sidecar.kernel.types` and the errors of `sidecar.errors`.

use std::sync::Arc;

use pyo3::IntoPyObjectExt;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyBytes, PyString, PyTuple, PyType};

use crate::error::Error;
use crate::formats::envelopes::{Envelope, FieldPaths};
use crate::records::chunk::{Builder, Chunk};
use crate::records::held::Held;
use crate::types::{Missing, Origin, Record, Shape, Step};

pyo3::import_exception!(sidecar.errors, PeerError);
pyo3::import_exception!(sidecar.errors, LimitError);

pub const TYPES: &str = "sidecar.kernel.types";

impl From<Error> for PyErr {
    fn from(error: Error) -> Self {
        if error.is_limit() { LimitError::new_err(error.to_string()) } else { PeerError::new_err(error.to_string()) }
    }
}

impl FromPyObject<'_, '_> for Step {
    type Error = PyErr;

    fn extract(step: Borrowed<PyAny>) -> PyResult<Self> {
        match step.cast::<PyBytes>() {
            Ok(key) => Ok(Self::Key(key.as_bytes().to_vec())),
            Err(_) if step.is_none() => Ok(Self::Tag),
            Err(_) => Ok(Self::Index(step.extract::<Size>()?.exact()?)),
        }
    }
}

impl<'py> IntoPyObject<'py> for Step {
    type Target = PyAny;
    type Output = Bound<'py, PyAny>;
    type Error = PyErr;

    fn into_pyobject(self, py: Python<'py>) -> PyResult<Self::Output> {
        match self {
            Self::Key(key) => key.into_bound_py_any(py),
            Self::Index(index) => index.into_bound_py_any(py),
            Self::Tag => Ok(py.None().into_bound(py)),
        }
    }
}

fn choice<T: Copy, const N: usize>(name: Borrowed<PyAny>, choices: [(&str, T); N]) -> PyResult<T> {
    let name: &str = name.extract()?;
    let found = choices.iter().find(|(known, _)| *known == name).map(|(_, value)| *value);
    found.ok_or_else(|| PyValueError::new_err(format!("{name:?} is not one of {:?}", choices.map(|(known, _)| known))))
}

impl FromPyObject<'_, '_> for Shape {
    type Error = PyErr;

    fn extract(name: Borrowed<PyAny>) -> PyResult<Self> {
        choice(name, [("entries", Self::Entries), ("bare", Self::Bare), ("plain", Self::Plain), ("auto", Self::Auto)])
    }
}

impl FromPyObject<'_, '_> for Missing {
    type Error = PyErr;

    fn extract(name: Borrowed<PyAny>) -> PyResult<Self> {
        choice(name, [("pass", Self::Pass), ("null", Self::Null), ("distinct", Self::Distinct)])
    }
}

impl FromPyObject<'_, '_> for Envelope {
    type Error = PyErr;

    fn extract(envelope: Borrowed<PyAny>) -> PyResult<Self> {
        if !envelope.is_instance_of::<PyString>() {
            return Ok(Self::Without(FieldPaths::new(&envelope.extract::<Vec<_>>()?)));
        }
        Ok(if choice(envelope, [("entry", true), ("none", false)])? { Self::Entry } else { Self::None })
    }
}

/// A Python integer of any size, saturated.
#[derive(Clone, Copy)]
pub struct Size(isize);

impl Size {
    /// Convert to a limit. A negative number becomes zero.
    pub fn limit(self) -> usize {
        self.0.max(0).unsigned_abs()
    }

    /// Convert to a slice index. A negative number counts from the end.
    pub fn within(self, length: usize) -> usize {
        if self.0 < 0 { length.saturating_add_signed(self.0) } else { self.limit().min(length) }
    }

    fn exact(self) -> PyResult<usize> {
        usize::try_from(self.0).map_err(|_| PyValueError::new_err("an index in a path cannot be negative"))
    }
}

impl FromPyObject<'_, '_> for Size {
    type Error = PyErr;

    fn extract(number: Borrowed<PyAny>) -> PyResult<Self> {
        match number.extract() {
            Ok(size) => Ok(Self(size)),
            Err(_) => Ok(Self(if number.lt(0)? { isize::MIN } else { isize::MAX })),
        }
    }
}

/// Check that an argument has one item for each record.
pub fn one_each(chunk: &Chunk, items: usize) -> PyResult<()> {
    if items == chunk.len() {
        return Ok(());
    }
    Err(PyValueError::new_err(format!("expected an item for each of {} records, not {items}", chunk.len())))
}

/// Concatenate the pieces from `write`. It runs twice, first to measure them, so that they are copied only once.
pub fn joined<'py, T>(
    py: Python<'py>,
    write: impl Fn(&mut dyn FnMut(&[u8])) -> T,
) -> PyResult<(Bound<'py, PyBytes>, T)> {
    let mut length = 0;
    let result = write(&mut |piece| length += piece.len());
    let bytes = PyBytes::new_with(py, length, |buffer| {
        let mut at = 0;
        write(&mut |piece| {
            buffer[at..at + piece.len()].copy_from_slice(piece);
            at += piece.len();
        });
        Ok(())
    })?;
    Ok((bytes, result))
}

/// Make a named tuple as its `_make` does. Calling its class would run a Python function, and take twice as long.
fn named_tuple<'py>(class: &Bound<'py, PyType>, fields: impl IntoPyObject<'py>) -> PyResult<Bound<'py, PyAny>> {
    static NEW: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    let py = class.py();
    let new = NEW.get_or_try_init(py, || py.get_type::<PyTuple>().getattr("__new__").map(Bound::unbind))?;
    new.bind(py).call1((class, fields))
}

pub fn origin_to_python<'py>(py: Python<'py>, origin: &Origin) -> PyResult<Bound<'py, PyAny>> {
    static ORIGIN: PyOnceLock<Py<PyType>> = PyOnceLock::new();
    let [tag, context, group, subgroup] = origin.parts();
    named_tuple(ORIGIN.import(py, TYPES, "Origin")?, (tag, context, group, subgroup))
}

/// Held records, each with its count.
pub fn samples_to_python<'py>(py: Python<'py>, samples: Vec<(u64, &Held)>) -> PyResult<Vec<(u64, Bound<'py, PyAny>)>> {
    let mut origin = Arc::default();
    let convert = |(count, held): (u64, &Held)| {
        let record = held.record(&mut origin, 0);
        Ok((count, record_to_python(&record, &origin_to_python(py, record.origin)?)?))
    };
    samples.into_iter().map(convert).collect()
}

pub fn record_to_python<'py>(record: &Record, origin: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
    static RECORD: PyOnceLock<Py<PyType>> = PyOnceLock::new();
    let fields = (record.body, record.time_ns, record.source, origin, record.position, record.flags);
    named_tuple(RECORD.import(origin.py(), TYPES, "Record")?, fields)
}

pub fn chunk_from_python(records: &[Bound<PyAny>]) -> PyResult<Chunk> {
    let (mut out, mut origin) = (Builder::default(), Arc::new(Origin::default()));
    for record in records {
        let (body, time_ns, source, parts, position, flags) = record.extract()?;
        let (tag, context, group, subgroup) = parts;
        if origin.parts() != [tag, context, group, subgroup] {
            origin = Arc::new(Origin::from_parts([tag, context, group, subgroup]));
        }
        out.push(Record { body, key_offsets: &[], time_ns, source, origin: &origin, position, flags });
    }
    Ok(out.finish())
}
