//! Collects the values of each field from records that fit a layout.

use crate::values::times::{SECOND, ext_time};
use crate::values::walk::{self, Head, Kind, Number};

const MAX_DEPTH: usize = 32;
const ONLY_LAST: i128 = 1;

enum Shape<'a> {
    Map(Vec<Member<'a>>),
    /// A bit for each of the `KINDS` that it takes, and its values so far, each with the number of its record.
    Wanted(i128, Vec<(usize, &'a [u8])>),
    Unwanted,
}

struct Member<'a> {
    key: &'a [u8],
    shape: Shape<'a>,
    /// Whether there is a wanted field at or under it.
    is_wanted: bool,
    /// Its latest key and value, and the number of the record that had them.
    latest: Option<(usize, &'a [u8])>,
}

/// The shape at `at` in a layout, and where it ends.
fn shape_at(layout: &[u8], at: usize, room: usize) -> Option<(Shape<'_>, usize)> {
    let head = walk::head(layout, at).ok()?;
    match walk::number(&layout[at..]) {
        Some(Number::Int(0)) => return Some((Shape::Unwanted, head.next())),
        Some(Number::Int(kinds)) => return Some((Shape::Wanted(kinds, Vec::new()), head.next())),
        _ if head.kind != Kind::Map => return None,
        _ => {}
    }
    let (mut members, mut at) = (Vec::with_capacity(head.length.min(layout.len())), head.start);
    for _ in 0..head.length {
        let (key, shape) = (walk::text(&layout[at..])?, walk::skip(layout, at).ok()?);
        let (shape, end) = shape_at(layout, shape, room.checked_sub(1)?)?;
        let is_wanted = match &shape {
            Shape::Map(members) => members.iter().any(|member| member.is_wanted),
            other => matches!(other, Shape::Wanted(..)),
        };
        members.push(Member { key, shape, is_wanted, latest: None });
        at = end;
    }
    Some((Shape::Map(members), at))
}

/// Where a value ends, if all its keys are strings and all its exts are times, so that it is sure to decode.
#[inline]
fn skip_ordinary(data: &[u8], head: Head, room: usize) -> Option<usize> {
    match head.kind {
        Kind::Ext => ext_time(&data[head.start..head.next()]).filter(|time| time.1 < SECOND).map(|_| head.next()),
        Kind::Array | Kind::Map => {
            let room = room.checked_sub(1)?;
            (0..head.length).try_fold(head.start, |mut at, _| {
                if head.kind == Kind::Map {
                    at = walk::head(data, at).ok().filter(|key| key.kind == Kind::Str)?.next();
                }
                skip_ordinary(data, walk::head(data, at).ok()?, room)
            })
        }
        _ => Some(head.next()),
    }
}

/// One record on its way through a layout.
struct Visit<'a> {
    body: &'a [u8],
    number: usize,
    /// How many more bytes the wanted values may have.
    max_bytes: usize,
}

impl<'a> Visit<'a> {
    /// Where the value at `at` ends, if it fits the shape.
    #[inline]
    fn value(&mut self, shape: &mut Shape<'a>, at: usize) -> Option<usize> {
        let head = walk::head(self.body, at).ok()?;
        match shape {
            Shape::Map(members) if head.kind == Kind::Map => self.map(members, head),
            Shape::Map(_) => (head.kind == Kind::Nil).then_some(head.next()),
            Shape::Unwanted => skip_ordinary(self.body, head, MAX_DEPTH),
            Shape::Wanted(kinds, values) => {
                let end = skip_ordinary(self.body, head, MAX_DEPTH).filter(|_| *kinds >> head.kind.index() & 1 == 1)?;
                self.max_bytes = self.max_bytes.checked_sub(end - at)?;
                values.push((self.number, &self.body[at..end]));
                Some(end)
            }
        }
    }

    fn map(&mut self, members: &mut [Member<'a>], head: Head) -> Option<usize> {
        let (body, mut at, mut next) = (self.body, head.start, 0);
        for _ in 0..head.length {
            // Records usually list their fields in one order, and most fields repeat.
            if let Some(Member { is_wanted: false, latest: Some((number, pair)), .. }) = members.get_mut(next)
                && *number != self.number
                && body.get(at..)?.starts_with(pair)
            {
                (*number, at, next) = (self.number, at + pair.len(), next + 1);
                continue;
            }
            let key = walk::head(body, at).ok().filter(|key| key.kind == Kind::Str)?;
            let (key, start) = (&body[key.start..key.next()], key.next());
            let place = (next..members.len()).chain(0..next).find(|&place| members[place].key == key)?;
            let member = &mut members[place];
            if member.latest.is_some_and(|(number, _)| number == self.number) {
                return None;
            }
            let end = self.value(&mut member.shape, start)?;
            (member.latest, at, next) = (Some((self.number, &body[at..end])), end, place + 1);
        }
        Some(at)
    }
}

/// Write an array for each wanted field, with its values in the first `count` records. Returns how many it wrote.
fn put_columns(out: &mut Vec<u8>, shape: &Shape, count: usize) -> usize {
    match shape {
        Shape::Map(members) => members.iter().map(|member| put_columns(out, &member.shape, count)).sum(),
        Shape::Wanted(kinds, values) => {
            let mut values = &values[..values.partition_point(|value| value.0 < count)];
            if kinds & ONLY_LAST != 0 {
                let last = values.iter().rposition(|value| value.1 != [walk::NIL]);
                values = last.map_or(&[], |last| &values[last..=last]);
            }
            out.reserve(values.iter().map(|value| value.1.len()).sum::<usize>() + 5);
            walk::put_header(out, Kind::Array, values.len());
            values.iter().for_each(|value| out.extend_from_slice(value.1));
            1
        }
        Shape::Unwanted => 0,
    }
}

/// How many of the first bodies fit the layout, and the packed columns. None if the layout is not valid.
pub fn gather<'a>(
    bodies: impl Iterator<Item = &'a [u8]>,
    layout: &'a [u8],
    max_bytes: usize,
) -> Option<(usize, Vec<u8>)> {
    let (mut shape, _) = shape_at(layout, 0, MAX_DEPTH)?;
    let (mut visit, mut out) = (Visit { body: &[], number: 0, max_bytes }, Vec::new());
    for body in bodies {
        visit.body = body;
        if body == [walk::NIL] || visit.value(&mut shape, 0) != Some(body.len()) {
            break;
        }
        visit.number += 1;
    }
    let columns = walk::Unclosed::open(&mut out);
    let length = put_columns(&mut out, &shape, visit.number);
    columns.close(&mut out, Kind::Array, length);
    Some((visit.number, out))
}
