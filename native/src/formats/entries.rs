//! Fluent's entries: `[time, record]`, `[[time, metadata], record]`, and the markers around a group of them.

use std::sync::Arc;

use bytes::Bytes;

use crate::error::{Error, Result};
use crate::records::chunk::{Builder, Chunk, Span};
use crate::types::{Bounds, EDITED, Origin, RELEASED, Record, Shape};
use crate::values::times::{SECOND, entry_time, ext_time, from_parts};
use crate::values::walk::{self, Kind};

const NIL: u8 = 0xc0;
const PAIR: &[u8] = b"\x92";
const GROUP_START: &[u8] = b"\0\xff\xff\xff\xff\0\0\0\0";
const GROUP_END: &[u8] = b"\0\xff\xff\xff\xfe\0\0\0\0";
/// As Fluent Bit writes it.
const END_MARKER: &[u8] = b"\x92\x92\xd7\0\xff\xff\xff\xfe\0\0\0\0\xdf\0\0\0\0\xdf\0\0\0\0";

#[derive(Default)]
struct Time<'a> {
    ns: Option<i64>,
    /// The payload, if it is an ext.
    marker: &'a [u8],
}

/// The time at `at`, and where it ends.
#[inline(always)]
fn time(data: &[u8], at: usize) -> Result<(Time<'_>, usize)> {
    let head = walk::head(data, at)?;
    let time = match head.kind {
        Kind::Ext => {
            let marker = &data[head.start..head.next()];
            let (seconds, nanos) = ext_time(marker).ok_or(Error::NotATime(at))?;
            Time { ns: from_parts(seconds, nanos), marker }
        }
        Kind::Nil | Kind::Int | Kind::Float => Time { ns: entry_time(&data[at..]), marker: &[] },
        _ => return Err(Error::NotATime(at)),
    };
    Ok((time, head.next()))
}

#[inline(always)]
fn is_map(data: &[u8], at: usize) -> Result<bool> {
    Ok(walk::head(data, at)?.kind == Kind::Map)
}

/// Return where the record at `at` ends. The caller must add this record to `out` next.
#[inline(always)]
fn record_end(data: &[u8], at: usize, bounds: &Bounds, out: &mut Builder) -> Result<usize> {
    match walk::head(data, at)? {
        map if map.kind == Kind::Map => walk::skip_noting_keys(data, at, map, bounds.depth, out.key_offsets()),
        _ => Err(Error::RecordNotAMap(at)),
    }
}

/// The entry's time, and where its record starts.
#[inline(always)]
fn entry_head<'a>(data: &'a [u8], at: usize, bounds: &Bounds) -> Result<(Time<'a>, usize)> {
    let entry = walk::head(data, at)?;
    if !entry.is_pair() {
        return Err(Error::NotAnEntry(at));
    }
    let first = walk::head(data, entry.start)?;
    if !first.is_pair() {
        return time(data, entry.start);
    }
    let (time, metadata) = time(data, first.start)?;
    if !is_map(data, metadata)? {
        return Err(Error::MetadataNotAMap(metadata));
    }
    Ok((time, walk::skip_within(data, metadata, bounds.depth)?))
}

/// Read `count` entries, or all of them, and return where they end. `bare` also accepts a map with no time.
///
/// Without `bare`, an entry whose record is nil is skipped, as Fluentd skips it.
pub fn read_entries(
    input: &Bytes,
    start: usize,
    count: Option<usize>,
    tag: &[u8],
    bounds: &Bounds,
    bare: bool,
) -> Result<(Chunk, usize)> {
    let (data, mut out) = (&input[..], Builder::reading(input));
    let ungrouped = Arc::new(Origin::tagged(tag));
    let (mut origin, mut at, mut seen) = (ungrouped.clone(), start, 0);
    while count.map_or(at < data.len(), |count| seen < count) {
        bounds.check_count(seen)?;
        seen += 1;
        let entry = at;
        let (time, body) =
            if bare && is_map(data, at)? { (Time::default(), at) } else { entry_head(data, at, bounds)? };
        if !bare && data.get(body) == Some(&NIL) && time.marker != GROUP_START && time.marker != GROUP_END {
            at = body + 1;
            continue;
        }
        at = record_end(data, body, bounds, &mut out)?;
        if time.marker == GROUP_START {
            let (context, group) = (input.slice(body..at), input.slice(entry..body));
            origin = Arc::new(Origin { context, group, ..Origin::clone(&ungrouped) });
        } else if time.marker == GROUP_END {
            origin = ungrouped.clone();
        } else {
            out.add(Span::of_input(body..at), time.ns, Span::of_input(entry..at), &origin, out.count() as i64, 0);
        }
    }
    Ok((out.finish(), at))
}

/// Read `[tag, time, record]` frames up to the first other or invalid frame, and return where they end.
pub fn read_messages(data: &[u8], mut start: usize, bounds: &Bounds) -> (Chunk, usize) {
    let (mut out, mut origin) = (Builder::default(), Arc::new(Origin::default()));
    while data.get(start) == Some(&0x93) && out.count() < bounds.records {
        let Ok(tag) = walk::head(data, start + 1) else { break };
        if tag.kind != Kind::Str || tag.length > bounds.tag_bytes {
            break;
        }
        let Ok((time, body)) = time(data, tag.next()) else { break };
        if time.marker == GROUP_START || time.marker == GROUP_END {
            break;
        }
        let Ok(end) = record_end(data, body, bounds, &mut out) else { break };
        if end - start > bounds.size_bytes {
            break;
        }
        if origin.tag != data[tag.start..tag.next()] {
            origin = Arc::new(Origin::tagged(&data[tag.start..tag.next()]));
        }
        let source = out.concat(&[PAIR, &data[tag.next()..end]]);
        out.add(source.tail(end - body), time.ns, source, &origin, out.count() as i64, 0);
        start = end;
    }
    (out.finish(), start)
}

pub fn event_time(time_ns: Option<i64>) -> [u8; 10] {
    let time_ns = time_ns.unwrap_or(0);
    let mut value = [0xd7, 0, 0, 0, 0, 0, 0, 0, 0, 0];
    value[2..6].copy_from_slice(&(time_ns.div_euclid(SECOND).clamp(0, 0xffff_fffd) as u32).to_be_bytes());
    value[6..].copy_from_slice(&(time_ns.rem_euclid(SECOND) as u32).to_be_bytes());
    value
}

/// The time of the entry whose first item is at `first`, if every receiver can read it as it is.
fn plain_time(source: &[u8], first: usize) -> Option<&[u8]> {
    let head = walk::head(source, first).ok()?;
    let at = if head.kind == Kind::Array { head.start } else { first };
    let time = walk::head(source, at).ok()?;
    matches!(time.kind, Kind::Int | Kind::Ext).then(|| &source[at..time.next()])
}

/// The part of `[[time, metadata], record]` that starts with the metadata, or nothing.
#[inline]
pub fn entry_metadata(source: &[u8]) -> &[u8] {
    let array_at = |at| walk::head(source, at).ok().filter(|head| head.kind == Kind::Array);
    let metadata = || source.get(walk::head(source, array_at(array_at(0)?.start)?.start).ok()?.next()..);
    metadata().unwrap_or_default()
}

/// What comes before the record in `[time, record]`, if the time is in the usual form.
#[inline(always)]
fn plain_head(source: &[u8]) -> Option<&[u8]> {
    source.get(..11).filter(|head| head.starts_with(b"\x92\xd7\0"))
}

#[inline]
fn entry_has_metadata(source: &[u8]) -> bool {
    plain_head(source).is_none() && walk::head(entry_metadata(source), 0).is_ok_and(|map| map.length > 0)
}

/// Whether any record has metadata or a group, which `[time, record]` has no place for.
pub fn has_metadata(chunk: &Chunk) -> bool {
    chunk.records().any(|record| !record.origin.group.is_empty() || entry_has_metadata(record.source))
}

#[inline]
fn put_entry(record: &Record, shape: Shape, put: &mut impl FnMut(&[u8])) {
    if let (Shape::Auto | Shape::Plain, Some(head)) = (shape, plain_head(record.source)) {
        put(head);
        return put(record.body);
    }
    let shape = if shape == Shape::Auto && !entry_has_metadata(record.source) { Shape::Plain } else { shape };
    let (source, released) = (record.source, record.flags & RELEASED != 0);
    let first = walk::head(source, 0).ok().filter(|head| head.kind != Kind::Map).map(|head| head.start);
    match (shape, first) {
        (Shape::Bare, None) => {}
        (Shape::Bare, _) if released => {}
        (Shape::Entries, None) if !released => {}
        (Shape::Plain, _) | (_, None) => {
            put(PAIR);
            put(first.and_then(|first| plain_time(source, first)).unwrap_or(&event_time(record.time_ns)));
        }
        (_, Some(_)) if record.flags & EDITED == 0 => return put(source),
        (_, Some(first)) => put(&source[..walk::skip(source, first).unwrap_or(0)]),
    }
    put(record.body);
}

/// Pass the packed records to `put` in pieces. Return the number of values, including group markers.
pub fn pack_entries(chunk: &Chunk, shape: Shape, mut put: impl FnMut(&[u8])) -> usize {
    let (mut opened, mut markers): (Option<&Arc<Origin>>, _) = (None, 0);
    let same_group =
        |a: &Arc<Origin>, b: &Arc<Origin>| Arc::ptr_eq(a, b) || (a.group == b.group && a.context == b.context);
    let grouped = matches!(shape, Shape::Entries | Shape::Auto);
    for record in chunk.records() {
        let wanted = Some(record.origin).filter(|origin| grouped && !origin.group.is_empty());
        if opened.take_if(|opened| !wanted.is_some_and(|wanted| same_group(opened, wanted))).is_some() {
            put(END_MARKER);
        }
        if let (None, Some(origin)) = (opened, wanted) {
            put(&origin.group);
            put(&origin.context);
            markers += 2;
        }
        opened = wanted;
        put_entry(&record, shape, &mut put);
    }
    if opened.is_some() {
        put(END_MARKER);
    }
    chunk.len() + markers
}
