//! Vector's events, to and from flat records.

use super::values::{Members, Values, flattened, instant, packed_instant, packed_text, within};
use crate::error::Result;
use crate::formats::protobufs::vector_metadata;
use crate::formats::protobufs::wire::{put_field, put_message, put_varint_field};
use crate::records::chunk::Chunk;
use crate::values::times::SECOND;
use crate::values::walk::{EMPTY_MAP, NIL};

/// Every protocol has a place for the times from 1970 to this one.
const LATEST_NS: i64 = 0xffff_fffd * SECOND;

struct Vector;

impl Values for Vector {
    const FLAG: u8 = 6;
    const WHOLE: u8 = 4;
    const REAL: u8 = 5;
    const ARRAY: u8 = 8;
    const MAP: u8 = 7;
    const BINARY: u8 = 1;
    const NULL: &[u8] = &[9 << 3, 0];

    fn put_text(out: &mut Vec<u8>, text: &[u8]) {
        put_field(out, 1, text);
    }

    fn put_time(out: &mut Vec<u8>, (seconds, nanos): (i64, i64)) {
        put_message(out, 2, |out| {
            put_varint_field(out, 1, seconds as u64);
            put_varint_field(out, 2, nanos as u64);
        });
    }
}

/// `timestamp` is the record's time already. The event's metadata, without its secrets, becomes a field.
pub fn flatten_vector(chunk: &Chunk, max_bytes: usize) -> Result<Chunk> {
    let mut metadata = Vec::new();
    flattened(chunk, max_bytes, |out, record| {
        metadata.clear();
        vector_metadata(&mut metadata, record.source)?;
        let mut found = Members::of(record.body)?;
        if let Some(time_ns @ 1..=LATEST_NS) = record.time_ns {
            found.take(&["timestamp"], |value| instant(value).filter(|&own_ns| own_ns == time_ns));
        }
        if !matches!(metadata[..], [] | [NIL | EMPTY_MAP]) {
            found.add(b"metadata", &metadata);
        }
        found.put(out);
        Ok(())
    })
}

/// A batch. The time and the tag become fields, as they do in Vector's `fluent` source.
pub fn write_vector(chunk: &Chunk, now_ns: i64, max_bytes: usize) -> Result<Vec<u8>> {
    let mut out = Vec::new();
    for record in chunk.records() {
        let (time, tag) = (packed_instant(record.time_ns.unwrap_or(now_ns)), packed_text(&record.origin.tag));
        let mut found = Members::of(record.body)?;
        found.add(b"timestamp", &time);
        if !record.origin.tag.is_empty() {
            found.add(b"tag", &tag);
        }
        put_message(&mut out, 1, |out| put_message(out, 1, |out| Vector::put_pairs(out, 1, &found)))?;
        within(out.len(), max_bytes)?;
    }
    Ok(out)
}
