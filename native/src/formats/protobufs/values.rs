//! The values of either protocol, as msgpack. Each `put_` function returns how deep the containers it wrote are.

use super::wire::{Field, Malformed, Message, Parsed};
use crate::values::walk::{self, Kind, Unclosed};

/// The ext type of msgpack's timestamp.
pub const TIMESTAMP: u8 = 255;

pub enum Value<'a> {
    Null,
    Text(&'a [u8]),
    Binary(&'a [u8]),
    Flag(bool),
    Integer(i64),
    Real(f64),
    Instant(&'a [u8]),
    Object(&'a [u8]),
    List(&'a [u8]),
}

pub trait Protocol {
    /// What a field of its Value message means, if anything.
    fn value(number: u32, field: Field<'_>) -> Option<Value<'_>>;
}

pub fn put_value<P: Protocol>(out: &mut Vec<u8>, mut message: Message) -> Parsed<usize> {
    let mut value = Value::Null;
    while let Some((number, field)) = message.field()? {
        if let Some(later) = P::value(number, field) {
            if matches!(value, Value::Instant(_) | Value::Object(_) | Value::List(_)) {
                return Err(Malformed); // as in `set_once`
            }
            value = later;
        }
    }
    match value {
        Value::Text(text) => walk::put_text(out, text),
        Value::Null => out.push(walk::NIL),
        Value::Binary(bytes) => walk::put_bin(out, bytes),
        Value::Flag(flag) => walk::put_bool(out, flag),
        Value::Integer(whole) => walk::put_int(out, whole.into()),
        Value::Real(amount) => walk::put_float(out, amount),
        Value::Instant(bytes) => put_instant(out, message.inner(bytes)?)?,
        Value::Object(bytes) => return put_object::<P>(out, message.inner(bytes)?, 1),
        Value::List(bytes) => return put_list::<P>(out, message.inner(bytes)?),
    }
    Ok(0)
}

fn put_instant(out: &mut Vec<u8>, mut message: Message) -> Parsed<()> {
    let mut raw = [0; 12];
    while let Some(field) = message.field()? {
        match field {
            (1, Field::Varint(seconds)) => raw[4..].copy_from_slice(&seconds.to_be_bytes()),
            (2, Field::Varint(nanos)) => raw[..4].copy_from_slice(&(nanos as u32).to_be_bytes()),
            _ => {}
        }
    }
    walk::put_ext(out, TIMESTAMP, &raw);
    Ok(())
}

/// The key-value pairs in the fields of this number, as a map.
pub fn put_object<P: Protocol>(out: &mut Vec<u8>, mut message: Message, number: u32) -> Parsed<usize> {
    let (map, mut length, mut depth) = (Unclosed::open(out), 0, 0);
    while let Some((bytes, _)) = message.next_of(number)? {
        let (mut pair, mut key, mut value) = (message.inner(bytes)?, &[][..], None);
        while let Some(field) = pair.field()? {
            match field {
                (1, Field::Bytes(bytes)) => key = bytes,
                (2, Field::Bytes(bytes)) => pair.set_once(&mut value, bytes)?,
                _ => {}
            }
        }
        walk::put_text(out, key);
        depth = depth.max(put_value::<P>(out, value.unwrap_or(Message::root(&[])))?);
        length += 1;
    }
    map.close(out, Kind::Map, length);
    Ok(depth + 1)
}

fn put_list<P: Protocol>(out: &mut Vec<u8>, mut message: Message) -> Parsed<usize> {
    let (array, mut length, mut depth) = (Unclosed::open(out), 0, 0);
    while let Some((bytes, _)) = message.next_of(1)? {
        depth = depth.max(put_value::<P>(out, message.inner(bytes)?)?);
        length += 1;
    }
    array.close(out, Kind::Array, length);
    Ok(depth + 1)
}

/// Writes a map whose members are all optional.
pub struct Members<'a> {
    out: &'a mut Vec<u8>,
    map: Unclosed,
    length: usize,
}

impl<'a> Members<'a> {
    pub fn open(out: &'a mut Vec<u8>) -> Self {
        Self { map: Unclosed::open(out), out, length: 0 }
    }

    /// Start a member. Its value goes to what this returns.
    #[inline]
    pub fn key(&mut self, key: &str) -> &mut Vec<u8> {
        self.length += 1;
        walk::put_text(self.out, key.as_bytes());
        self.out
    }

    #[inline]
    pub fn text_if_any(&mut self, key: &str, text: &[u8]) {
        if !text.is_empty() {
            walk::put_text(self.key(key), text);
        }
    }

    pub fn close(self) {
        self.map.close(self.out, Kind::Map, self.length);
    }
}
