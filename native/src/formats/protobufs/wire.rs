//! Protobuf's wire format.

use std::ops::Range;

/// As deep as the usual libraries read, so that what passes here can be read at the next hop.
const MAX_NESTING: usize = 100;

pub struct Malformed;

pub type Parsed<T> = Result<T, Malformed>;

#[derive(Clone, Copy)]
pub enum Field<'a> {
    Varint(u64),
    Fixed64(u64),
    Fixed32(u32),
    Bytes(&'a [u8]),
}

/// A message that is being read, field by field.
#[derive(Clone, Copy)]
pub struct Message<'a> {
    data: &'a [u8],
    at: usize,
    /// How many messages enclose it.
    nesting: usize,
}

impl<'a> Message<'a> {
    pub fn root(data: &'a [u8]) -> Self {
        Self { data, at: 0, nesting: 0 }
    }

    /// The message in one of this one's fields.
    #[inline(always)]
    pub fn inner(&self, data: &'a [u8]) -> Parsed<Self> {
        if self.nesting < MAX_NESTING { Ok(Self { data, at: 0, nesting: self.nesting + 1 }) } else { Err(Malformed) }
    }

    /// Note a field that holds a single message. Protobuf would merge a second one into it; no sender writes that,
    /// and reading only one of the two could give different records one key.
    #[inline(always)]
    pub fn set_once(&self, slot: &mut Option<Self>, data: &'a [u8]) -> Parsed<()> {
        slot.replace(self.inner(data)?).map_or(Ok(()), |_| Err(Malformed))
    }

    #[inline(always)]
    fn varint(&mut self) -> Parsed<u64> {
        let mut sum = 0;
        for shift in (0..64).step_by(7) {
            let &byte = self.data.get(self.at).ok_or(Malformed)?;
            self.at += 1;
            sum |= u64::from(byte & 0x7f) << shift;
            if byte < 0x80 {
                return Ok(sum);
            }
        }
        Err(Malformed)
    }

    #[inline(always)]
    fn take(&mut self, length: u64) -> Parsed<&'a [u8]> {
        let bytes =
            usize::try_from(length).ok().and_then(|length| self.data[self.at..].get(..length)).ok_or(Malformed)?;
        self.at += bytes.len();
        Ok(bytes)
    }

    #[inline(always)]
    pub fn unread(&self) -> &'a [u8] {
        &self.data[self.at..]
    }

    /// The next field and its number.
    #[inline(always)]
    pub fn field(&mut self) -> Parsed<Option<(u32, Field<'a>)>> {
        if self.at == self.data.len() {
            return Ok(None);
        }
        let tag = u32::try_from(self.varint()?).ok().filter(|tag| tag >> 3 != 0).ok_or(Malformed)?;
        let field = match tag & 7 {
            2 => {
                let length = self.varint()?;
                Field::Bytes(self.take(length)?)
            }
            0 => Field::Varint(self.varint()?),
            1 => Field::Fixed64(u64::from_le_bytes(self.take(8)?.try_into().map_err(|_| Malformed)?)),
            5 => Field::Fixed32(u32::from_le_bytes(self.take(4)?.try_into().map_err(|_| Malformed)?)),
            _ => return Err(Malformed),
        };
        Ok(Some((tag >> 3, field)))
    }

    /// The next length-delimited field of this number: its contents, and the whole of it.
    #[inline(always)]
    pub fn next_of(&mut self, wanted: u32) -> Parsed<Option<(&'a [u8], &'a [u8])>> {
        loop {
            let start = self.at;
            match self.field()? {
                Some((number, Field::Bytes(bytes))) if number == wanted => {
                    return Ok(Some((bytes, &self.data[start..self.at])));
                }
                Some(_) => {}
                None => return Ok(None),
            }
        }
    }

    /// The message in the field of this number, which must not repeat.
    pub fn single(mut self, number: u32) -> Parsed<Option<Self>> {
        let mut found = None;
        while let Some((bytes, _)) = self.next_of(number)? {
            self.set_once(&mut found, bytes)?;
        }
        Ok(found)
    }

    /// The message without the length-delimited fields of this number.
    pub fn without(mut self, number: u32) -> Parsed<Vec<u8>> {
        let (mut rest, mut from) = (Vec::new(), self.at);
        while let Some((_, whole)) = self.next_of(number)? {
            rest.extend_from_slice(&self.data[from..self.at - whole.len()]);
            from = self.at;
        }
        rest.extend_from_slice(&self.data[from..]);
        Ok(rest)
    }

    /// Check that its own fields are whole.
    pub fn checked(self) -> Parsed<Self> {
        let mut rest = self;
        while rest.field()?.is_some() {}
        Ok(self)
    }
}

/// Where `part`, which was cut from `data`, lies in it.
pub fn range_in(data: &[u8], part: &[u8]) -> Range<usize> {
    let start = part.as_ptr().addr() - data.as_ptr().addr();
    start..start + part.len()
}

#[inline(always)]
fn put_varint(out: &mut Vec<u8>, mut value: u64) {
    while value >= 0x80 {
        out.push(value as u8 | 0x80);
        value >>= 7;
    }
    out.push(value as u8);
}

/// `number` must be below 16, as it must for the next two functions.
pub fn put_varint_field(out: &mut Vec<u8>, number: u8, value: u64) {
    out.push(number << 3);
    put_varint(out, value);
}

#[inline(always)]
pub fn put_field(out: &mut Vec<u8>, number: u8, bytes: &[u8]) {
    out.push(number << 3 | 2);
    put_varint(out, bytes.len() as u64);
    out.extend_from_slice(bytes);
}

/// Write a field whose content is what `put` appends.
#[inline(always)]
pub fn put_message<T>(out: &mut Vec<u8>, number: u8, put: impl FnOnce(&mut Vec<u8>) -> T) -> T {
    out.extend_from_slice(&[number << 3 | 2, 0]);
    let start = out.len();
    let result = put(out);
    set_length(out, start);
    result
}

/// Write the length of all that follows `start` as a varint, for which one byte was left before `start`.
#[inline(always)]
pub fn set_length(out: &mut Vec<u8>, start: usize) {
    let (mut length, mut at) = (out.len() - start, start - 1);
    while length >= 0x80 {
        out.insert(at, length as u8 | 0x80);
        (length, at) = (length >> 7, at + 1);
    }
    out[at] = length as u8;
}
