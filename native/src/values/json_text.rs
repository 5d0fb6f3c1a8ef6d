//! Converts a JSON object to msgpack, and spells floats as JSON has them.

use std::io::Write;

use jiter::{Jiter, JiterError, Peek};

use crate::types::{BIG_INTEGER, MAX_RECURSION};
use crate::values::walk::{self, Kind, Unclosed};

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

/// Write a finite float as Python does, which is how it appears in our JSON.
pub fn put_float(out: &mut Vec<u8>, amount: f64) {
    let mut buffer = zmij::Buffer::new();
    let text = buffer.format_finite(amount.abs());
    out.extend(amount.is_sign_negative().then_some(b'-'));
    // Python turns to an exponent one place sooner, and gives it a sign and at least two digits.
    let _ = if let Some((first, rest)) = text.strip_prefix("0.0000").map(|digits| digits.split_at(1)) {
        write!(out, "{first}{}{rest}e-05", if rest.is_empty() { "" } else { "." })
    } else if let Some((digits, exponent)) = text.split_once('e') {
        write!(out, "{digits}e{:+03}", exponent.parse::<i32>().unwrap_or(0))
    } else {
        out.write_all(text.as_bytes())
    };
}
