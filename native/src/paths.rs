//! Reads, writes and removes the value at a path. If a map repeats a key, the last one counts, as in Fluent Bit.

use std::borrow::Cow;
use std::sync::Arc;

use crate::types::{EDITED, MAX_RECURSION, Origin, REGROUPED, Record, Step};
use crate::walk::{self, EMPTY_MAP, Kind};

/// The key at `at` if it is a string, and where its value starts.
#[inline(always)]
fn key_at(map: &[u8], at: usize) -> Option<(Option<&[u8]>, usize)> {
    match walk::short_text(map, at) {
        Some(key) => Some((Some(key), at + 1 + key.len())),
        None => Some((walk::text(&map[at..]), walk::skip(map, at).ok()?)),
    }
}

pub fn member<'a>(map: &'a [u8], wanted: &[u8]) -> Option<&'a [u8]> {
    let head = walk::head(map, 0).ok().filter(|head| head.kind == Kind::Map)?;
    let (mut at, mut found) = (head.start, None);
    for _ in 0..head.length {
        let (key, start) = key_at(map, at)?;
        at = walk::skip(map, start).ok()?;
        if key == Some(wanted) {
            found = Some(start..at);
        }
    }
    map.get(found?)
}

fn element(array: &[u8], index: usize) -> Option<&[u8]> {
    let head = walk::head(array, 0).ok().filter(|head| head.kind == Kind::Array && index < head.length)?;
    let start = (0..index).try_fold(head.start, |at, _| walk::skip(array, at)).ok()?;
    array.get(start..walk::skip(array, start).ok()?)
}

#[inline]
fn child<'a>(value: &'a [u8], step: &Step) -> Option<&'a [u8]> {
    match step {
        Step::Key(key) => member(value, key),
        Step::Index(index) => element(value, *index),
        Step::Tag => None,
    }
}

/// Like `child`, for a record's body.
#[inline(always)]
fn top_child<'a>(record: &Record<'a>, step: &Step) -> Option<&'a [u8]> {
    let (Step::Key(wanted), [_, ..]) = (step, record.key_offsets) else { return child(record.body, step) };
    let mut end = record.body.len();
    for offset in record.key_offsets.iter().rev().map(|&offset| usize::from(offset)) {
        let (key, start) = key_at(record.body, offset)?;
        if key == Some(wanted) {
            return record.body.get(start..end);
        }
        end = offset;
    }
    None
}

#[inline(always)]
pub fn read<'a>(record: &Record<'a>, path: &[Step]) -> Option<Cow<'a, [u8]>> {
    let tag = &record.origin.tag[..];
    let text = |text| Cow::Owned(walk::packed(walk::put_text, text));
    match path {
        [Step::Tag] => Some(text(tag)),
        [Step::Tag, Step::Index(index), ..] => tag.split(|&byte| byte == b'.').nth(*index).map(text),
        _ if record.body.is_empty() => None,
        [] => Some(record.body.into()),
        [first, rest @ ..] => {
            let top = top_child(record, first).or_else(|| child(&record.origin.context, first))?;
            rest.iter().try_fold(top, child).map(Cow::Borrowed)
        }
    }
}

/// Write `value` with `new` at `path`, or without the path if `new` is None. None if the path cannot be followed.
fn splice(value: &[u8], path: &[Step], new: Option<&[u8]>, out: &mut Vec<u8>) -> Option<()> {
    let Some((step, rest)) = path.split_first() else {
        out.extend_from_slice(new?);
        return Some(());
    };
    let head = walk::head(value, 0).ok()?;
    // For each member that the step names: where it starts, where its value does, and where it ends.
    let mut found = Vec::new();
    let mut at = head.start;
    for index in 0..head.length {
        let (named, start) = match (step, head.kind) {
            (Step::Key(wanted), Kind::Map) => key_at(value, at).map(|(key, start)| (key == Some(wanted), start))?,
            (Step::Index(wanted), Kind::Array) => (index == *wanted, at),
            _ => return None,
        };
        let end = walk::skip(value, start).ok()?;
        if named {
            found.push((at, start, end));
        }
        at = end;
    }
    match (found.last(), step) {
        (Some(_), _) if new.is_none() && rest.is_empty() => {
            walk::put_header(out, head.kind, head.length - found.len());
            let mut from = head.start;
            for (member, _, end) in found {
                out.extend_from_slice(&value[from..member]);
                from = end;
            }
            out.extend_from_slice(&value[from..at]);
        }
        (Some(&(_, start, end)), _) => {
            walk::put_header(out, head.kind, head.length);
            out.extend_from_slice(&value[head.start..start]);
            splice(&value[start..end], rest, new, out)?;
            out.extend_from_slice(&value[end..at]);
        }
        (None, Step::Key(key)) if head.kind == Kind::Map && new.is_some() => {
            walk::put_header(out, Kind::Map, head.length + 1);
            out.extend_from_slice(&value[head.start..at]);
            walk::put_text(out, key);
            splice(&[EMPTY_MAP], rest, new, out)?;
        }
        (None, _) => return None,
    }
    Some(())
}

/// Edits one record after another. The returned record is valid until the next edit.
#[derive(Default)]
pub struct Editor {
    spliced: Vec<u8>,
    /// The last origin made, which the next record is likely to share.
    origin: Arc<Origin>,
}

impl Editor {
    /// Set `path`, creating any missing maps, or remove it if `new` is None. Return None if nothing was edited.
    pub fn edit<'a>(&'a mut self, record: Record<'a>, path: &[Step], new: Option<&[u8]>) -> Option<Record<'a>> {
        let first = path.first().filter(|_| !record.body.is_empty() && path.len() <= MAX_RECURSION)?;
        let Origin { tag, context, group, subgroup } = &**record.origin;
        self.spliced.clear();
        if child(context, first).is_none() || top_child(&record, first).is_some() {
            splice(record.body, path, new, &mut self.spliced)?;
            return Some(Record { body: &self.spliced, key_offsets: &[], flags: record.flags | EDITED, ..record });
        }
        splice(context, path, new, &mut self.spliced)?;
        if self.origin.parts() != [tag, &self.spliced[..], group, subgroup] {
            self.origin = Arc::new(Origin { context: self.spliced.clone().into(), ..Origin::clone(record.origin) });
        }
        Some(Record { origin: &self.origin, flags: record.flags | REGROUPED, ..record })
    }
}
