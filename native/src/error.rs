//! What can be wrong with a peer's data. The numbers are offsets, indexes or limits, as the messages say.

use std::fmt;

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Error {
    CutShort(usize),
    UnusedByte(usize),
    NotAnEntry(usize),
    NotATime(usize),
    RecordNotAMap(usize),
    MetadataNotAMap(usize),
    EmptyEvent(usize),
    BadEvent(usize),
    BadLog(usize),
    BadMessage,
    TooDeepAt(usize, usize),
    TooDeep(usize),
    TooManyRecords(usize),
    ResourcesTooLarge(usize),
    TooLargeToSend,
}

impl Error {
    /// Whether Python sees a `LimitError`, and not a plain `PeerError`.
    pub fn is_limit(self) -> bool {
        matches!(
            self,
            Self::TooDeepAt(..)
                | Self::TooDeep(_)
                | Self::TooManyRecords(_)
                | Self::ResourcesTooLarge(_)
                | Self::TooLargeToSend
        )
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::CutShort(at) => write!(f, "offset {at}: the data ends inside a value"),
            Self::UnusedByte(at) => write!(f, "offset {at}: byte 0xc1 is not msgpack"),
            Self::NotAnEntry(at) => write!(f, "offset {at}: expected an entry, [time, record]"),
            Self::NotATime(at) => write!(f, "offset {at}: expected a time"),
            Self::RecordNotAMap(at) => write!(f, "offset {at}: the record is not a map"),
            Self::MetadataNotAMap(at) => write!(f, "offset {at}: the metadata is not a map"),
            Self::EmptyEvent(index) => write!(f, "event {index} is empty"),
            Self::BadEvent(index) => {
                write!(f, "not valid protobuf, or nested past its limit, at or after event {index}")
            }
            Self::BadLog(index) => write!(f, "not valid protobuf, or nested past its limit, at or after log {index}"),
            Self::BadMessage => write!(f, "not valid protobuf, or nested past its limit"),
            Self::TooDeepAt(at, limit) => write!(f, "offset {at}: {}", Self::TooDeep(*limit)),
            Self::TooDeep(limit) => write!(f, "nested deeper than limits.depth ({limit})"),
            Self::TooManyRecords(limit) => write!(f, "more records than limits.chunk_records ({limit})"),
            Self::TooLargeToSend => write!(f, "larger than to.max_size in the next hop's protocol"),
            Self::ResourcesTooLarge(limit) => {
                write!(f, "its resources, once for each scope, pass limits.chunk_size ({limit})")
            }
        }
    }
}

impl std::error::Error for Error {}
