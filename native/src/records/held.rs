//! A copy of a record in one block of memory, which keeps no chunk alive and whose size is known exactly.

use std::sync::Arc;

use crate::records::memory::allocated;
use crate::types::{Origin, Record};

/// The source, the body unless it is the tail of that, and the four parts of the origin.
const PARTS: usize = 6;

#[derive(Clone)]
pub struct Held {
    block: Box<[u8]>,
}

/// The words that a block starts with. Its parts follow.
struct Header {
    lengths: [usize; PARTS],
    body_length: usize,
    /// The record's own time or, if it has none, the rule's.
    time_ns: i64,
    /// The earliest and the latest time that it covers, on the rule's clock.
    span_ns: [i64; 2],
    flags: u8,
}

impl Header {
    const SPAN_AT: usize = 4 * (PARTS + 1) + 8;
    const BYTES: usize = Self::SPAN_AT + 2 * 8 + 1;

    fn write(&self, out: &mut Vec<u8>) {
        out.extend_from_slice(self.lengths.map(|length| (length as u32).to_ne_bytes()).as_flattened());
        out.extend_from_slice(&(self.body_length as u32).to_ne_bytes());
        out.extend_from_slice(&self.time_ns.to_ne_bytes());
        out.extend_from_slice(self.span_ns.map(i64::to_ne_bytes).as_flattened());
        out.push(self.flags);
    }

    fn read(block: &[u8]) -> Self {
        let (lengths, times) = (block.as_chunks().0, block[4 * (PARTS + 1)..].as_chunks().0);
        let length = |index: usize| u32::from_ne_bytes(lengths[index]) as usize;
        Self {
            lengths: std::array::from_fn(length),
            body_length: length(PARTS),
            time_ns: i64::from_ne_bytes(times[0]),
            span_ns: [times[1], times[2]].map(i64::from_ne_bytes),
            flags: block[Self::BYTES - 1],
        }
    }
}

impl Held {
    pub fn new(record: &Record, held_ns: i64) -> Self {
        let [tag, context, group, subgroup] = record.origin.parts();
        let body = if record.source.ends_with(record.body) { &[] } else { record.body };
        let parts = [record.source, body, tag, context, group, subgroup];
        let lengths = parts.map(<[u8]>::len);
        let mut block = Vec::with_capacity(Header::BYTES + lengths.iter().sum::<usize>());
        let time_ns = record.time_ns.unwrap_or(held_ns);
        Header { lengths, body_length: record.body.len(), time_ns, span_ns: [held_ns; 2], flags: record.flags }
            .write(&mut block);
        parts.iter().filter(|part| !part.is_empty()).for_each(|part| block.extend_from_slice(part));
        Self { block: block.into() }
    }

    pub fn size_bytes(&self) -> usize {
        allocated(self.block.len())
    }

    pub fn span_ns(&self) -> [i64; 2] {
        Header::read(&self.block).span_ns
    }

    /// Widen the span to include these times.
    pub fn cover(&mut self, earliest_ns: i64, latest_ns: i64) {
        let [first, last] = self.span_ns();
        let span = [first.min(earliest_ns), last.max(latest_ns)].map(i64::to_ne_bytes);
        self.block[Header::SPAN_AT..][..2 * 8].copy_from_slice(span.as_flattened());
    }

    pub fn body(&self) -> &[u8] {
        let Header { lengths: [source, body, ..], body_length, .. } = Header::read(&self.block);
        &self.block[Header::BYTES + source + body - body_length..][..body_length]
    }

    /// The record, with `origin` made its origin unless it already says the same.
    pub fn record<'a>(&'a self, origin: &'a mut Arc<Origin>, position: i64) -> Record<'a> {
        let (header, mut rest) = (Header::read(&self.block), &self.block[Header::BYTES..]);
        let [source, _, parts @ ..] = header.lengths.map(|length| rest.split_off(..length).unwrap_or_default());
        if origin.parts() != parts {
            *origin = Arc::new(Origin::from_parts(parts));
        }
        Record {
            body: self.body(),
            key_offsets: &[],
            time_ns: Some(header.time_ns),
            source,
            origin,
            position,
            flags: header.flags,
        }
    }
}
