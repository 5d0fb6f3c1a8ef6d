//! Finds where msgpack values start and end without decoding them, and writes values in their shortest form.

use crate::error::{Error, Result};

pub const NIL: u8 = 0xc0;
pub const EMPTY_MAP: u8 = 0x80;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Nil,
    Bool,
    Int,
    Float,
    Str,
    Bin,
    Ext,
    Array,
    Map,
}

impl Kind {
    /// Its index in `KINDS`, in `sidecar/kernel/types.py`.
    #[inline]
    pub fn index(self) -> u8 {
        match self {
            Self::Nil => 1,
            Self::Bool => 2,
            Self::Int | Self::Float => 3,
            Self::Str => 4,
            Self::Bin => 5,
            Self::Ext => 6,
            Self::Array => 7,
            Self::Map => 8,
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Head {
    pub kind: Kind,
    /// In items for a container, in bytes for the rest.
    pub length: usize,
    /// Where those items or bytes start.
    pub start: usize,
}

impl Head {
    #[inline(always)]
    fn is_container(self) -> bool {
        matches!(self.kind, Kind::Array | Kind::Map)
    }

    /// Where the next head is: after a scalar, or at a container's first item.
    #[inline(always)]
    pub fn next(self) -> usize {
        if self.is_container() { self.start } else { self.start.saturating_add(self.length) }
    }

    /// How many values a container holds, counting a map's keys.
    #[inline(always)]
    fn children(self) -> u64 {
        match self.kind {
            Kind::Array => self.length as u64,
            Kind::Map => self.length as u64 * 2,
            _ => 0,
        }
    }

    pub fn is_pair(self) -> bool {
        self.kind == Kind::Array && self.length == 2
    }
}

/// As `head`, but a scalar's bytes need not be there yet.
#[inline(always)]
fn header(data: &[u8], at: usize) -> Result<Head> {
    let &first = data.get(at).ok_or(Error::CutShort(at))?;
    let fixed = |kind, length: u8| Ok(Head { kind, length: length.into(), start: at + 1 });
    // Most of a log is short strings, and a branch is cheaper than the jump table below.
    if first & 0xe0 == 0xa0 {
        return fixed(Kind::Str, first & 0x1f);
    }
    let sized = |kind, width: usize| {
        let start = at + 1 + width;
        let digits = data.get(at + 1..start).ok_or(Error::CutShort(at))?;
        let length = (big_endian(digits) as usize).saturating_add(usize::from(kind == Kind::Ext));
        Ok(Head { kind, length, start })
    };
    match first {
        0x80..=0x8f => fixed(Kind::Map, first & 0x0f),
        0x90..=0x9f => fixed(Kind::Array, first & 0x0f),
        0xc0 => fixed(Kind::Nil, 0),
        0xc1 => Err(Error::UnusedByte(at)),
        0xc2 | 0xc3 => fixed(Kind::Bool, 0),
        0xc4..=0xc6 => sized(Kind::Bin, 1 << (first - 0xc4)),
        0xc7..=0xc9 => sized(Kind::Ext, 1 << (first - 0xc7)),
        0xca => fixed(Kind::Float, 4),
        0xcb => fixed(Kind::Float, 8),
        0xcc..=0xd3 => fixed(Kind::Int, 1 << (first & 3)),
        0xd4..=0xd8 => fixed(Kind::Ext, 1 + (1 << (first - 0xd4))),
        0xd9 => sized(Kind::Str, 1),
        0xda => sized(Kind::Str, 2),
        0xdb => sized(Kind::Str, 4),
        0xdc => sized(Kind::Array, 2),
        0xdd => sized(Kind::Array, 4),
        0xde => sized(Kind::Map, 2),
        0xdf => sized(Kind::Map, 4),
        _ => fixed(Kind::Int, 0),
    }
}

#[inline(always)]
pub fn big_endian(digits: &[u8]) -> u64 {
    digits.iter().fold(0, |sum, &digit| sum << 8 | u64::from(digit))
}

/// The head of the value at `at`. A scalar's bytes are all within `data`.
#[inline(always)]
pub fn head(data: &[u8], at: usize) -> Result<Head> {
    let head = header(data, at)?;
    if head.next() <= data.len() { Ok(head) } else { Err(Error::CutShort(at)) }
}

/// Where the value at `at` ends, and how many containers are in it, itself included.
#[inline(always)]
fn survey(data: &[u8], mut at: usize) -> Result<(usize, usize)> {
    let (mut pending, mut containers) = (1_u64, 0);
    while pending > 0 {
        pending -= 1;
        if let Some(end) = text_end(data, at) {
            at = end;
            continue;
        }
        let head = match data.get(at) {
            Some(&first @ 0x80..=0x8f) => Head { kind: Kind::Map, length: (first & 0x0f).into(), start: at + 1 },
            _ => head(data, at)?,
        };
        at = head.next();
        pending = pending.saturating_add(head.children());
        containers += usize::from(head.is_container());
    }
    Ok((at, containers))
}

/// Where the string at `at` ends, if it is whole and in one of the two forms that most of a log is made of.
#[inline(always)]
fn text_end(data: &[u8], at: usize) -> Option<usize> {
    let end = match *data.get(at)? {
        first @ 0xa0..=0xbf => at + usize::from(first) - 0x9f,
        0xd9 => at + 2 + usize::from(*data.get(at + 1)?),
        _ => return None,
    };
    (end <= data.len()).then_some(end)
}

/// The string at `at`, if it is in the one-byte form.
#[inline(always)]
pub fn short_text(data: &[u8], at: usize) -> Option<&[u8]> {
    let length = usize::from(*data.get(at)?).wrapping_sub(0xa0);
    if length < 32 { data.get(at + 1..at + 1 + length) } else { None }
}

/// Where the value at `at` ends.
#[inline(always)]
pub fn skip(data: &[u8], at: usize) -> Result<usize> {
    match text_end(data, at) {
        Some(end) => Ok(end),
        None => Ok(survey(data, at)?.0),
    }
}

/// As `skip`, refusing containers nested more than `depth` deep.
#[inline]
pub fn skip_within(data: &[u8], at: usize, depth: usize) -> Result<usize> {
    match survey(data, at) {
        Ok((end, containers)) if containers <= depth => Ok(end),
        _ => skip_by_level(data, at, depth),
    }
}

/// As `skip_within`, for the map at `at`. If nothing about it is odd, where each key starts goes to `key_offsets`.
#[inline(always)]
pub fn skip_noting_keys(data: &[u8], at: usize, map: Head, depth: usize, key_offsets: &mut Vec<u16>) -> Result<usize> {
    let noted = key_offsets.len();
    let mut next = map.start;
    'plain: {
        for _ in 0..map.length {
            let (Ok(offset), Some(value)) = (u16::try_from(next - at), text_end(data, next)) else { break 'plain };
            key_offsets.push(offset);
            next = match text_end(data, value) {
                Some(end) => end,
                None => match survey(data, value) {
                    Ok((end, containers)) if containers < depth => end,
                    _ => break 'plain,
                },
            };
        }
        if depth > 0 {
            return Ok(next);
        }
    }
    key_offsets.truncate(noted);
    skip_within(data, at, depth)
}

#[cold]
fn skip_by_level(data: &[u8], mut at: usize, depth: usize) -> Result<usize> {
    let (mut pending, mut outer) = (1, Vec::new());
    loop {
        while pending == 0 {
            let Some(rest) = outer.pop() else { return Ok(at) };
            pending = rest;
        }
        let head = head(data, at)?;
        pending -= 1;
        if head.is_container() {
            if outer.len() >= depth {
                return Err(Error::TooDeepAt(at, depth));
            }
            outer.push(pending);
            pending = head.children();
        }
        at = head.next();
    }
}

#[derive(Clone, Copy, Debug)]
pub enum Number {
    Int(i128),
    Float(f64),
}

/// The number that `value` starts with.
pub fn number(value: &[u8]) -> Option<Number> {
    let head = head(value, 0).ok()?;
    if !matches!(head.kind, Kind::Int | Kind::Float) {
        return None;
    }
    let bits = big_endian(&value[head.start..head.next()]);
    Some(match value[0] {
        0xca => Number::Float(f32::from_bits(bits as u32).into()),
        0xcb => Number::Float(f64::from_bits(bits)),
        0xcc..=0xcf => Number::Int(bits.into()),
        0xd0..=0xd3 => {
            let unused = 64 - 8 * head.length;
            Number::Int(((bits << unused) as i64 >> unused).into())
        }
        small => Number::Int((small as i8).into()),
    })
}

/// The bytes of the scalar that `value` starts with, if it is of this kind. An ext's start with its type.
#[inline(always)]
pub fn payload(value: &[u8], kind: Kind) -> Option<&[u8]> {
    let head = head(value, 0).ok().filter(|head| head.kind == kind)?;
    value.get(head.start..head.next())
}

#[inline]
pub fn text(value: &[u8]) -> Option<&[u8]> {
    payload(value, Kind::Str)
}

pub fn text_or_binary(value: &[u8]) -> Option<&[u8]> {
    text(value).or_else(|| payload(value, Kind::Bin))
}

fn put_wide(out: &mut Vec<u8>, mark16: u8, length: usize) {
    match u16::try_from(length) {
        Ok(length) => put_marked(out, mark16, &length.to_be_bytes()),
        Err(_) => put_marked(out, mark16 + 1, &(length as u32).to_be_bytes()),
    }
}

#[inline(always)]
fn put_marked(out: &mut Vec<u8>, mark: u8, bytes: &[u8]) {
    out.push(mark);
    out.extend_from_slice(bytes);
}

/// The header of an array or a map.
pub fn put_header(out: &mut Vec<u8>, kind: Kind, length: usize) {
    let (fixed, wide) = if kind == Kind::Map { (0x80, 0xde) } else { (0x90, 0xdc) };
    if length < 16 { out.push(fixed + length as u8) } else { put_wide(out, wide, length) }
}

/// An array or a map whose length is known only once its items are written.
pub struct Unclosed(usize);

impl Unclosed {
    #[inline]
    pub fn open(out: &mut Vec<u8>) -> Self {
        out.push(0);
        Self(out.len() - 1)
    }

    #[inline]
    pub fn close(self, out: &mut Vec<u8>, kind: Kind, length: usize) {
        let end = out.len();
        put_header(out, kind, length);
        out[self.0] = out[end];
        let mut digits = [0; 4];
        let width = out.len() - end - 1;
        if width > 0 {
            digits[..width].copy_from_slice(&out[end + 1..]);
            out.copy_within(self.0 + 1..end, self.0 + 1 + width);
            out[self.0 + 1..][..width].copy_from_slice(&digits[..width]);
        }
        out.pop();
    }
}

#[inline]
pub fn put_text(out: &mut Vec<u8>, text: &[u8]) {
    match text.len() {
        length @ 0..32 => out.push(0xa0 + length as u8),
        length @ 32..256 => put_marked(out, 0xd9, &[length as u8]),
        length => put_wide(out, 0xda, length),
    }
    out.extend_from_slice(text);
}

pub fn put_bin(out: &mut Vec<u8>, bytes: &[u8]) {
    match u8::try_from(bytes.len()) {
        Ok(length) => put_marked(out, 0xc4, &[length]),
        Err(_) => put_wide(out, 0xc5, bytes.len()),
    }
    out.extend_from_slice(bytes);
}

pub fn put_ext(out: &mut Vec<u8>, ext_type: u8, bytes: &[u8]) {
    match u8::try_from(bytes.len()) {
        Ok(length) => put_marked(out, 0xc7, &[length]),
        Err(_) => put_wide(out, 0xc8, bytes.len()),
    }
    put_marked(out, ext_type, bytes);
}

pub fn put_bool(out: &mut Vec<u8>, flag: bool) {
    out.push(0xc2 + u8::from(flag));
}

pub fn put_float(out: &mut Vec<u8>, amount: f64) {
    put_marked(out, 0xcb, &amount.to_be_bytes());
}

/// `amount` must fit an `i64` or a `u64`.
pub fn put_int(out: &mut Vec<u8>, amount: i128) {
    let (mark, width) = match amount {
        -0x20..0x80 => return out.push(amount as u8),
        0x80..0x100 => (0xcc, 1),
        0x100..0x1_0000 => (0xcd, 2),
        0x1_0000..0x1_0000_0000 => (0xce, 4),
        0x1_0000_0000.. => (0xcf, 8),
        -0x80..-0x20 => (0xd0, 1),
        -0x8000..-0x80 => (0xd1, 2),
        -0x8000_0000..-0x8000 => (0xd2, 4),
        _ => (0xd3, 8),
    };
    put_marked(out, mark, &amount.to_be_bytes()[16 - width..]);
}

/// What one of the `put_` functions writes, on its own.
pub fn packed<T>(put: impl FnOnce(&mut Vec<u8>, T), value: T) -> Vec<u8> {
    let mut out = Vec::new();
    put(&mut out, value);
    out
}

/// Finds where values end in a stream. It reads each byte once, however the stream is cut.
#[derive(Debug, Default)]
pub struct Splitter {
    /// How many more values the unfinished top-level value needs.
    pending: u64,
    /// How many more bytes an unfinished scalar needs.
    skipping: usize,
    /// The start of a header that was split between two pieces.
    cut: Vec<u8>,
    pub broken: bool,
}

impl Splitter {
    /// Return the offset in `data` where the last complete top-level value ends, or 0 if none ends there.
    pub fn feed(&mut self, data: &[u8]) -> usize {
        if self.broken {
            return 0;
        }
        let (mut at, mut pending) = (self.skipping, self.pending);
        if !self.cut.is_empty() {
            let carried = self.cut.len();
            self.cut.extend(data.iter().take(4));
            let Ok(head) = header(&self.cut, 0) else { return 0 };
            (at, pending) = (head.next() - carried, pending.saturating_sub(1).saturating_add(head.children()));
            self.cut.clear();
        }
        let mut complete = if pending == 0 && at <= data.len() { at } else { 0 };
        while at < data.len() {
            if let (2.., Some(end)) = (pending, text_end(data, at)) {
                (at, pending) = (end, pending - 1);
                continue;
            }
            match header(data, at) {
                Ok(head) => (at, pending) = (head.next(), pending.saturating_sub(1).saturating_add(head.children())),
                Err(error) => {
                    self.broken = matches!(error, Error::UnusedByte(_));
                    if !self.broken {
                        self.cut.extend_from_slice(&data[at..]);
                    }
                    break;
                }
            }
            if pending == 0 && at <= data.len() {
                complete = at;
            }
        }
        (self.skipping, self.pending) = (at.saturating_sub(data.len()), pending);
        complete
    }

    /// The fewest bytes that could complete the open value.
    pub fn missing_bytes(&self) -> u64 {
        self.pending.saturating_add(self.skipping as u64)
    }
}
