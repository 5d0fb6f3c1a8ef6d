//! The module `sidecar.kernel._native`. It converts arguments and results, and releases the GIL around long loops.

mod bridge;
mod chunk;
mod columns;
mod condense;
mod convert;
mod groups;
mod keys;
mod streams;
mod table;

use pyo3::marker::Ungil;
use pyo3::prelude::*;

/// About how many bytes of input make as much work as one record.
const RECORD_BYTES: usize = 256;

/// Run `work`, releasing the GIL only if there are enough records to be worth the wait to get it back.
fn run<T: Ungil>(py: Python, records: usize, work: impl Ungil + FnOnce() -> T) -> T {
    if records < 512 { work() } else { py.detach(work) }
}

#[pymodule]
mod _native {
    #[pymodule_export]
    use super::bridge::{flatten_entries, flatten_otlp, flatten_vector, write_entries, write_otlp, write_vector};
    #[pymodule_export]
    use super::chunk::PyChunk;
    #[pymodule_export]
    use super::columns::{envelope_of, pack_columns, pack_rows};
    #[pymodule_export]
    use super::condense::{PyCondenser, PyTokenizer};
    #[pymodule_export]
    use super::groups::{PyGroups, gather, read_texts};
    #[pymodule_export]
    use super::keys::{PyFingerprinter, PyKeyer, PyMasks, PyPattern, PyRecognizer};
    #[pymodule_export]
    use super::streams::{
        PySplitter, has_metadata, member, pack_entries, read_entries, read_lines, read_messages, read_otlp,
        read_vector, skip,
    };
    #[pymodule_export]
    use super::table::PyTable;
}
