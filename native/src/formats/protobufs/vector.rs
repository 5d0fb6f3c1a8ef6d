//! Vector's events.

use std::sync::Arc;

use bytes::Bytes;

use super::values::{Protocol, TIMESTAMP, Value, put_object, put_value};
use super::wire::{Field, Malformed, Message, Parsed, range_in};
use crate::error::{Error, Result};
use crate::records::chunk::{Builder, Chunk, Span};
use crate::types::{Bounds, OPAQUE, Origin};
use crate::values::paths::member;
use crate::values::times::from_parts;
use crate::values::walk::{self, Kind, big_endian};

struct Vector;

impl Protocol for Vector {
    #[inline(always)]
    fn value(number: u32, field: Field<'_>) -> Option<Value<'_>> {
        Some(match (number, field) {
            (1, Field::Bytes(text)) => Value::Text(text),
            (2, Field::Bytes(bytes)) => Value::Instant(bytes),
            (4, Field::Varint(bits)) => Value::Integer(bits as i64),
            (5, Field::Fixed64(bits)) => Value::Real(f64::from_bits(bits)),
            (6, Field::Varint(bits)) => Value::Flag(bits != 0),
            (7, Field::Bytes(bytes)) => Value::Object(bytes),
            (8, Field::Bytes(bytes)) => Value::List(bytes),
            (9, Field::Varint(_)) => Value::Null,
            _ => return None,
        })
    }
}

enum Event<'a> {
    Empty,
    Log(Message<'a>),
    Other,
}

fn event(mut message: Message) -> Parsed<Event> {
    let mut event = Event::Empty;
    while let Some(field) = message.field()? {
        event = match (field, event) {
            ((1..=3, Field::Bytes(_)), Event::Log(_)) => return Err(Malformed), // as in `set_once`
            ((1, Field::Bytes(bytes)), _) => Event::Log(message.inner(bytes)?),
            ((2 | 3, Field::Bytes(_)), _) => Event::Other,
            (_, known) => known,
        };
    }
    Ok(event)
}

/// The seconds and nanoseconds of a transcoded Instant.
fn instant(value: &[u8]) -> Option<(i64, i64)> {
    let (nanos, seconds) = walk::payload(value, Kind::Ext)?.strip_prefix(&[TIMESTAMP])?.split_at_checked(4)?;
    Some((big_endian(seconds) as i64, (big_endian(nanos) as i32).into()))
}

/// Write a log's body. Returns its depth, and its `timestamp` or else the time at which Vector took it in.
fn put_log(out: &mut Vec<u8>, log: Message) -> Parsed<(usize, Option<i64>)> {
    let (mut fields, mut value, mut metadata) = (log, None, None);
    while let Some(field) = fields.field()? {
        match field {
            (2, Field::Bytes(bytes)) => log.set_once(&mut value, bytes)?,
            (4, Field::Bytes(bytes)) => log.set_once(&mut metadata, bytes)?,
            _ => {}
        }
    }
    let start = out.len();
    let mut depth = put_object::<Vector>(out, log, 1)?;
    if let Some(value) = value {
        out.truncate(start);
        depth = put_value::<Vector>(out, value)?;
        if !walk::head(out, start).is_ok_and(|head| head.kind == Kind::Map) {
            out.splice(start..start, *b"\x81\xa7message");
            depth += 1;
        }
    }
    let end = out.len();
    if let Some(value) = metadata.map(|metadata| metadata.single(1)).transpose()?.flatten() {
        put_value::<Vector>(out, value)?;
    }
    let ingested = || instant(member(member(&out[end..], b"vector")?, b"ingest_timestamp")?);
    let time = member(&out[start..end], b"timestamp").and_then(instant).or_else(ingested);
    out.truncate(end);
    Ok((depth, time.and_then(|(seconds, nanos)| from_parts(seconds, nanos))))
}

/// Write the metadata of a log that has been read, if it has any.
pub fn vector_metadata(out: &mut Vec<u8>, source: &[u8]) -> Result<()> {
    let path = [1, 1, 4, 1]; // the event, its log, that log's metadata, and its value
    let value = path.into_iter().try_fold(Some(Message::root(source)), |outer, number| match outer {
        Some(outer) => outer.single(number),
        None => Ok(None),
    });
    value
        .and_then(|value| value.map_or(Ok(0), |value| put_value::<Vector>(out, value)))
        .map_err(|_| Error::BadMessage)?;
    Ok(())
}

/// A log reads as its fields or, if it is not an object, as `{message: value}`. Metrics and traces are opaque.
pub fn read_vector(input: &Bytes, bounds: &Bounds) -> Result<Chunk> {
    let (mut out, origin) = (Builder::reading(input), Arc::new(Origin::default()));
    let mut batch = Message::root(input).checked().map_err(|_| Error::BadEvent(0))?;
    out.reserve(input.len());
    while let Ok(Some((bytes, whole))) = batch.next_of(1) {
        let (index, source) = (out.count(), Span::of_input(range_in(input, whole)));
        bounds.check_count(index)?;
        match event(Message::root(bytes)).map_err(|_| Error::BadEvent(index))? {
            Event::Empty => return Err(Error::EmptyEvent(index)),
            Event::Other => out.add(Span::default(), None, source, &origin, index as i64, OPAQUE),
            Event::Log(log) => {
                let (body, (depth, time_ns)) =
                    out.try_write(|arena| put_log(arena, log)).map_err(|_| Error::BadEvent(index))?;
                bounds.check_depth(depth)?;
                out.add(body, time_ns, source, &origin, index as i64, 0);
            }
        }
    }
    Ok(out.finish())
}
