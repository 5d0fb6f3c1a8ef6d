//! The plain values of `sidecar/kernel/types.py`, where their fields are described.

use std::sync::Arc;

use bytes::Bytes;

use crate::error::{Error, Result};

pub const EDITED: u8 = 1;
pub const REGROUPED: u8 = 2;
pub const BLANK: u8 = 128;
pub const RELEASED: u8 = 4;
pub const OPAQUE: u8 = 8;

pub const DIGEST_BYTES: usize = 16;
pub type Digest = [u8; DIGEST_BYTES];
pub const NO_DIGEST: Digest = [0; DIGEST_BYTES];
const ID_BYTES: usize = 6;

/// The id of the summaries that count records with this digest.
#[inline]
pub fn short_id(digest: &Digest) -> u64 {
    (u128::from_be_bytes(*digest) >> (8 * (DIGEST_BYTES - ID_BYTES))) as u64
}

/// The ext type that holds the digits of an integer wider than 64 bits.
pub const BIG_INTEGER: u8 = 127;

/// No function recurses further than this, whatever it is given. Python's stack ends at about the same depth.
pub const MAX_RECURSION: usize = 500;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Step {
    Key(Vec<u8>),
    Index(usize),
    Tag,
}

pub type Path = Vec<Step>;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Origin {
    pub tag: Bytes,
    pub context: Bytes,
    pub group: Bytes,
    pub subgroup: Bytes,
}

impl Origin {
    pub fn tagged(tag: &[u8]) -> Self {
        Self { tag: Bytes::copy_from_slice(tag), ..Self::default() }
    }

    pub fn parts(&self) -> [&[u8]; 4] {
        [&self.tag, &self.context, &self.group, &self.subgroup]
    }

    pub fn from_parts(parts: [&[u8]; 4]) -> Self {
        let [tag, context, group, subgroup] = parts.map(Bytes::copy_from_slice);
        Self { tag, context, group, subgroup }
    }
}

/// A view of one record. Python can build one from any bytes, so never assume that `body` is valid msgpack.
#[derive(Clone, Copy, Debug)]
pub struct Record<'a> {
    pub body: &'a [u8],
    /// Where each of the body's keys starts, if a reader noted that on its way. It saves walking the body again.
    pub key_offsets: &'a [u16],
    pub time_ns: Option<i64>,
    pub source: &'a [u8],
    pub origin: &'a Arc<Origin>,
    pub position: i64,
    pub flags: u8,
}

#[derive(Clone, Copy, Debug)]
#[cfg_attr(feature = "python", derive(pyo3::FromPyObject))]
pub struct Bounds {
    pub size_bytes: usize,
    pub records: usize,
    pub depth: usize,
    pub tag_bytes: usize,
}

impl Bounds {
    /// Refuse another record if `count` has already reached the limit.
    pub fn check_count(&self, count: usize) -> Result<()> {
        if count < self.records { Ok(()) } else { Err(Error::TooManyRecords(self.records)) }
    }

    pub fn check_depth(&self, depth: usize) -> Result<()> {
        if depth <= self.depth { Ok(()) } else { Err(Error::TooDeep(self.depth)) }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Shape {
    Entries,
    Bare,
    Plain,
    Auto,
}

#[derive(Clone, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "python", derive(pyo3::FromPyObject))]
pub struct Token {
    pub pattern: String,
    pub mark: Vec<u8>,
    pub tail: Option<String>,
    pub after: String,
    pub before: String,
}

#[derive(Clone, Debug, Default)]
#[cfg_attr(feature = "python", derive(pyo3::FromPyObject))]
pub struct MaskSpec {
    pub severity_fields: Vec<String>,
    pub remove: Option<String>,
    pub keep: Option<String>,
    pub pattern: Option<String>,
    pub tokens: Vec<Token>,
    pub numbers: bool,
    pub case: bool,
    pub words: Vec<String>,
    pub punctuation: bool,
    pub whitespace: bool,
}

#[derive(Clone, Copy, Debug, Default)]
pub enum Missing {
    #[default]
    Pass,
    Null,
    Distinct,
}

#[derive(Clone, Debug, Default)]
#[cfg_attr(feature = "python", derive(pyo3::FromPyObject))]
pub struct KeySpec {
    pub fields: Vec<Path>,
    pub ignore: Vec<Path>,
    pub missing: Missing,
    pub origin: bool,
    pub endpoint_fields: usize,
}

#[derive(Clone, Debug)]
#[cfg_attr(feature = "python", derive(pyo3::FromPyObject))]
pub struct FingerprintSpec {
    pub fields: Vec<Path>,
    pub names: Vec<Vec<u8>>,
    pub target: Path,
    pub method: String,
    pub key: Option<Vec<u8>>,
    pub base64: bool,
}

#[derive(Clone, Debug, Default)]
#[cfg_attr(feature = "python", derive(pyo3::FromPyObject))]
pub struct TableSpec {
    pub limit: u64,
    pub distance: u64,
    pub window_ns: u64,
    pub timeout_ns: u64,
    pub interval_ns: u64,
    pub retain_ns: u64,
    pub record_clock: bool,
    pub max_count: usize,
    pub summary: bool,
    pub count_path: Option<Path>,
    pub first_path: Option<Path>,
    pub last_path: Option<Path>,
    pub limit_bytes: u64,
    pub every: u64,
    pub max_delay_ns: u64,
}

#[derive(Clone, Debug)]
#[cfg_attr(feature = "python", derive(pyo3::FromPyObject))]
pub struct CondenseSpec {
    pub fields: Vec<Path>,
    pub source_names: Vec<Path>,
    pub text_fields: Vec<Path>,
    pub part_marks: Vec<(Path, Vec<u8>, usize)>,
    pub slots: usize,
    pub window_ns: i64,
    pub max_window_ns: i64,
    pub idle_ns: i64,
    pub record_clock: bool,
    pub errors: u32,
    pub outliers: u32,
    pub within_ns: i64,
    pub sample_threshold: u64,
    pub trace_names: Vec<Vec<u8>>,
    pub values: usize,
    pub summary: bool,
    pub max_count: usize,
}
