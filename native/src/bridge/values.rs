//! The members of flat records, and their values in protobuf.

use std::borrow::Cow;
use std::sync::Arc;

use foldhash::HashMap;

use crate::error::{Error, Result};
use crate::formats::protobufs::wire::{put_field, put_message, put_varint_field};
use crate::formats::protobufs::{TIMESTAMP, hex};
use crate::records::chunk::{Builder, Chunk, Span};
use crate::types::{BIG_INTEGER, Origin, Record};
use crate::values::times::{SECOND, entry_time, moment};
use crate::values::walk::{self, Kind, Number};

/// Protobuf libraries read 100 nested messages, and each map takes three.
const MAX_LEVELS: usize = 28;

pub fn is_map(value: &[u8]) -> bool {
    walk::head(value, 0).is_ok_and(|head| head.kind == Kind::Map)
}

pub fn has_members(value: &[u8]) -> bool {
    walk::head(value, 0).is_ok_and(|head| head.kind == Kind::Map && head.length > 0)
}

/// Fluentd sends text as a bin if it does not know the encoding, so a bin counts as text.
#[inline]
pub fn content(value: &[u8]) -> Option<&[u8]> {
    walk::text(value).or_else(|| walk::payload(value, Kind::Bin))
}

pub fn integer(value: &[u8]) -> Option<i128> {
    if let Some(Number::Int(whole)) = walk::number(value) { Some(whole) } else { None }
}

pub fn instant(value: &[u8]) -> Option<i64> {
    walk::payload(value, Kind::Ext).and_then(|_| entry_time(value))
}

pub fn packed_instant(time_ns: i64) -> [u8; 15] {
    let mut value = [0xc7, 12, TIMESTAMP, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0];
    value[3..7].copy_from_slice(&(time_ns.rem_euclid(SECOND) as u32).to_be_bytes());
    value[7..].copy_from_slice(&time_ns.div_euclid(SECOND).to_be_bytes());
    value
}

pub fn packed_text(text: &[u8]) -> Vec<u8> {
    walk::packed(walk::put_text, text)
}

#[inline]
pub fn is_utf8(text: &[u8]) -> bool {
    text.is_ascii() || str::from_utf8(text).is_ok()
}

/// Every protocol but Forward demands names in UTF-8.
#[inline]
fn name(key: &[u8]) -> Cow<'_, [u8]> {
    match content(key) {
        Some(text) if is_utf8(text) => text.into(),
        Some(text) => String::from_utf8_lossy(text).into_owned().into_bytes().into(),
        None => integer(key).map_or_else(|| hex(key), |whole| whole.to_string().into_bytes()).into(),
    }
}

/// The names in one map. Receivers keep one value for each name, so a second `name` becomes `name_2`, and so on.
#[derive(Default)]
struct Names<'a> {
    few: [&'a [u8]; 16],
    count: usize,
    /// Each name, with the last number that it was given. Most maps are too small to need it.
    many: Option<HashMap<Cow<'a, [u8]>, usize>>,
}

impl<'a> Names<'a> {
    #[inline]
    fn distinct(&mut self, name: Cow<'a, [u8]>) -> Cow<'a, [u8]> {
        let few = &self.few[..self.count];
        if let (None, &Cow::Borrowed(text)) = (&self.many, &name)
            && few.len() < self.few.len()
            && !few.contains(&text)
        {
            self.few[self.count] = text;
            self.count += 1;
            return name;
        }
        let many = self.many.get_or_insert_with(|| few.iter().map(|&each| (each.into(), 1)).collect());
        let (mut free, mut number) = (name.clone(), many.get(&name).copied().unwrap_or(1));
        while many.contains_key(&free) {
            number += 1;
            free = [&name[..], format!("_{number}").as_bytes()].concat().into();
        }
        many.extend([(name, number), (free.clone(), 1)]);
        free
    }
}

/// Names, and their values as msgpack.
#[derive(Default)]
pub struct Members<'a>(pub Vec<(Cow<'a, [u8]>, &'a [u8])>);

impl<'a> Members<'a> {
    /// It is empty for anything but a map.
    pub fn of(value: &'a [u8]) -> Result<Self> {
        let Some(head) = walk::head(value, 0).ok().filter(|head| head.kind == Kind::Map) else {
            return Ok(Self::default());
        };
        let (mut found, mut at) = (Vec::with_capacity(head.length.min(value.len()) + 4), head.start);
        for _ in 0..head.length {
            let start = walk::skip(value, at)?;
            let end = walk::skip(value, start)?;
            found.push((name(&value[at..start]), &value[start..end]));
            at = end;
        }
        Ok(Self(found))
    }

    pub fn push(&mut self, name: &'a [u8], value: &'a [u8]) {
        self.0.push((name.into(), value));
    }

    /// If the name is taken, it gets enough underscores before it to be free.
    pub fn add(&mut self, name: &'a [u8], value: &'a [u8]) {
        if self.0.iter().all(|(each, _)| **each != *name) {
            return self.push(name, value);
        }
        let prefixes = self.0.iter().filter_map(|(each, _)| each.strip_suffix(name));
        let longest = prefixes.filter(|prefix| prefix.iter().all(|&byte| byte == b'_')).map(<[u8]>::len).max();
        self.0.push(([&b"_".repeat(longest.unwrap_or(0) + 1), name].concat().into(), value));
    }

    /// Remove the first member that has the first of these names, and that `read` accepts.
    #[inline(always)]
    pub fn take<T>(&mut self, names: &[&str], read: impl Fn(&'a [u8]) -> Option<T>) -> Option<T> {
        for name in names {
            for (index, (each, value)) in self.0.iter().enumerate() {
                if **each == *name.as_bytes()
                    && let Some(result) = read(value)
                {
                    self.0.remove(index);
                    return Some(result);
                }
            }
        }
        None
    }

    #[inline(always)]
    pub fn take_map(&mut self, name: &str) -> &'a [u8] {
        self.take(&[name], |value| is_map(value).then_some(value)).unwrap_or_default()
    }

    pub fn put(&self, out: &mut Vec<u8>) {
        walk::put_header(out, Kind::Map, self.0.len());
        for (name, value) in &self.0 {
            walk::put_text(out, name);
            out.extend_from_slice(value);
        }
    }

    pub fn packed(&self) -> Vec<u8> {
        walk::packed(|out, members: &Self| members.put(out), self)
    }
}

pub fn within(size_bytes: usize, max_bytes: usize) -> Result<usize> {
    if size_bytes > max_bytes { Err(Error::TooLargeToSend) } else { Ok(size_bytes) }
}

/// The flat records whose bodies `put` writes.
pub fn flattened<'a>(
    chunk: &'a Chunk,
    max_bytes: usize,
    mut put: impl FnMut(&mut Vec<u8>, Record<'a>) -> Result<()>,
) -> Result<Chunk> {
    let (mut out, mut origin, mut size_bytes) = (Builder::default(), Arc::new(Origin::default()), 0);
    out.reserve(chunk.size(None).min(max_bytes));
    for record in chunk.records() {
        if origin.tag != record.origin.tag {
            origin = Arc::new(Origin::tagged(&record.origin.tag));
        }
        let (body, ()) = out.try_write(|arena| put(arena, record))?;
        size_bytes = within(size_bytes + body.len(), max_bytes)?;
        out.add(body, record.time_ns, Span::default(), &origin, 0, 0);
    }
    Ok(out.finish())
}

/// The field numbers of a protocol's Value message, and how it writes what the protocols do not share.
pub trait Values {
    const FLAG: u8;
    const WHOLE: u8;
    const REAL: u8;
    const ARRAY: u8;
    const MAP: u8;
    const BINARY: u8;
    const NULL: &[u8];

    fn put_text(out: &mut Vec<u8>, text: &[u8]);
    fn put_time(out: &mut Vec<u8>, moment: (i64, i64));

    fn put_pairs(out: &mut Vec<u8>, number: u8, members: &Members) -> Result<()> {
        let mut names = Names::default();
        members.0.iter().try_for_each(|(name, value)| {
            Self::put_pair(out, number, &names.distinct(name[..].into()), value, 0, MAX_LEVELS).map(drop)
        })
    }

    /// Write a pair whose value is at `at`, and return where that ends.
    #[inline]
    fn put_pair(out: &mut Vec<u8>, number: u8, name: &[u8], data: &[u8], at: usize, levels: usize) -> Result<usize> {
        put_message(out, number, |out| {
            put_field(out, 1, name);
            put_message(out, 2, |out| Self::put_value_at(out, data, at, levels))
        })
    }

    fn put_value(out: &mut Vec<u8>, value: &[u8]) -> Result<()> {
        Self::put_value_at(out, value, 0, MAX_LEVELS).map(drop)
    }

    /// Return where the value ends. What nests more than `levels` deep stays msgpack, as bytes.
    fn put_value_at(out: &mut Vec<u8>, data: &[u8], at: usize, levels: usize) -> Result<usize> {
        let head = walk::head(data, at)?;
        let (value, payload) = (&data[at..head.next()], &data[head.start..head.next()]);
        match head.kind {
            Kind::Str | Kind::Bin => Self::put_text(out, payload),
            Kind::Nil => out.extend_from_slice(Self::NULL),
            Kind::Bool => put_varint_field(out, Self::FLAG, u64::from(value[0] & 1)),
            Kind::Int | Kind::Float => match walk::number(value) {
                Some(Number::Int(whole)) if whole <= i64::MAX.into() => {
                    put_varint_field(out, Self::WHOLE, whole as u64)
                }
                Some(Number::Int(whole)) => Self::put_text(out, whole.to_string().as_bytes()),
                Some(Number::Float(real)) if !real.is_nan() => {
                    out.push(Self::REAL << 3 | 1);
                    out.extend_from_slice(&real.to_le_bytes());
                }
                _ => Self::put_text(out, b"NaN"), // as a number, it would crash Vector's decoder
            },
            Kind::Ext => match moment(value) {
                Some(moment) => Self::put_time(out, moment),
                None if payload[0] == BIG_INTEGER => Self::put_text(out, &payload[1..]),
                None => put_field(out, Self::BINARY, value),
            },
            Kind::Map | Kind::Array if levels == 0 => {
                let end = walk::skip(data, at)?;
                put_field(out, Self::BINARY, &data[at..end]);
                return Ok(end);
            }
            Kind::Map => {
                return put_message(out, Self::MAP, |out| {
                    let mut names = Names::default();
                    (0..head.length).try_fold(head.start, |at, _| {
                        let start = walk::skip(data, at)?;
                        Self::put_pair(out, 1, &names.distinct(name(&data[at..start])), data, start, levels - 1)
                    })
                });
            }
            Kind::Array => {
                return put_message(out, Self::ARRAY, |out| {
                    (0..head.length).try_fold(head.start, |at, _| {
                        put_message(out, 1, |out| Self::put_value_at(out, data, at, levels - 1))
                    })
                });
            }
        }
        Ok(head.next())
    }
}
