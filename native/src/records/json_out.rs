//! Writes msgpack values as compact JSON, for the values that have one obvious spelling.

use std::io::Write;

use crate::values::json_text::put_float;
use crate::values::walk::{self, Kind, Number};

const MAX_DEPTH: usize = 32;

fn needs_escape(byte: u8) -> bool {
    (byte < 0x20) | (byte == b'"') | (byte == b'\\')
}

fn put_string(out: &mut Vec<u8>, text: &[u8]) {
    out.push(b'"');
    // With no early exit, the compiler tests many bytes at once.
    if text.iter().fold(false, |found, &byte| found | needs_escape(byte)) {
        for &byte in text {
            match b"\"\\\x08\x0c\n\r\t".iter().position(|&special| special == byte) {
                Some(place) => out.extend_from_slice(&[b'\\', b"\"\\bfnrt"[place]]),
                None if byte < 0x20 => drop(write!(out, "\\u{byte:04x}")),
                None => out.push(byte),
            }
        }
    } else {
        out.extend_from_slice(text);
    }
    out.push(b'"');
}

/// Writes one value after another, reusing its buffers.
#[derive(Default)]
pub struct JsonWriter<'a> {
    out: Vec<u8>,
    /// The keys of the maps that are open.
    keys: Vec<&'a [u8]>,
}

impl<'a> JsonWriter<'a> {
    /// None if the value has an ext, a key that is repeated or is no string, or too many levels, or is not msgpack.
    pub fn write(&mut self, value: &'a [u8]) -> Option<&[u8]> {
        self.out.clear();
        self.keys.clear();
        (self.put(value, 0, MAX_DEPTH)? == value.len()).then_some(&self.out)
    }

    /// Returns where the value ends.
    fn put(&mut self, data: &'a [u8], at: usize, room: usize) -> Option<usize> {
        let (head, out) = (walk::head(data, at).ok()?, &mut self.out);
        match head.kind {
            Kind::Str | Kind::Bin => put_string(out, &data[head.start..head.next()]),
            Kind::Bool => out.extend_from_slice(if data[at] == 0xc3 { b"true" } else { b"false" }),
            Kind::Nil | Kind::Int | Kind::Float => match walk::number(&data[at..]) {
                Some(Number::Int(whole)) => drop(write!(out, "{whole}")),
                Some(Number::Float(amount)) if amount.is_finite() => put_float(out, amount),
                _ => out.extend_from_slice(b"null"),
            },
            Kind::Ext => return None,
            Kind::Array | Kind::Map => return self.put_container(data, head, room.checked_sub(1)?),
        }
        Some(head.next())
    }

    fn put_container(&mut self, data: &'a [u8], head: walk::Head, room: usize) -> Option<usize> {
        let (is_map, first, mut at) = (head.kind == Kind::Map, self.keys.len(), head.start);
        self.out.push(if is_map { b'{' } else { b'[' });
        for index in 0..head.length {
            self.out.extend((index > 0).then_some(b','));
            if is_map {
                let key = walk::text(&data[at..])?;
                put_string(&mut self.out, key);
                self.out.push(b':');
                self.keys.push(key);
                at = walk::skip(data, at).ok()?;
            }
            at = self.put(data, at, room)?;
        }
        self.out.push(if is_map { b'}' } else { b']' });
        let keys = &mut self.keys[first..];
        keys.sort_unstable_by_key(|key| (key.len(), *key));
        let is_repeated = keys.windows(2).any(|pair| pair[0] == pair[1]);
        self.keys.truncate(first);
        (!is_repeated).then_some(at)
    }
}
