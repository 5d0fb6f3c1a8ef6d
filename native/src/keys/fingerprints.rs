//! Writes the digests of the `fingerprint` rule, which equal those of Logstash's filter.

use std::borrow::Cow;
use std::io::Write;
use std::sync::Arc;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use hmac::digest::Digest;
use hmac::{EagerHash, Hmac, KeyInit, Mac};

use crate::records::chunk::{Builder, Chunk};
use crate::text::canonical::masks_of_field;
use crate::text::masks::{Masks, Scratch};
use crate::types::{FingerprintSpec, Record, Step};
use crate::values::json_text::put_float;
use crate::values::paths::{self, Editor};
use crate::values::times::{moment, time_text};
use crate::values::walk::{self, Kind, Number};

const MAX_DEPTH: usize = 200;
/// The size of the longest digest, which is SHA-512's.
const MAX_DIGEST_BYTES: usize = 64;

/// Appends the digest of a text, as msgpack.
type Hasher = Box<dyn Fn(&[u8], &mut Vec<u8>) + Send + Sync>;

fn put_encoded(out: &mut Vec<u8>, digest: &[u8], base64: bool) {
    let mut text = [0; 2 * MAX_DIGEST_BYTES];
    let length = if base64 {
        STANDARD.encode_slice(digest, &mut text).unwrap_or(0)
    } else {
        let digit = |value: u8| value + if value < 10 { b'0' } else { b'a' - 10 };
        for (pair, byte) in text.as_chunks_mut().0.iter_mut().zip(digest) {
            *pair = [digit(byte >> 4), digit(byte & 15)];
        }
        2 * digest.len()
    };
    walk::put_text(out, &text[..length]);
}

fn hasher<D: Digest + EagerHash + 'static>(spec: &FingerprintSpec) -> Option<Hasher>
where
    Hmac<D>: Clone + Send + Sync,
{
    let base64 = spec.base64;
    let Some(key) = &spec.key else {
        return Some(Box::new(move |text, out| put_encoded(out, &D::digest(text), base64)));
    };
    let keyed = Hmac::<D>::new_from_slice(key).ok()?;
    Some(Box::new(move |text, out| put_encoded(out, &keyed.clone().chain_update(text).finalize().into_bytes(), base64)))
}

/// Writes the text that a digest is made of. A method returns None if a value is unreadable.
struct Text {
    out: Vec<u8>,
    masking: Scratch,
}

/// A name and a value, with the masks for that value.
type Member<'v> = (Cow<'v, [u8]>, &'v [u8], Option<&'v Masks>);

/// Write a number as Python's `repr` does.
fn put_number(out: &mut Vec<u8>, number: Number) -> Option<()> {
    match number {
        Number::Int(whole) => write!(out, "{whole}").ok()?,
        Number::Float(amount) if amount.is_nan() => out.extend_from_slice(b"nan"),
        Number::Float(amount) if amount.is_infinite() => write!(out, "{amount}").ok()?,
        Number::Float(amount) => put_float(out, amount),
    }
    Some(())
}

/// Write bytes as Python's `repr` does.
fn put_quoted(out: &mut Vec<u8>, bytes: &[u8]) {
    let quote = if bytes.contains(&b'\'') && !bytes.contains(&b'"') { b'"' } else { b'\'' };
    out.extend([b'b', quote]);
    for &byte in bytes {
        match byte {
            b'\'' | b'"' if byte != quote => out.push(byte),
            _ => out.extend(byte.escape_ascii()),
        }
    }
    out.push(quote);
}

/// A key that is no string is spelled as Python prints it.
fn name_of(key: &[u8]) -> Option<Cow<'_, [u8]>> {
    if let Some(text) = walk::text(key) {
        return Some(text.into());
    }
    let mut name = Vec::new();
    match walk::head(key, 0).ok()?.kind {
        Kind::Nil => name.extend_from_slice(b"None"),
        Kind::Bool => name.extend_from_slice(if key[0] == 0xc3 { b"True" } else { b"False" }),
        Kind::Bin => put_quoted(&mut name, walk::payload(key, Kind::Bin)?),
        _ => put_number(&mut name, walk::number(key)?)?,
    }
    Some(name.into())
}

/// Add a map's names and values to `members`.
fn list_members<'v>(map: &'v [u8], masks: Option<&'v Masks>, members: &mut Vec<Member<'v>>) -> Option<()> {
    let head = walk::head(map, 0).ok().filter(|head| head.kind == Kind::Map)?;
    let mut at = head.start;
    for _ in 0..head.length {
        let (name, start) = (name_of(&map[at..])?, walk::skip(map, at).ok()?);
        at = walk::skip(map, start).ok()?;
        let value = &map[start..at];
        let masks = masks_of_field(masks, Some(&name), value);
        members.push((name, value, masks));
    }
    Some(())
}

impl Text {
    fn put(&mut self, value: &[u8], masks: Option<&Masks>, room: usize) -> Option<()> {
        let (head, out) = (walk::head(value, 0).ok()?, &mut self.out);
        match head.kind {
            Kind::Str => {
                let text = walk::text(value)?;
                out.extend_from_slice(masks.map_or(text, |masks| masks.apply(text, &mut self.masking)));
            }
            Kind::Nil => {}
            Kind::Bool => out.extend_from_slice(if value[0] == 0xc3 { b"true" } else { b"false" }),
            Kind::Int | Kind::Float => put_number(out, walk::number(value)?)?,
            Kind::Array => {
                let (mut at, room) = (head.start, room.checked_sub(1)?);
                for index in 0..head.length {
                    self.out.extend((index > 0).then_some(b'|'));
                    self.put(&value[at..], masks, room)?;
                    at = walk::skip(value, at).ok()?;
                }
            }
            Kind::Map => {
                let start = self.out.len();
                self.put_members(&[(value, masks)], room.checked_sub(1)?)?;
                self.out.truncate(start.max(self.out.len().saturating_sub(1))); // no `|` follows its last value
            }
            Kind::Bin => out.extend_from_slice(walk::payload(value, Kind::Bin)?),
            Kind::Ext => match moment(value).map(time_text) {
                Some(text) => {
                    // It has 3, 6 or 9 decimals, as many as it needs.
                    let end = [23, 26].into_iter().find(|&end| text[end..29].iter().all(|&digit| digit == b'0'));
                    out.extend_from_slice(&text[..end.unwrap_or(29)]);
                    out.push(b'Z');
                }
                None => out.extend_from_slice(walk::payload(value, Kind::Ext)?.get(1..)?),
            },
        }
        Some(())
    }

    /// Write `name|value|` for each member, sorted by name. A repeated key's last use wins.
    fn put_members(&mut self, maps: &[(&[u8], Option<&Masks>)], room: usize) -> Option<()> {
        let mut members = Vec::with_capacity(16);
        for &(map, masks) in maps.iter().filter(|(map, _)| !map.is_empty()) {
            list_members(map, masks, &mut members)?;
        }
        members.sort_by(|a, b| a.0.cmp(&b.0));
        let mut uses = members.chunk_by(|a, b| a.0 == b.0).filter_map(|uses| uses.last());
        uses.try_for_each(|(name, value, masks)| self.put_pair(name, Some(value), *masks, room))
    }

    fn put_pair(&mut self, name: &[u8], value: Option<&[u8]>, masks: Option<&Masks>, room: usize) -> Option<()> {
        self.out.extend_from_slice(name);
        self.out.push(b'|');
        value.map_or(Some(()), |value| self.put(value, masks, room))?;
        self.out.push(b'|');
        Some(())
    }
}

pub struct Fingerprinter {
    spec: FingerprintSpec,
    masks: Option<Arc<Masks>>,
    hasher: Hasher,
}

impl Fingerprinter {
    /// None if the method is unknown.
    pub fn new(spec: FingerprintSpec, masks: Option<Arc<Masks>>) -> Option<Self> {
        let base64 = spec.base64;
        // The murmur functions fail only if their reader does, and reading a slice cannot fail.
        let hasher: Hasher = match &spec.method[..] {
            "md5" => hasher::<md5::Md5>(&spec)?,
            "sha1" => hasher::<sha1::Sha1>(&spec)?,
            "sha256" => hasher::<sha2::Sha256>(&spec)?,
            "sha384" => hasher::<sha2::Sha384>(&spec)?,
            "sha512" => hasher::<sha2::Sha512>(&spec)?,
            "murmur3" => {
                Box::new(|mut text, out| walk::put_int(out, murmur3::murmur3_32(&mut text, 0).unwrap_or(0).into()))
            }
            "murmur3_128" => Box::new(move |mut text, out| {
                put_encoded(out, &murmur3::murmur3_x64_128(&mut text, 2).unwrap_or(0).to_le_bytes(), base64);
            }),
            _ => return None,
        };
        Some(Self { spec, masks, hasher })
    }

    /// Write the digest of each record in `view` into the same record in `chunk`.
    ///
    /// Also return the number of records that have none of the fields, and the number of errors.
    pub fn write(&self, chunk: &Chunk, view: &Chunk) -> (Chunk, usize, usize) {
        let mut text = Text { out: Vec::new(), masking: Scratch::default() };
        let (mut out, mut editor, mut digest) = (Builder::editing(chunk), Editor::default(), Vec::new());
        let (mut missing, mut errors) = (0, 0);
        for (row, seen) in chunk.rows().iter().zip(view.records()) {
            let record = chunk.record(row);
            digest.clear();
            match self.put_digest(&seen, &mut text, &mut digest) {
                Some(()) => missing += usize::from(digest.is_empty()),
                None => {
                    errors += 1;
                    digest.clear();
                    digest.extend(paths::read(&record, &self.spec.target).map(|_| walk::NIL));
                }
            }
            if digest.is_empty() {
                out.keep(row);
            } else if let Some(edited) = editor.edit(record, &self.spec.target, Some(&digest)) {
                out.push(edited);
            } else {
                errors += 1;
                out.keep(row);
            }
        }
        (out.finish(), missing, errors)
    }

    /// Append a record's digest, as msgpack, or nothing if it has none of the fields. None if it is unreadable.
    fn put_digest(&self, record: &Record, text: &mut Text, out: &mut Vec<u8>) -> Option<()> {
        let (spec, masks) = (&self.spec, self.masks.as_deref());
        if record.body.is_empty() {
            return None;
        }
        text.out.clear();
        text.out.push(b'|');
        if spec.fields.is_empty() {
            // The context identifies the record's source, so it is never masked.
            text.put_members(&[(&record.origin.context, None), (record.body, masks)], MAX_DEPTH)?;
            (self.hasher)(&text.out, out);
            return Some(());
        }
        let values = spec.fields.iter().map(|path| {
            let name = if let Some(Step::Key(name)) = path.last() { Some(&name[..]) } else { None };
            let value = paths::read(record, path);
            let masks = value.as_deref().and_then(|value| masks_of_field(masks, name, value));
            (value, masks)
        });
        if !spec.names.is_empty() {
            let mut has_field = false;
            for (name, (value, masks)) in spec.names.iter().zip(values) {
                text.put_pair(name, value.as_deref(), masks, MAX_DEPTH)?;
                has_field |= value.is_some();
            }
            if has_field {
                (self.hasher)(&text.out, out);
            }
            return Some(());
        }
        let Some((Some(last), masks)) = values.rev().find(|(value, _)| value.is_some()) else { return Some(()) };
        let head = walk::head(&last, 0).ok()?;
        if head.kind != Kind::Array {
            return self.put_digest_of_one(&last, masks, text, out);
        }
        walk::put_header(out, Kind::Array, head.length);
        let mut at = head.start;
        for _ in 0..head.length {
            let start = at;
            at = walk::skip(&last, start).ok()?;
            self.put_digest_of_one(&last[start..at], masks, text, out)?;
        }
        Some(())
    }

    /// Logstash gives murmur an integer's bytes, and not its digits.
    fn put_digest_of_one(&self, value: &[u8], masks: Option<&Masks>, text: &mut Text, out: &mut Vec<u8>) -> Option<()> {
        text.out.clear();
        match walk::number(value) {
            Some(Number::Int(whole)) if self.spec.method.starts_with("murmur3") => {
                let width = if self.spec.method == "murmur3_128" && i32::try_from(whole).is_ok() { 4 } else { 8 };
                text.out.extend_from_slice(&whole.to_le_bytes()[..width]);
            }
            _ => text.put(value, masks, MAX_DEPTH)?,
        }
        (self.hasher)(&text.out, out);
        Some(())
    }
}
