//! Reads, writes and removes the value at a path. If a map repeats a key, the last one counts, as in Fluent Bit.
//!
//! A path that finds nothing nested may find a flat key: `a.b.c` is also `a["b.c"]`, `["a.b"].c` and `["a.b.c"]`, in
//! that order. Reading and removing look for those, and writing does not.

use std::borrow::Cow;
use std::sync::Arc;

use crate::types::{EDITED, MAX_RECURSION, Origin, Path, REGROUPED, Record, Step};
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
pub fn read_nested<'a>(record: &Record<'a>, path: &[Step]) -> Option<Cow<'a, [u8]>> {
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

/// How many steps from the start of `path` this key spells, with dots between them. Zero if it spells none.
#[inline(always)]
fn steps_spelled(mut key: &[u8], path: &[Step]) -> usize {
    for (index, step) in path.iter().enumerate() {
        let Step::Key(name) = step else { break };
        match key.split_at_checked(name.len()) {
            Some((start, [])) if start == name => return index + 1,
            Some((start, [b'.', rest @ ..])) if start == name => key = rest,
            _ => break,
        }
    }
    0
}

/// A map or an array to search, with the offsets of its keys if they are known.
type Container<'a> = (&'a [u8], &'a [u16]);

/// The member whose key spells the fewest steps of `path`, but more than `beyond`: that number, and its value.
#[inline(always)]
fn next_member<'a>((map, offsets): Container<'a>, path: &[Step], beyond: usize) -> Option<(usize, &'a [u8])> {
    let mut best: Option<(usize, &[u8])> = None;
    let mut consider = |key: Option<&[u8]>, value| {
        let taken = key.map_or(0, |key| steps_spelled(key, path));
        if taken > beyond && best.is_none_or(|(fewest, _)| taken <= fewest) {
            best = Some((taken, value));
        }
    };
    if offsets.is_empty() {
        let head = walk::head(map, 0).ok().filter(|head| head.kind == Kind::Map)?;
        let mut at = head.start;
        for _ in 0..head.length {
            let (key, start) = key_at(map, at)?;
            at = walk::skip(map, start).ok()?;
            consider(key, &map[start..at]);
        }
    }
    for (index, &offset) in offsets.iter().enumerate() {
        let (key, start) = key_at(map, offset.into())?;
        consider(key, map.get(start..offsets.get(index + 1).map_or(map.len(), |&end| end.into()))?);
    }
    best
}

/// The value at `path`, where a key in one of `containers` hides it in later ones.
///
/// `missed` says that the path finds nothing nested. `note` is told how many steps each key spells, the last key first.
fn find<'a>(
    containers: &[Container<'a>],
    path: &[Step],
    missed: bool,
    note: &mut impl FnMut(usize),
) -> Option<&'a [u8]> {
    let mut taken = usize::from(missed && path.len() <= 2); // one step alone cannot be spelled in another way
    while taken < path.len() && path.len() <= MAX_RECURSION {
        let value;
        (taken, value) = match path[0] {
            Step::Index(index) if taken == 0 => (1, element(containers[0].0, index)?),
            _ => containers.iter().filter_map(|&map| next_member(map, path, taken)).min_by_key(|found| found.0)?,
        };
        let rest = &path[taken..];
        let found = if rest.is_empty() { Some(value) } else { find(&[(value, &[])], rest, missed && taken == 1, note) };
        if found.is_some() {
            note(taken);
            return found;
        }
    }
    None
}

fn containers<'a>(record: &Record<'a>) -> [Container<'a>; 2] {
    [(record.body, record.key_offsets), (&record.origin.context, &[])]
}

fn may_be_flat(record: &Record, path: &[Step]) -> bool {
    matches!(path, [Step::Key(_), _, ..]) && !record.body.is_empty()
}

#[inline(never)]
fn read_flat<'a>(record: &Record<'a>, path: &[Step]) -> Option<&'a [u8]> {
    find(&containers(record), path, true, &mut |_| ())
}

#[inline(always)]
pub fn read<'a>(record: &Record<'a>, path: &[Step]) -> Option<Cow<'a, [u8]>> {
    match read_nested(record, path) {
        None if may_be_flat(record, path) => read_flat(record, path).map(Cow::Borrowed),
        found => found,
    }
}

/// Finds how one record after another spells a path. Neighbours usually agree, so it keeps the last spelling.
pub struct Locator<'p> {
    path: &'p [Step],
    spelled: Path,
    /// How many steps each key of `spelled` stands for, the last key first.
    widths: Vec<usize>,
    noted: Vec<usize>,
}

impl<'p> Locator<'p> {
    pub fn new(path: &'p [Step]) -> Self {
        Self { path, spelled: Path::new(), widths: Vec::new(), noted: Vec::new() }
    }

    /// The path with the flat keys that it finds, in a record where it finds nothing nested.
    pub fn flat_in(&mut self, record: &Record) -> Option<&[Step]> {
        may_be_flat(record, self.path).then(|| self.locate(&containers(record), true))?
    }

    /// The path as this map spells it, nested or flat.
    pub fn in_map(&mut self, map: &[u8]) -> Option<&[Step]> {
        self.locate(&[(map, &[])], false)
    }

    fn locate(&mut self, containers: &[Container], missed: bool) -> Option<&[Step]> {
        self.noted.clear();
        find(containers, self.path, missed, &mut |width| self.noted.push(width))?;
        if self.noted != self.widths {
            self.widths.clone_from(&self.noted);
            let mut steps = self.path.iter();
            let keys = self.widths.iter().rev().filter_map(|&width| steps.by_ref().take(width).cloned().reduce(joined));
            self.spelled = keys.collect();
        }
        Some(&self.spelled)
    }
}

fn joined(left: Step, right: Step) -> Step {
    match (left, right) {
        (Step::Key(left), Step::Key(right)) => Step::Key([left, right].join(&b'.')),
        (left, _) => left,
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
