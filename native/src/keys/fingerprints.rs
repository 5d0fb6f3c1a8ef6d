//! Writes the digests of the `fingerprint` rule, for records whose values are those that JSON has.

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
use crate::values::walk::{self, Kind, Number};

const MAX_DEPTH: usize = 32;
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

/// Writes the text that a digest is made of. A method returns None if the record is left to the rule.
struct Text {
    out: Vec<u8>,
    masking: Scratch,
}

/// A name and a value, with the masks for that value.
type Member<'v> = (&'v [u8], &'v [u8], Option<&'v Masks>);

/// Add a map's names and values to `members`.
fn list_members<'v>(map: &'v [u8], masks: Option<&'v Masks>, members: &mut Vec<Member<'v>>) -> Option<()> {
    let head = walk::head(map, 0).ok().filter(|head| head.kind == Kind::Map)?;
    let mut at = head.start;
    for _ in 0..head.length {
        let (name, start) = (walk::text(&map[at..])?, walk::skip(map, at).ok()?);
        at = walk::skip(map, start).ok()?;
        let value = &map[start..at];
        members.push((name, value, masks_of_field(masks, Some(name), value)));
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
            Kind::Int | Kind::Float => match walk::number(value)? {
                Number::Int(whole) => write!(out, "{whole}").ok()?,
                Number::Float(amount) => put_float(out, Some(amount).filter(|amount| amount.is_finite())?),
            },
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
            Kind::Bin | Kind::Ext => return None,
        }
        Some(())
    }

    /// Write `name|value|` for each member, sorted by name. A repeated key's last use wins.
    fn put_members(&mut self, maps: &[(&[u8], Option<&Masks>)], room: usize) -> Option<()> {
        let mut members = Vec::with_capacity(16);
        for &(map, masks) in maps.iter().filter(|(map, _)| !map.is_empty()) {
            list_members(map, masks, &mut members)?;
        }
        members.sort_by_key(|&(name, ..)| name);
        let mut uses = members.chunk_by(|a, b| a.0 == b.0).filter_map(|uses| uses.last());
        uses.try_for_each(|&(name, value, masks)| self.put_pair(name, Some(value), masks, room))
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

    /// Append the digest, as msgpack.
    pub fn put_digest(&self, text: &[u8], out: &mut Vec<u8>) {
        (self.hasher)(text, out);
    }

    /// Write the digest of each record in `view` into the same record in `chunk`.
    ///
    /// Also return the mask of the records that it left alone for their unusual values, the number of records that
    /// have none of the fields, and the number in which the target could not be set.
    pub fn write(&self, chunk: &Chunk, view: &Chunk) -> (Chunk, Vec<u8>, usize, usize) {
        let mut text = Text { out: Vec::new(), masking: Scratch::default() };
        let (mut out, mut editor, mut digest) = (Builder::from_parent(chunk), Editor::default(), Vec::new());
        let (mut unusual, mut missing, mut unwritten) = (Vec::with_capacity(chunk.len()), 0, 0);
        for (row, seen) in chunk.rows().iter().zip(view.records()) {
            text.out.clear();
            let has_field = self.put_text(&seen, &mut text);
            unusual.push(has_field.is_none().into());
            missing += usize::from(has_field == Some(false));
            if has_field != Some(true) {
                out.keep(row);
                continue;
            }
            digest.clear();
            self.put_digest(&text.out, &mut digest);
            match editor.edit(chunk.record(row), &self.spec.target, Some(&digest)) {
                Some(edited) => out.push(edited),
                None => {
                    unwritten += 1;
                    out.keep(row);
                }
            }
        }
        (out.finish(), unusual, missing, unwritten)
    }

    /// Returns whether the record has any of the fields.
    fn put_text(&self, record: &Record, text: &mut Text) -> Option<bool> {
        let spec = &self.spec;
        if record.body.is_empty() {
            return None;
        }
        let masks = self.masks.as_deref();
        if spec.fields.is_empty() {
            text.out.push(b'|');
            // The context identifies the record's source, so it is never masked.
            return text.put_members(&[(&record.origin.context, None), (record.body, masks)], MAX_DEPTH).map(|()| true);
        }
        let values = spec.fields.iter().map(|path| {
            let name = if let Some(Step::Key(name)) = path.last() { Some(&name[..]) } else { None };
            let value = paths::read(record, path);
            let masks = value.as_deref().and_then(|value| masks_of_field(masks, name, value));
            (value, masks)
        });
        if !spec.names.is_empty() {
            text.out.push(b'|');
            return spec.names.iter().zip(values).try_fold(false, |has_field, (name, (value, masks))| {
                text.put_pair(name, value.as_deref(), masks, MAX_DEPTH).map(|()| has_field || value.is_some())
            });
        }
        let Some((Some(last), masks)) = values.rev().find(|(value, _)| value.is_some()) else { return Some(false) };
        match walk::head(&last, 0).ok()?.kind {
            // Logstash digests each element, or the integer's bytes.
            Kind::Array => None,
            Kind::Int if spec.method.starts_with("murmur3") => None,
            _ => text.put(&last, masks, MAX_DEPTH).map(|()| true),
        }
    }
}
