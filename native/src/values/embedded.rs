//! Reads the fields of a JSON object or of logfmt inside a string.

use crate::values::json_text::put_json;
use crate::values::walk::{self, EMPTY_MAP, Kind, Unclosed};

const MAX_DEPTH: usize = 64;

/// Split off the text in quotes that starts `text`, after its opening quote. The closing one may be missing.
fn quoted(text: &[u8]) -> (&[u8], &[u8]) {
    let mut at = 0;
    while let Some(found) = memchr::memchr2(b'"', b'\\', &text[at..]) {
        at += found;
        if text[at] == b'"' || at + 1 == text.len() {
            return (&text[..at], &text[at + 1..]);
        }
        at += 2;
    }
    (text, &[])
}

fn put_unescaped(out: &mut Vec<u8>, mut text: &[u8]) {
    let mut plain = Vec::new();
    while let Some(at) = memchr::memchr(b'\\', text) {
        plain.extend_from_slice(&text[..at]);
        let (byte, width) = match text.get(at + 1) {
            Some(&byte @ (b'"' | b'\\')) => (byte, 2),
            Some(b'n') => (b'\n', 2),
            Some(b'r') => (b'\r', 2),
            Some(b't') => (b'\t', 2),
            _ => (b'\\', 1),
        };
        plain.push(byte);
        text = &text[at + width..];
    }
    if plain.is_empty() {
        return walk::put_text(out, text);
    }
    plain.extend_from_slice(text);
    walk::put_text(out, &plain);
}

#[inline(always)]
fn split_before(text: &[u8], ends: impl Fn(u8) -> bool) -> (&[u8], &[u8]) {
    text.split_at(text.iter().position(|&byte| ends(byte)).unwrap_or(text.len()))
}

/// Every value is a string. Words with no `=` are left out.
fn put_logfmt(out: &mut Vec<u8>, mut text: &[u8]) {
    let (map, mut length) = (Unclosed::open(out), 0);
    while !text.is_empty() {
        text = match split_before(text, |byte| byte <= b' ' || byte == b'=' || byte == b'"') {
            (key @ [_, ..], [b'=', rest @ ..]) => {
                length += 1;
                walk::put_text(out, key);
                if let [b'"', rest @ ..] = rest {
                    let (value, rest) = quoted(rest);
                    put_unescaped(out, value);
                    rest
                } else {
                    let (value, rest) = split_before(rest, |byte| byte <= b' ');
                    walk::put_text(out, value);
                    rest
                }
            }
            (_, [b'"', rest @ ..]) => quoted(rest).1,
            (_, [_, rest @ ..] | rest) => rest,
        };
    }
    map.close(out, Kind::Map, length);
}

/// Write the fields that a value holds, as a map. A map holds its own, since a shipper may have parsed the text.
pub fn put_fields_in(out: &mut Vec<u8>, value: &[u8]) {
    match walk::head(value, 0) {
        Ok(head) if head.kind == Kind::Map => out.extend_from_slice(value),
        Ok(head) if matches!(head.kind, Kind::Str | Kind::Bin) => {
            let (text, start) = (&value[head.start..head.next()], out.len());
            if !text.trim_ascii_start().starts_with(b"{") || put_json(out, text, MAX_DEPTH).is_err() {
                out.truncate(start);
                put_logfmt(out, text);
            }
        }
        _ => out.push(EMPTY_MAP),
    }
}

/// Write one map with the members of both, where those of `fields` come last and so count. `own` may be empty.
pub fn put_merged(out: &mut Vec<u8>, own: &[u8], fields: &[u8]) {
    match (walk::head(own, 0), walk::head(fields, 0)) {
        (Ok(first), Ok(second)) if first.kind == Kind::Map => {
            walk::put_header(out, Kind::Map, first.length + second.length);
            out.extend_from_slice(&own[first.start..]);
            out.extend_from_slice(&fields[second.start..]);
        }
        _ => out.extend_from_slice(fields),
    }
}
