//! Reads, writes and removes the value at a path. If a map repeats a key, the last one counts, as in Fluent Bit.
//!
//! A path that finds nothing nested may find a flat key: `a.b.c` is also `a["b.c"]`, `["a.b"].c` and `["a.b.c"]`, in
//! that order. An edit reaches every one of those that a record has, and every repeat of a key.

use std::borrow::Cow;
use std::sync::Arc;

use crate::types::{EDITED, MAX_RECURSION, Origin, Path, REGROUPED, Record, Step};
use crate::values::walk::{self, EMPTY_MAP, Kind};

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

/// Write `value` with `new` wherever `path` leads, or without what is there if `new` is None.
///
/// Returns None if nothing changed, and `out` may then end with anything.
fn splice(value: &[u8], path: &[Step], new: Option<&[u8]>, may_add: bool, out: &mut Vec<u8>) -> Option<()> {
    let Some((step, rest)) = path.split_first() else {
        out.extend_from_slice(new?);
        return Some(());
    };
    let head = walk::head(value, 0).ok()?;
    // For each member that the path leads to: the steps that it spells, its start, its value's start, and its end.
    let mut found = Vec::new();
    let mut at = head.start;
    for index in 0..head.length {
        let (taken, start) = match (step, head.kind) {
            (Step::Key(_), Kind::Map) => {
                let (key, start) = key_at(value, at)?;
                (key.map_or(0, |key| steps_spelled(key, path)), start)
            }
            (Step::Index(wanted), Kind::Array) => (usize::from(index == *wanted), at),
            _ => return None,
        };
        let end = walk::skip(value, start).ok()?;
        if taken > 0 {
            found.push((taken, at, start, end));
        }
        at = end;
    }
    let added = match step {
        Step::Key(key) if may_add && head.kind == Kind::Map && found.iter().all(|member| member.0 != 1) => Some(key),
        _ => None,
    };
    if found.is_empty() && added.is_none() {
        return None;
    }
    let is_removed = |taken: usize| new.is_none() && taken == path.len();
    let removed = found.iter().filter(|member| is_removed(member.0)).count();
    walk::put_header(out, head.kind, head.length - removed + usize::from(added.is_some()));
    let (mut from, mut has_changed, mut may_add) = (head.start, removed > 0, may_add);
    for (taken, member, start, end) in found {
        if is_removed(taken) {
            out.extend_from_slice(&value[from..member]);
        } else {
            out.extend_from_slice(&value[from..start]);
            let length = out.len();
            if splice(&value[start..end], &path[taken..], new, may_add && taken == 1, out).is_some() {
                has_changed = true;
                may_add |= taken == 1 && new.is_some(); // a later repeat of the key is the one that is read
            } else {
                out.truncate(length);
                out.extend_from_slice(&value[start..end]);
            }
        }
        from = end;
    }
    out.extend_from_slice(&value[from..at]);
    if let Some(key) = added {
        walk::put_text(out, key);
        splice(&[EMPTY_MAP], rest, new, true, out)?;
        has_changed = true;
    }
    has_changed.then_some(())
}

/// Edits one record after another. The returned record is valid until the next edit.
#[derive(Default)]
pub struct Editor {
    body: Vec<u8>,
    context: Vec<u8>,
    /// The last origin made, which the next record is likely to share.
    origin: Arc<Origin>,
}

/// What `splice` does for a new top-level key, without walking a body whose keys are noted.
#[inline]
fn add_if_absent(record: &Record, step: &Step, new: &[u8], out: &mut Vec<u8>) -> bool {
    let (Step::Key(key), [first, ..]) = (step, record.key_offsets) else { return false };
    if top_child(record, step).is_some() {
        return false;
    }
    out.clear();
    walk::put_header(out, Kind::Map, record.key_offsets.len() + 1);
    out.extend_from_slice(&record.body[usize::from(*first)..]);
    walk::put_text(out, key);
    out.extend_from_slice(new);
    true
}

impl Editor {
    /// Set `path`, creating any missing maps, or remove it if `new` is None. Return None if nothing was edited.
    pub fn edit<'a>(&'a mut self, record: Record<'a>, path: &[Step], new: Option<&[u8]>) -> Option<Record<'a>> {
        let first = path.first().filter(|_| !record.body.is_empty() && path.len() <= MAX_RECURSION)?;
        let Origin { tag, context, group, subgroup } = &**record.origin;
        let spliced = |value: &[u8], may_add: bool, out: &mut Vec<u8>| {
            out.clear();
            !value.is_empty() && splice(value, path, new, may_add, out).is_some()
        };
        let mut has_context = spliced(context, false, &mut self.context);
        // A single key has only one spelling, so one pass can replace it or add it.
        let may_add = new.is_some() && path.len() == 1 && !has_context;
        let mut has_body = new.is_some_and(|new| may_add && add_if_absent(&record, first, new, &mut self.body))
            || spliced(record.body, may_add, &mut self.body);
        if new.is_some() && !has_body && !has_context {
            if child(context, first).is_some() && top_child(&record, first).is_none() {
                has_context = spliced(context, true, &mut self.context);
            } else {
                has_body = spliced(record.body, true, &mut self.body);
            }
        }
        let mut record = record;
        if has_body {
            record = Record { body: &self.body, key_offsets: &[], flags: record.flags | EDITED, ..record };
        }
        if has_context {
            if self.origin.parts() != [tag, &self.context[..], group, subgroup] {
                self.origin = Arc::new(Origin { context: self.context.clone().into(), ..Origin::clone(record.origin) });
            }
            record = Record { origin: &self.origin, flags: record.flags | REGROUPED, ..record };
        }
        (has_body || has_context).then_some(record)
    }
}
