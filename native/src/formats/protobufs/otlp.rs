//! OTLP's logs.

use std::sync::Arc;

use bytes::Bytes;

use super::values::{Members, Protocol, Value, put_object, put_value};
use super::wire::{Field, Malformed, Message, Parsed, range_in};
use crate::error::{Error, Result};
use crate::records::chunk::{Builder, Chunk, Span};
use crate::types::{Bounds, Origin};
use crate::values::times::fitting;
use crate::values::walk;

struct Otlp;

impl Protocol for Otlp {
    #[inline(always)]
    fn value(number: u32, field: Field<'_>) -> Option<Value<'_>> {
        Some(match (number, field) {
            (1, Field::Bytes(text)) => Value::Text(text),
            (2, Field::Varint(bits)) => Value::Flag(bits != 0),
            (3, Field::Varint(bits)) => Value::Integer(bits as i64),
            (4, Field::Fixed64(bits)) => Value::Real(f64::from_bits(bits)),
            (5, Field::Bytes(bytes)) => Value::List(bytes),
            (6, Field::Bytes(bytes)) => Value::Object(bytes),
            (7, Field::Bytes(bytes)) => Value::Binary(bytes),
            _ => return None,
        })
    }
}

#[derive(Default)]
struct Log<'a> {
    time_ns: u64,
    observed_ns: u64,
    severity_number: i32,
    severity_text: &'a [u8],
    body: Option<Message<'a>>,
    has_attributes: bool,
    trace_id: &'a [u8],
    span_id: &'a [u8],
    event_name: &'a [u8],
}

pub fn hex(bytes: &[u8]) -> Vec<u8> {
    bytes.iter().flat_map(|byte| [byte >> 4, byte & 15].map(|digit| b"0123456789abcdef"[usize::from(digit)])).collect()
}

/// Write a log's body. Returns its depth and its time.
fn put_log(out: &mut Vec<u8>, message: Message) -> Parsed<(usize, Option<i64>)> {
    let (mut fields, mut log) = (message, Log::default());
    while let Some(field) = fields.field()? {
        match field {
            (1, Field::Fixed64(time_ns)) => log.time_ns = time_ns,
            (2, Field::Varint(bits)) => log.severity_number = bits as i32,
            (3, Field::Bytes(text)) => log.severity_text = text,
            (5, Field::Bytes(bytes)) => message.set_once(&mut log.body, bytes)?,
            (6, Field::Bytes(_)) => log.has_attributes = true,
            (9, Field::Bytes(id)) => log.trace_id = id,
            (10, Field::Bytes(id)) => log.span_id = id,
            (11, Field::Fixed64(time_ns)) => log.observed_ns = time_ns,
            (12, Field::Bytes(text)) => log.event_name = text,
            _ => {}
        }
    }
    let (mut members, mut depth) = (Members::open(out), 0);
    if let Some(body) = log.body {
        depth = put_value::<Otlp>(members.key("body"), body)?;
    }
    if log.has_attributes {
        depth = depth.max(put_object::<Otlp>(members.key("attributes"), message, 6)?);
    }
    members.text_if_any("severity_text", log.severity_text);
    if log.severity_number != 0 {
        walk::put_int(members.key("severity_number"), log.severity_number.into());
    }
    members.text_if_any("trace_id", &hex(log.trace_id));
    members.text_if_any("span_id", &hex(log.span_id));
    members.text_if_any("event_name", log.event_name);
    members.close();
    let time_ns = [log.time_ns, log.observed_ns].into_iter().find(|&time_ns| time_ns != 0);
    Ok((depth + 1, time_ns.and_then(|time_ns| fitting(time_ns.into()))))
}

/// Write a Scope. Returns its depth.
fn put_scope(out: &mut Vec<u8>, scope: Message) -> Parsed<usize> {
    let (mut fields, mut name, mut version, mut has_attributes) = (scope, &[][..], &[][..], false);
    while let Some(field) = fields.field()? {
        match field {
            (1, Field::Bytes(text)) => name = text,
            (2, Field::Bytes(text)) => version = text,
            (3, Field::Bytes(_)) => has_attributes = true,
            _ => {}
        }
    }
    let mut members = Members::open(out);
    members.text_if_any("name", name);
    members.text_if_any("version", version);
    let depth = if has_attributes { put_object::<Otlp>(members.key("attributes"), scope, 3)? } else { 0 };
    members.close();
    Ok(depth + 1)
}

/// Why reading stopped.
enum Stop {
    Malformed,
    Limit(Error),
}

impl From<Malformed> for Stop {
    fn from(_: Malformed) -> Self {
        Self::Malformed
    }
}

impl From<Error> for Stop {
    fn from(error: Error) -> Self {
        Self::Limit(error)
    }
}

fn read_export(out: &mut Builder, data: &[u8], tag: &Bytes, bounds: &Bounds) -> std::result::Result<(), Stop> {
    let (mut export, absent) = (Message::root(data).checked()?, Message::root(&[]));
    let mut origin_bytes = 0;
    while let Some((bytes, _)) = export.next_of(1)? {
        let mut outer = export.inner(bytes)?;
        let group = Bytes::from(outer.without(2)?);
        let mut resource = Vec::new();
        let resource_depth = put_object::<Otlp>(&mut resource, outer.single(1)?.unwrap_or(absent), 1)?;
        while let Some((bytes, _)) = outer.next_of(2)? {
            let mut inner = outer.inner(bytes)?;
            let mut scope = Vec::new();
            let scope_depth = put_scope(&mut scope, inner.single(1)?.unwrap_or(absent))?;
            let subgroup = Bytes::from(inner.without(2)?);
            if subgroup.len() == bytes.len() {
                continue; // it has no logs
            }
            origin_bytes += group.len();
            if origin_bytes > bounds.size_bytes {
                return Err(Error::ResourcesTooLarge(bounds.size_bytes).into());
            }
            bounds.check_depth(resource_depth.max(scope_depth) + 1)?;
            let context = [b"\x82\xa8resource", &resource[..], b"\xa5scope", &scope].concat().into();
            let origin = Arc::new(Origin { tag: tag.clone(), context, group: group.clone(), subgroup });
            while let Some((log, whole)) = inner.next_of(2)? {
                bounds.check_count(out.count())?;
                let (body, (depth, time_ns)) = out.try_write(|arena| put_log(arena, Message::root(log)))?;
                bounds.check_depth(depth)?;
                out.add(body, time_ns, Span::of_input(range_in(data, whole)), &origin, out.count() as i64, 0);
            }
        }
    }
    Ok(())
}

/// Each origin's `group` is the ResourceLogs without its scopes, and `subgroup` the ScopeLogs without its logs.
pub fn read_otlp(input: &Bytes, tag: &[u8], bounds: &Bounds) -> Result<Chunk> {
    let mut out = Builder::reading(input);
    out.reserve(input.len() + input.len() / 8);
    match read_export(&mut out, input, &Bytes::copy_from_slice(tag), bounds) {
        Ok(()) => Ok(out.finish()),
        Err(Stop::Malformed) => Err(Error::BadLog(out.count())),
        Err(Stop::Limit(error)) => Err(error),
    }
}
