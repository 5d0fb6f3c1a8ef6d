//! Records as they are retained or stored.

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use pyo3::types::PyBytes;

use super::chunk::PyChunk;
use super::convert::{joined, origin_to_python};
use super::run;
use crate::formats::columns::{self, Columns};
use crate::formats::envelopes::Envelope;

type Packed<'py> = (Vec<Bound<'py, PyAny>>, i64, i64, Bound<'py, PyBytes>);

/// Return what a record's source has apart from its body.
#[pyfunction]
pub fn envelope_of(source: PyBackedBytes, envelope: Envelope) -> PyResult<Vec<u8>> {
    Ok(envelope.of(&source, &mut Vec::new())?.to_vec())
}

/// Return the distinct origins, the earliest and the latest time, and six msgpack pairs with no map header.
#[pyfunction]
pub fn pack_columns<'py>(
    py: Python<'py>,
    chunk: &PyChunk,
    digests: PyBackedBytes,
    mask: PyBackedBytes,
    now_ns: i64,
    envelope: Envelope,
) -> PyResult<Packed<'py>> {
    let (chunk, (whole, rest)) = (&chunk.0, digests.as_chunks());
    let chosen = mask.iter().filter(|&&wanted| wanted != 0).count();
    if !digests.is_empty() && (whole.len(), rest.len(), chosen) != (mask.len(), 0, chunk.len()) {
        return Err(PyValueError::new_err("the mask must have a byte for each digest, and a 1 for each record"));
    }
    let columns = run(py, chunk.len(), || Columns::new(chunk, whole, &mask, now_ns, &envelope))?;
    let origins = columns.origins.iter().map(|origin| origin_to_python(py, origin)).collect::<PyResult<_>>()?;
    let (packed, ()) = joined(py, |put| columns.write(put))?;
    Ok((origins, columns.earliest_ns, columns.latest_ns, packed))
}

/// Return the distinct origins, and a msgpack array with a row for each record.
#[pyfunction]
pub fn pack_rows<'py>(
    py: Python<'py>,
    chunk: &PyChunk,
    envelope: Envelope,
) -> PyResult<(Vec<Bound<'py, PyAny>>, Vec<u8>)> {
    let (origins, rows) = run(py, chunk.0.len(), || columns::pack_rows(&chunk.0, &envelope))?;
    Ok((origins.iter().map(|origin| origin_to_python(py, origin)).collect::<PyResult<_>>()?, rows))
}
