//! Packs records column by column, as they are retained, or row by row, as held ones are stored.

use std::sync::Arc;

use foldhash::HashMap;

use crate::error::Result;
use crate::formats::envelopes::Envelope;
use crate::records::chunk::{Chunk, Row};
use crate::types::{Digest, EDITED, Origin, RELEASED, Record, short_id};
use crate::values::walk::{self, Kind, NIL};

/// About what a Fluent record takes in all the columns but the last.
const ROW_BYTES: usize = 48;

pub struct Columns<'a> {
    chunk: &'a Chunk,
    /// Everything before the first body. The bodies are most of the output, so only `write` copies them.
    head: Vec<u8>,
    pub origins: Vec<&'a Origin>,
    pub earliest_ns: i64,
    pub latest_ns: i64,
}

fn open_column(out: &mut Vec<u8>, name: &str, length: usize) {
    walk::put_text(out, name.as_bytes());
    walk::put_header(out, Kind::Array, length);
}

/// Call `put` with each record and its index among the distinct origins, and return those.
fn number_origins(chunk: &Chunk, mut put: impl FnMut(&Record, usize)) -> Vec<&Origin> {
    let (mut origins, mut by_value, mut by_address) = (Vec::new(), HashMap::default(), HashMap::default());
    for record in chunk.records() {
        let index = *by_address.entry(Arc::as_ptr(record.origin)).or_insert_with(|| {
            *by_value.entry(record.origin.parts()).or_insert_with(|| {
                origins.push(&**record.origin);
                origins.len() - 1
            })
        });
        put(&record, index);
    }
    origins
}

/// Return the distinct origins, and a msgpack array with a row for each record.
pub fn pack_rows<'a>(chunk: &'a Chunk, envelope: &Envelope) -> Result<(Vec<&'a Origin>, Vec<u8>)> {
    let mut out = Vec::with_capacity(chunk.size(None) + chunk.len() * ROW_BYTES);
    let (mut indexes, mut scratch, mut entry) = (Vec::with_capacity(chunk.len()), Vec::new(), Vec::new());
    let origins = number_origins(chunk, |_, index| indexes.push(index));
    walk::put_header(&mut out, Kind::Array, chunk.len());
    for (record, origin) in chunk.records().zip(indexes) {
        walk::put_header(&mut out, Kind::Array, 5);
        walk::put_int(&mut out, origin as i128);
        match record.time_ns {
            Some(time_ns) => walk::put_int(&mut out, time_ns.into()),
            None => out.push(NIL),
        }
        walk::put_int(&mut out, record.flags.into());
        let mut source = record.source;
        if record.flags & EDITED != 0 {
            source = envelope.of(source, &mut scratch)?;
            if matches!(envelope, Envelope::Entry) {
                source.clone_into(&mut entry);
                entry.extend_from_slice(record.body);
                source = &entry;
            }
        }
        walk::put_bin(&mut out, source);
        if source.ends_with(record.body) {
            walk::put_int(&mut out, record.body.len() as i128);
        } else {
            walk::put_bin(&mut out, record.body);
        }
    }
    Ok((origins, out))
}

impl<'a> Columns<'a> {
    /// Unless `digests` is empty, `mask` must have a byte for each of them, and a 1 for each record.
    pub fn new(chunk: &'a Chunk, digests: &[Digest], mask: &[u8], now_ns: i64, envelope: &Envelope) -> Result<Self> {
        let (count, mut scratch) = (chunk.len(), Vec::new());
        let mut head = Vec::with_capacity((count + 2) * ROW_BYTES);
        let out = &mut head;
        open_column(out, "origin", count);
        let origins = number_origins(chunk, |_, index| walk::put_int(out, index as i128));

        open_column(out, "time", count);
        let times = chunk.rows().iter().map(|row| row.time_ns.unwrap_or(now_ns));
        times.clone().for_each(|time_ns| walk::put_int(out, time_ns.into()));
        let (earliest_ns, latest_ns) = (times.clone().min().unwrap_or(now_ns), times.max().unwrap_or(now_ns));

        open_column(out, "id", if digests.is_empty() { 0 } else { count });
        for (digest, _) in digests.iter().zip(mask).filter(|(_, wanted)| **wanted != 0) {
            walk::put_int(out, short_id(digest).into());
        }

        open_column(out, "position", count);
        for &Row { flags, position, .. } in chunk.rows() {
            if flags & RELEASED == 0 { walk::put_int(out, position.into()) } else { out.push(NIL) }
        }

        open_column(out, "envelope", count);
        for record in chunk.records() {
            walk::put_bin(out, envelope.of(record.source, &mut scratch)?);
        }

        open_column(out, "record", count);
        Ok(Self { chunk, head, origins, earliest_ns, latest_ns })
    }

    /// Pass the packed columns to `put` in pieces.
    pub fn write(&self, mut put: impl FnMut(&[u8])) {
        put(&self.head);
        self.chunk.records().for_each(|record| put(if record.body.is_empty() { &[NIL] } else { record.body }));
    }
}
