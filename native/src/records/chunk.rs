//! A batch of records, and the operations on a whole batch. A mask has a byte for each record, 0 or 1.
//!
//! A chunk is rows that point into shared, immutable stores, so choosing among records copies none of their bytes.

use std::borrow::Cow;
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use foldhash::{HashMap, HashSet};

use crate::text::canonical::Canonicalizer;
use crate::text::pattern::Pattern;
use crate::text::search::Searcher;
use crate::types::{Bounds, EDITED, Origin, Path, RELEASED, Record, Step};
use crate::values::embedded::{put_fields_in, put_merged};
use crate::values::numbers;
use crate::values::paths::{self, Editor, Locator};
use crate::values::times::field_time;
use crate::values::walk::{self, Number};

/// About how much an edit adds to a record.
const EDIT_BYTES: usize = 96;

/// A byte range in a store. Offsets past the end of the store's input refer to its arena.
#[derive(Clone, Copy, Debug, Default)]
pub struct Span {
    start: usize,
    end: usize,
}

impl Span {
    pub fn of_input(range: Range<usize>) -> Self {
        Self { start: range.start, end: range.end }
    }

    pub fn len(self) -> usize {
        self.end - self.start
    }

    pub fn is_empty(self) -> bool {
        self.len() == 0
    }

    pub fn tail(self, length: usize) -> Self {
        Self { start: self.end - length, ..self }
    }
}

#[derive(Default)]
struct Store {
    input: Bytes,
    arena: Vec<u8>,
    origins: Vec<Arc<Origin>>,
    key_offsets: Vec<u16>,
}

impl Store {
    #[inline(always)]
    fn get(&self, span: Span) -> &[u8] {
        match span.start.checked_sub(self.input.len()) {
            None => &self.input[span.start..span.end],
            Some(start) => &self.arena[start..start + span.len()],
        }
    }
}

#[derive(Clone, Copy)]
pub struct Row {
    body: Span,
    source: Span,
    pub time_ns: Option<i64>,
    pub position: i64,
    /// This row's range within the store's key offsets.
    key_offsets: (u32, u32),
    origin: u32,
    store: u32,
    pub flags: u8,
}

impl Row {
    #[inline]
    pub fn size(&self) -> usize {
        if self.flags & EDITED == 0 { self.source.len() } else { self.body.len() }
    }
}

#[derive(Clone, Default)]
pub struct Chunk {
    stores: Arc<[Arc<Store>]>,
    rows: Vec<Row>,
}

/// Makes a chunk out of the rows of a parent, spans of an input, and new bytes.
#[derive(Default)]
pub struct Builder {
    inherited: Arc<[Arc<Store>]>,
    store: Store,
    rows: Vec<Row>,
    /// How many of the store's key offsets belong to rows.
    claimed: u32,
}

impl Builder {
    pub fn reading(input: &Bytes) -> Self {
        Self { store: Store { input: input.clone(), ..Store::default() }, ..Self::default() }
    }

    pub fn from_parent(parent: &Chunk) -> Self {
        Self { inherited: parent.stores.clone(), rows: Vec::with_capacity(parent.len()), ..Self::default() }
    }

    /// As `from_parent`, with room for an edited copy of each record, which also has its source.
    pub fn editing(parent: &Chunk) -> Self {
        let mut builder = Self::from_parent(parent);
        builder.reserve(parent.rows.iter().map(|row| row.source.len() + row.body.len() + EDIT_BYTES).sum());
        builder
    }

    pub fn count(&self) -> usize {
        self.rows.len()
    }

    pub fn reserve(&mut self, arena_bytes: usize) {
        self.store.arena.reserve(arena_bytes);
    }

    /// Return the list to which the next record's key offsets should be appended.
    #[inline]
    pub fn key_offsets(&mut self) -> &mut Vec<u16> {
        self.store.key_offsets.truncate(self.claimed as usize);
        &mut self.store.key_offsets
    }

    /// Add a row of the parent, without copying its bytes.
    #[inline]
    pub fn keep(&mut self, row: &Row) {
        self.rows.push(*row);
    }

    /// Let `write` append to the arena. If it fails, its output is discarded.
    #[inline]
    pub fn try_write<T, E>(&mut self, write: impl FnOnce(&mut Vec<u8>) -> Result<T, E>) -> Result<(Span, T), E> {
        let Store { input, arena, .. } = &mut self.store;
        let start = arena.len();
        let result = write(arena).inspect_err(|_| arena.truncate(start))?;
        Ok((Span { start: input.len() + start, end: input.len() + arena.len() }, result))
    }

    #[inline]
    pub fn write(&mut self, write: impl FnOnce(&mut Vec<u8>)) -> Span {
        let Ok((span, ())) = self.try_write(|arena| {
            write(arena);
            Ok::<_, std::convert::Infallible>(())
        });
        span
    }

    pub fn concat(&mut self, pieces: &[&[u8]]) -> Span {
        self.write(|arena| pieces.iter().for_each(|piece| arena.extend_from_slice(piece)))
    }

    /// Add a record whose bytes are in the input or the arena.
    #[inline]
    pub fn add(
        &mut self,
        body: Span,
        time_ns: Option<i64>,
        source: Span,
        origin: &Arc<Origin>,
        position: i64,
        flags: u8,
    ) {
        let origins = &mut self.store.origins;
        if !origins.last().is_some_and(|last| Arc::ptr_eq(last, origin)) {
            origins.push(origin.clone());
        }
        let (origin, store) = (origins.len() as u32 - 1, self.inherited.len() as u32);
        let key_offsets = (self.claimed, u32::try_from(self.store.key_offsets.len()).unwrap_or(self.claimed));
        self.claimed = key_offsets.1;
        self.rows.push(Row { body, source, time_ns, position, key_offsets, origin, store, flags });
    }

    /// Add a copy of a record.
    pub fn push(&mut self, record: Record) {
        let source = self.concat(&[record.source]);
        let shared = record.source.ends_with(record.body);
        let body = if shared { source.tail(record.body.len()) } else { self.concat(&[record.body]) };
        self.add(body, record.time_ns, source, record.origin, record.position, record.flags);
    }

    pub fn finish(self) -> Chunk {
        if self.store.origins.is_empty() {
            return Chunk { stores: self.inherited, rows: self.rows };
        }
        // A store that no row uses is let go, or a series of edits would keep every version of a record.
        let mut used = vec![false; self.inherited.len() + 1];
        if !self.inherited.is_empty() {
            self.rows.iter().for_each(|row| used[row.store as usize] = true);
        }
        let kept =
            self.inherited.iter().zip(used).map(|(store, used)| if used { store.clone() } else { Arc::default() });
        let stores = kept.chain([Arc::new(self.store)]).collect();
        Chunk { stores, rows: self.rows }
    }
}

#[inline(always)]
fn name(value: Option<Cow<[u8]>>) -> Cow<[u8]> {
    let found = match &value {
        Some(Cow::Borrowed(value)) => walk::text(value).map(Cow::Borrowed),
        Some(Cow::Owned(value)) => walk::text(value).map(|text| text.to_vec().into()),
        None => None,
    };
    found.unwrap_or_else(|| match value.and_then(|value| walk::number(&value)) {
        Some(Number::Int(whole)) => whole.to_string().into_bytes().into(),
        _ => Cow::default(),
    })
}

impl Chunk {
    pub fn len(&self) -> usize {
        self.rows.len()
    }

    pub fn is_empty(&self) -> bool {
        self.rows.is_empty()
    }

    pub fn rows(&self) -> &[Row] {
        &self.rows
    }

    /// The record in one of this chunk's rows.
    #[inline(always)]
    pub fn record(&self, row: &Row) -> Record<'_> {
        let store = &*self.stores[row.store as usize];
        Record {
            body: store.get(row.body),
            key_offsets: store
                .key_offsets
                .get(row.key_offsets.0 as usize..row.key_offsets.1 as usize)
                .unwrap_or_default(),
            time_ns: row.time_ns,
            source: store.get(row.source),
            origin: &store.origins[row.origin as usize],
            position: row.position,
            flags: row.flags,
        }
    }

    #[inline]
    pub fn records(&self) -> impl ExactSizeIterator<Item = Record<'_>> + Clone {
        self.rows.iter().map(|row| self.record(row))
    }

    fn with_rows(&self, rows: Vec<Row>) -> Self {
        Self { stores: self.stores.clone(), rows }
    }

    /// Combine the chunks, sorted by position. Records with equal positions keep their order.
    pub fn merge(chunks: &[&Self]) -> Self {
        let (mut stores, mut numbers) = (Vec::new(), HashMap::default());
        let mut rows = Vec::with_capacity(chunks.iter().map(|chunk| chunk.len()).sum());
        for chunk in chunks {
            for run in chunk.rows.chunk_by(|a, b| a.store == b.store) {
                let shared = &chunk.stores[run[0].store as usize];
                let store = *numbers.entry(Arc::as_ptr(shared)).or_insert_with(|| {
                    stores.push(shared.clone());
                    stores.len() as u32 - 1
                });
                rows.extend(run.iter().map(|row| Row { store, ..*row }));
            }
        }
        if !rows.is_sorted_by_key(|row| row.position) {
            rows.sort_by_cached_key(|row| row.position);
        }
        Self { stores: stores.into(), rows }
    }

    fn chosen<'a>(&'a self, mask: &'a [u8]) -> impl Iterator<Item = &'a Row> {
        self.rows.iter().zip(mask).filter(|(_, wanted)| **wanted != 0).map(|(row, _)| row)
    }

    /// Return the records' size as they arrived. An edited record counts as the size of its body.
    pub fn size(&self, mask: Option<&[u8]>) -> usize {
        mask.map_or_else(|| self.rows.iter().map(Row::size).sum(), |mask| self.chosen(mask).map(Row::size).sum())
    }

    pub fn take(&self, mask: &[u8]) -> Self {
        let mut rows = Vec::with_capacity(mask.iter().filter(|&&wanted| wanted != 0).count());
        rows.extend(self.chosen(mask));
        self.with_rows(rows)
    }

    /// The records in the mask, with each released record before the one at its index, whose position it takes.
    pub fn take_with(&self, mask: &[u8], released: &[(&Self, &[usize])]) -> Self {
        let at = |row: &Row, index: usize, flags| Row { position: index as i64, flags: row.flags | flags, ..*row };
        let mut parts = Vec::new();
        for &(chunk, indexes) in released {
            parts.push(
                chunk.with_rows(chunk.rows.iter().zip(indexes).map(|(row, &to)| at(row, to, RELEASED)).collect()),
            );
        }
        let kept = self.rows.iter().enumerate().filter(|&(index, _)| mask[index] != 0);
        parts.push(self.with_rows(kept.map(|(index, row)| at(row, index, 0)).collect()));
        let mut merged = Self::merge(&parts.iter().collect::<Vec<_>>());
        for row in &mut merged.rows {
            row.position = self.rows.get(row.position as usize).map_or(0, |own| own.position);
        }
        merged
    }

    /// The size of the largest body, and the most bytes that holding one of the records would keep alive.
    pub fn largest(&self) -> (usize, usize) {
        self.records().fold((0, 0), |(most_body, most_memory), Record { body, source, origin, .. }| {
            let memory = body.len() + source.len() + origin.parts().map(<[u8]>::len).iter().sum::<usize>();
            (most_body.max(body.len()), most_memory.max(memory))
        })
    }

    pub fn slice(&self, range: Range<usize>) -> Self {
        self.with_rows(self.rows.get(range).unwrap_or_default().to_vec())
    }

    /// Group the records by the string or integer at `path`, in order of appearance. Others get an empty name.
    pub fn split(&self, path: &[Step]) -> Vec<(Cow<'_, [u8]>, Self)> {
        let (mut counts, mut numbers) = (Vec::new(), HashMap::<Cow<[u8]>, usize>::default());
        let mut number_of = |value, length| {
            let name = name(value);
            let number = numbers.get(&name[..]).copied().unwrap_or_else(|| {
                numbers.insert(name.clone(), counts.len());
                counts.push((name, 0));
                counts.len() - 1
            });
            counts[number].1 += length;
            number
        };
        let by_tag = path.first() == Some(&Step::Tag);
        let runs = self.rows.chunk_by(|a, b| by_tag && (a.store, a.origin) == (b.store, b.origin));
        let places: Vec<usize> =
            runs.clone().map(|run| number_of(paths::read(&self.record(&run[0]), path), run.len())).collect();
        let mut parts: Vec<_> =
            counts.into_iter().map(|(name, count)| (name, self.with_rows(Vec::with_capacity(count)))).collect();
        for (run, place) in runs.zip(places) {
            parts[place].1.rows.extend_from_slice(run);
        }
        parts
    }

    /// Each run of records with equal origins.
    pub fn runs(&self) -> impl Iterator<Item = &[Row]> {
        self.rows.chunk_by(|a, b| {
            (a.store, a.origin) == (b.store, b.origin) || self.record(a).origin == self.record(b).origin
        })
    }

    pub fn flagged(&self, flags: u8) -> Vec<u8> {
        self.rows.iter().map(|row| u8::from(row.flags & flags != 0)).collect()
    }

    /// The positions of the records in the mask that no rule has released: the least, and a bit for each from there.
    pub fn positions(&self, mask: &[u8]) -> (i64, Vec<u8>) {
        let own = || self.chosen(mask).filter(|row| row.flags & RELEASED == 0).map(|row| row.position);
        let (Some(least), Some(most)) = (own().min(), own().max()) else { return (0, Vec::new()) };
        let mut bits = vec![0; most.abs_diff(least) as usize / 8 + 1];
        own().map(|position| position.abs_diff(least) as usize).for_each(|at| bits[at / 8] |= 1 << (at % 8));
        (least, bits)
    }

    /// Add these flags to the records in the mask.
    pub fn flag(&self, mask: &[u8], flags: u8) -> Self {
        let flagged = |(row, wanted): (&Row, &u8)| Row { flags: row.flags | (flags * u8::from(*wanted != 0)), ..*row };
        self.with_rows(self.rows.iter().zip(mask).map(flagged).collect())
    }

    /// Each record's value at `path`, as msgpack.
    #[inline]
    pub fn read(&self, path: &[Step]) -> impl ExactSizeIterator<Item = Option<Cow<'_, [u8]>>> {
        self.records().map(move |record| paths::read(&record, path))
    }

    /// Each spelling of `path` with flat keys that it finds, and the mask of the records in which it does.
    pub fn flat_paths(&self, path: &[Step]) -> Vec<(Path, Vec<u8>)> {
        let (mut found, mut locator) = (Vec::<(Path, Vec<u8>)>::new(), Locator::new(path));
        for (index, record) in self.records().enumerate() {
            if paths::read_nested(&record, path).is_none()
                && let Some(flat) = locator.flat_in(&record)
            {
                let place = found.iter().position(|(known, _)| known == flat).unwrap_or_else(|| {
                    found.push((flat.to_vec(), vec![0; self.len()]));
                    found.len() - 1
                });
                found[place].1[index] = 1;
            }
        }
        found
    }

    fn mask_where(&self, path: &[Step], mut test: impl FnMut(&[u8]) -> bool) -> Vec<u8> {
        self.read(path).map(|value| u8::from(value.is_some_and(|value| test(&value)))).collect()
    }

    pub fn mentions(&self, text: &[u8]) -> bool {
        let finder = memchr::memmem::Finder::new(text);
        let is_in = |bytes: &[u8]| !bytes.is_empty() && finder.find(bytes).is_some();
        let mut runs = self.rows.chunk_by(|a, b| (a.store, a.origin) == (b.store, b.origin));
        self.records().any(|record| is_in(record.body)) || runs.any(|run| is_in(&self.record(&run[0]).origin.context))
    }

    pub fn present(&self, path: &[Step]) -> Vec<u8> {
        self.mask_where(path, |_| true)
    }

    pub fn among(&self, path: &[Step], values: &[impl AsRef<[u8]>]) -> Vec<u8> {
        let mut canonicalizer = Canonicalizer::default();
        let wanted: HashSet<Vec<u8>> =
            values.iter().map(|value| canonicalizer.encode(value.as_ref()).to_vec()).collect();
        self.mask_where(path, |value| wanted.contains(canonicalizer.encode(value)))
    }

    pub fn matching(&self, path: &[Step], pattern: &Pattern) -> Vec<u8> {
        self.mask_where(path, |value| walk::text(value).is_some_and(|text| pattern.found_in(text)))
    }

    /// For each record, whether its number, or the one in its string, is below, equal to or above `bound`.
    pub fn compare(&self, path: &[Step], bound: &[u8]) -> Vec<u8> {
        let right = numbers::amount(bound);
        self.read(path).map(|value| numbers::order(value.and_then(|value| numbers::amount(&value)), right)).collect()
    }

    /// For each record, the index of its value's type in `KINDS`, in `sidecar/kernel/types.py`.
    pub fn kinds(&self, path: &[Step]) -> Vec<u8> {
        let index = |head: walk::Head| head.kind.index();
        self.read(path).map(|value| value.map_or(0, |value| walk::head(&value, 0).map_or(0, index))).collect()
    }

    /// For each record, one with only its tag and the fields of the JSON object or the logfmt at `path`.
    ///
    /// With `with_own`, it also has the record's own fields, unless one of those hides them.
    pub fn inside(&self, path: &[Step], with_own: bool) -> Self {
        let mut fields = Vec::new();
        let (mut out, mut origin) = (Builder::default(), Arc::new(Origin::default()));
        out.rows.reserve(self.len());
        for record in self.records() {
            if origin.tag != record.origin.tag {
                origin = Arc::new(Origin { tag: record.origin.tag.clone(), ..Origin::default() });
            }
            fields.clear();
            put_fields_in(&mut fields, &paths::read(&record, path).unwrap_or_default());
            let own = if with_own { record.body } else { &[] };
            let body = out.write(|arena| put_merged(arena, own, &fields));
            out.add(body, None, Span::default(), &origin, 0, 0);
        }
        out.finish()
    }

    pub fn containing(&self, pattern: &Pattern) -> Vec<u8> {
        let mut searcher = Searcher::new(pattern);
        self.records().map(|record| u8::from(searcher.contains(record.body))).collect()
    }

    /// Set `path` in each record that has a value. Also count the records where it could not be set.
    pub fn write(&self, path: &[Step], values: &[Option<impl AsRef<[u8]>>]) -> (Self, usize) {
        let (mut out, mut editor, mut failed) = (Builder::from_parent(self), Editor::default(), 0);
        for (row, value) in self.rows.iter().zip(values) {
            match value.as_ref().and_then(|value| editor.edit(self.record(row), path, Some(value.as_ref()))) {
                Some(edited) => out.push(edited),
                None => {
                    failed += usize::from(value.is_some());
                    out.keep(row);
                }
            }
        }
        (out.finish(), failed)
    }

    /// Set `target` in each record that has `source`. Also count those where it could not be set within the bounds.
    /// In those, an old value becomes nil, since it was meant to be hidden.
    pub fn copy(&self, source: &[Step], target: &[Step], bounds: Bounds) -> (Self, usize) {
        let (mut out, mut editor, mut failed) = (Builder::from_parent(self), Editor::default(), 0);
        for row in &self.rows {
            let record = self.record(row);
            let Some(value) = paths::read(&record, source) else {
                out.keep(row);
                continue;
            };
            let fits = record.body.len() + record.origin.context.len() + value.len() <= bounds.size_bytes
                && walk::skip_within(&value, 0, bounds.depth.saturating_sub(target.len())).is_ok();
            if fits && let Some(edited) = editor.edit(record, target, Some(&value)) {
                out.push(edited);
                continue;
            }
            failed += 1;
            let has_target = paths::read(&record, target).is_some();
            if has_target && let Some(edited) = editor.edit(record, target, Some(b"\xc0")) {
                out.push(edited);
            } else {
                out.keep(row);
            }
        }
        (out.finish(), failed)
    }

    pub fn remove(&self, path: &[Step]) -> Self {
        let (mut out, mut editor) = (Builder::from_parent(self), Editor::default());
        for row in &self.rows {
            match editor.edit(self.record(row), path, None) {
                Some(edited) => out.push(edited),
                None => out.keep(row),
            }
        }
        out.finish()
    }

    pub fn with_times(&self, times: &[Option<i64>]) -> Self {
        self.with_rows(self.rows.iter().zip(times).map(|(row, &time_ns)| Row { time_ns, ..*row }).collect())
    }

    /// Take each record's time from `path`. Also count the logs with no time there, which keep their own.
    pub fn timed(&self, path: &[Step]) -> (Self, usize) {
        let mut untimed = 0;
        let rows = self.rows.iter().zip(self.read(path)).map(|(row, value)| {
            let time_ns = value.and_then(|value| field_time(&value));
            untimed += usize::from(time_ns.is_none() && !row.body.is_empty());
            Row { time_ns: time_ns.or(row.time_ns), ..*row }
        });
        (self.with_rows(rows.collect()), untimed)
    }
}
