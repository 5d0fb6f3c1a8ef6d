//! Lines of text, and lines of JSON.

use std::sync::Arc;

use bytes::Bytes;
use jiter::{Jiter, JiterError, Peek};

use crate::chunk::{Builder, Chunk, Span};
use crate::types::{BIG_INTEGER, Bounds, MAX_RECURSION, OPAQUE, Origin};
use crate::walk::{self, Kind, Unclosed};

/// The line is not a JSON object within the bounds.
pub(crate) struct Unreadable;

impl From<JiterError> for Unreadable {
    fn from(_: JiterError) -> Self {
        Self
    }
}

fn put_number(out: &mut Vec<u8>, digits: &[u8]) -> Option<()> {
    let text = str::from_utf8(digits).ok()?;
    if let Ok(whole) = text.parse::<i64>().map(i128::from).or_else(|_| text.parse::<u64>().map(i128::from)) {
        walk::put_int(out, whole);
    } else if digits.iter().any(|byte| matches!(byte, b'.' | b'e' | b'E')) {
        walk::put_float(out, text.parse().ok()?);
    } else {
        walk::put_ext(out, BIG_INTEGER, digits);
    }
    Some(())
}

/// Transcode the value that starts with `peek`, which may hold containers `room` deep.
#[inline(always)]
fn put_value(out: &mut Vec<u8>, json: &mut Jiter, peek: Peek, room: usize) -> Result<(), Unreadable> {
    match peek {
        Peek::String => walk::put_text(out, json.known_str()?.as_bytes()),
        Peek::Object => put_object(out, json, room.checked_sub(1).ok_or(Unreadable)?)?,
        Peek::Array => put_array(out, json, room.checked_sub(1).ok_or(Unreadable)?)?,
        Peek::True | Peek::False => walk::put_bool(out, json.known_bool(peek)?),
        Peek::Null => {
            json.known_null()?;
            out.push(walk::NIL);
        }
        _ => put_number(out, json.known_number_bytes(peek)?).ok_or(Unreadable)?,
    }
    Ok(())
}

fn put_object(out: &mut Vec<u8>, json: &mut Jiter, room: usize) -> Result<(), Unreadable> {
    let (map, mut length) = (Unclosed::open(out), 0);
    let mut next = json.known_object()?;
    while let Some(key) = next {
        walk::put_text(out, key.as_bytes());
        let peek = json.peek()?;
        put_value(out, json, peek, room)?;
        length += 1;
        next = json.next_key()?;
    }
    map.close(out, Kind::Map, length);
    Ok(())
}

fn put_array(out: &mut Vec<u8>, json: &mut Jiter, room: usize) -> Result<(), Unreadable> {
    let (array, mut length) = (Unclosed::open(out), 0);
    let mut next = json.known_array()?;
    while let Some(peek) = next {
        put_value(out, json, peek, room)?;
        length += 1;
        next = json.array_step()?;
    }
    array.close(out, Kind::Array, length);
    Ok(())
}

pub(crate) fn put_json(out: &mut Vec<u8>, line: &[u8], depth: usize) -> Result<(), Unreadable> {
    let mut json = Jiter::new(line);
    if json.peek()? != Peek::Object {
        return Err(Unreadable);
    }
    put_value(out, &mut json, Peek::Object, depth.min(MAX_RECURSION))?;
    Ok(json.finish()?)
}

/// A record for each line, whose position is the line's index. Its source always ends with a newline.
pub fn read_lines(input: &Bytes, as_json: bool, tag: &[u8], bounds: &Bounds) -> Chunk {
    let (mut out, origin) = (Builder::reading(input), Arc::new(Origin::tagged(tag)));
    out.reserve(input.len() + input.len() / 8);
    let unended = input.last().is_some_and(|&last| last != b'\n').then_some(input.len());
    let mut next = 0;
    for (index, end) in memchr::memchr_iter(b'\n', input).chain(unended).enumerate() {
        let start = std::mem::replace(&mut next, end + 1);
        let line = &input[start..end];
        let blank = line.iter().all(|byte| matches!(byte, b' ' | b'\t' | b'\r'));
        let body = match (as_json, blank) {
            (true, true) => continue,
            (true, false) => out.try_write(|arena| put_json(arena, line, bounds.depth)).unwrap_or_default().0,
            (false, true) => Span::default(),
            (false, false) => out.write(|arena| {
                arena.extend_from_slice(b"\x81\xa3log");
                walk::put_text(arena, line.strip_suffix(b"\r").unwrap_or(line));
            }),
        };
        let source = if end < input.len() { Span::of_input(start..next) } else { out.concat(&[line, b"\n"]) };
        out.add(body, None, source, &origin, index as i64, if body.is_empty() { OPAQUE } else { 0 });
    }
    out.finish()
}
