//! Counts the repeats of each pattern, and decides when a summary leaves. `windows.py` describes the fields.

use std::collections::BTreeMap;
use std::sync::Arc;

use foldhash::HashMap;

use super::summaries::{SUMMARY_BYTES, Summary, Variable};
use super::tokens::Line;
use super::words::Class;
use crate::records::chunk::Builder;
use crate::records::held::Held;
use crate::records::memory::{allocated, shrink_if_sparse, table_bytes};
use crate::types::{CondenseSpec, Origin, RELEASED, Record, Step};
use crate::values::paths::Editor;

const SURGE_FACTOR: u128 = 3;
const BLOCK: u64 = 30;
const BLOCK_FACTOR: u64 = 4;
const TICK_NS: u64 = 1_000_000_000;
const LONGEST_VALUE: usize = 80;
const NEVER: u64 = u64::MAX;
/// A window itself, its entry in the tree of due times, and its share of a hash table's old slots while the table grows.
const WINDOW_BYTES: usize = size_of::<Window>() + 16 + 56 + 48;

/// What one call passes and releases.
#[derive(Default)]
pub struct Output {
    pub chunk: Builder,
    pub position: i64,
    pub size_bytes: usize,
    pub origin: Arc<Origin>,
    pub editor: Editor,
}

impl Output {
    pub fn release(&mut self, records: &[Held]) {
        self.release_with(records, None);
    }

    /// Each record gets `summary` as its `dedup` field.
    fn release_with(&mut self, records: &[Held], summary: Option<&[u8]>) {
        for held in records {
            let record = held.record(&mut self.origin, self.position);
            let record = Record { flags: record.flags | RELEASED, ..record };
            let edited = summary.and_then(|_| self.editor.edit(record, &[Step::Key(b"dedup".into())], summary));
            self.size_bytes += record.body.len();
            self.chunk.push(edited.unwrap_or(record));
        }
    }
}

pub fn held_bytes(records: &[Held]) -> usize {
    records.iter().map(|held| held.size_bytes() + 2 * size_of::<Held>()).sum()
}

#[derive(Default)]
struct Repeats {
    count: usize,
    first_ns: i64,
    last_ns: i64,
    lines: usize,
    held: Vec<Held>,
    saved_bytes: usize,
    variables: Vec<Variable>,
    size_bytes: usize,
}

impl Repeats {
    /// Whether a summary is smaller than the events, so that no more of them need to be held.
    fn is_summarized(&self) -> bool {
        self.count > 0 && self.saved_bytes >= SUMMARY_BYTES * self.lines
    }

    /// Count an event other than the first.
    fn add(&mut self, size_bytes: usize, (first_ns, last_ns): (i64, i64)) {
        (self.count, self.saved_bytes) = (self.count + 1, self.saved_bytes + size_bytes);
        (self.first_ns, self.last_ns) = (self.first_ns.min(first_ns), self.last_ns.max(last_ns));
    }
}

pub struct Window {
    id: u64,
    is_error: bool,
    has_repeated: bool,
    opened_ns: i64,
    length_ns: i64,
    block_began_ns: i64,
    due: (i64, u64),
    pub total: u64,
    expected: u128,
    surge_began: Option<u64>,
    quickest_ns: [u64; 3],
    repeats: Repeats,
}

impl Window {
    pub fn sample(&self) -> Option<&Held> {
        self.repeats.held.first()
    }

    /// Put out the repeats so far: as they came if that is smaller, and otherwise as a summary.
    pub fn write(&self, out: &mut Output) {
        let Repeats { count, first_ns, last_ns, lines, saved_bytes, ref held, ref variables, .. } = self.repeats;
        let summary = (held.len() < count * lines).then(|| {
            Summary { count, first_ns, last_ns, id: self.id, saved_bytes: saved_bytes / lines, variables }.packed()
        });
        out.release_with(held, summary.as_deref());
    }

    /// Whether the event that was just observed shows a surge.
    #[inline]
    fn is_surge(&mut self, time_ns: i64) -> bool {
        let since = self.total - self.surge_began.unwrap_or(0);
        let mut is_surge = since >= 10
            && since.is_multiple_of(10)
            && 10_u64.pow(since.ilog10()) == since
            && (self.surge_began.is_some() || u128::from(since) > SURGE_FACTOR * self.expected);
        if self.total.is_multiple_of(BLOCK) {
            is_surge |= self.surge_began.is_some() && since == 2 * BLOCK;
            let (took_ns, [last_window, earlier, latest]) = (time_ns.abs_diff(self.block_began_ns), self.quickest_ns);
            let usual_ns = last_window.min(earlier);
            let beats = |took_ns: u64, other_ns| other_ns < NEVER && took_ns.saturating_mul(BLOCK_FACTOR) < other_ns;
            if self.surge_began.is_none()
                && (beats(took_ns, usual_ns) || beats(took_ns.saturating_add(TICK_NS), latest))
            {
                (is_surge, self.surge_began) = (true, Some(self.total - BLOCK));
            }
            (self.block_began_ns, self.quickest_ns) = (time_ns, [last_window, earlier.min(latest), took_ns]);
        }
        is_surge
    }
}

/// The totals over all windows.
#[derive(Default)]
struct Totals {
    repeats_bytes: usize,
    counting: usize,
}

impl Totals {
    fn flush(&mut self, window: &mut Window, out: &mut Output) {
        window.write(out);
        let repeats = std::mem::take(&mut window.repeats);
        self.counting -= usize::from(repeats.count > 0);
        self.repeats_bytes -= repeats.size_bytes;
    }

    fn grow(&mut self, repeats: &mut Repeats, added: usize, freed: usize) {
        repeats.size_bytes = repeats.size_bytes + added - freed;
        self.repeats_bytes = self.repeats_bytes + added - freed;
    }
}

pub struct Windows {
    spec: CondenseSpec,
    pub by_key: HashMap<u64, Box<Window>>,
    dues: BTreeMap<(i64, u64), u64>,
    serial: u64,
    totals: Totals,
}

impl Windows {
    pub fn new(spec: CondenseSpec) -> Self {
        Self { spec, by_key: HashMap::default(), dues: BTreeMap::new(), serial: 0, totals: Totals::default() }
    }

    #[inline]
    pub fn size_bytes(&self) -> usize {
        table_bytes(&self.by_key) + self.by_key.len() * WINDOW_BYTES + self.totals.repeats_bytes
    }

    pub fn counting(&self) -> usize {
        self.totals.counting
    }

    /// Note an event. Returns whether it is a repeat.
    #[inline]
    pub fn observe(&mut self, key: u64, id: u64, is_error: bool, time_ns: i64, now_ns: i64, out: &mut Output) -> bool {
        while let Some(window) = self.by_key.get_mut(&key) {
            if time_ns.saturating_sub(window.opened_ns) > window.length_ns {
                self.roll(key, now_ns, out);
            } else if window.opened_ns.saturating_sub(time_ns) > self.spec.max_window_ns {
                self.close(key, out);
            } else {
                (window.total, window.has_repeated) = (window.total + 1, true);
                return true;
            }
        }
        let window = Window {
            id,
            is_error,
            has_repeated: false,
            opened_ns: time_ns,
            length_ns: self.spec.window_ns,
            block_began_ns: time_ns,
            due: self.schedule(key, now_ns, self.spec.window_ns),
            total: 1,
            expected: 0,
            surge_began: None,
            quickest_ns: [NEVER; 3],
            repeats: Repeats::default(),
        };
        self.by_key.insert(key, Box::new(window));
        false
    }

    /// After a repeat: send a summary early if it shows a surge, and note the values of its `variables`.
    #[inline]
    pub fn note(&mut self, key: u64, time_ns: i64, line: &Line, variables: &[usize], out: &mut Output) {
        let Some(window) = self.by_key.get_mut(&key) else { return };
        if window.is_surge(time_ns) {
            self.totals.flush(window, out);
        }
        if !self.spec.summary || self.spec.values == 0 {
            return;
        }
        let (repeats, mut grown) = (&mut window.repeats, 0);
        for (index, &token) in variables.iter().enumerate() {
            if index == repeats.variables.len() {
                let is_label = |at: &usize| {
                    line.tokens[*at].is_hidden || line.tokens[*at].piece.class != Class::Time && !variables.contains(at)
                };
                let label = (0..token).rfind(is_label).map(|at| &line.tokens[at]).filter(|label| !label.is_hidden);
                let label = label.map_or(&[][..], |label| line.text(label));
                repeats.variables.push(Variable { label: label[..label.len().min(32)].into(), ..Variable::default() });
                grown += 2 * size_of::<Variable>() + 48 + 112;
            }
            let (variable, text) = (&mut repeats.variables[index], line.text(&line.tokens[token]));
            if !variable.more && !variable.examples.iter().any(|example| example == text) {
                variable.more = variable.examples.len() == self.spec.values || text.len() > LONGEST_VALUE;
                if !variable.more {
                    variable.examples.push(text.into());
                    grown += allocated(text.len()) + size_of::<Vec<u8>>();
                }
            }
        }
        self.totals.grow(repeats, grown, 0);
    }

    pub fn forget_values(&mut self) {
        self.by_key.values_mut().for_each(|window| window.repeats.variables.clear());
    }

    pub fn report_surge(&mut self, key: u64, time_ns: i64, out: &mut Output) {
        if let Some(window) = self.by_key.get_mut(&key)
            && window.is_surge(time_ns)
        {
            self.totals.flush(window, out);
        }
    }

    /// Count an event, and take its records if they are needed. Returns false if its pattern has no window.
    #[inline]
    pub fn count(&mut self, key: u64, event: &mut Vec<Held>, (first_ns, last_ns): (i64, i64)) -> bool {
        let Some(Window { repeats, .. }) = self.by_key.get_mut(&key).map(Box::as_mut) else { return false };
        if !self.spec.summary {
            return true;
        }
        if repeats.count > 0 {
            repeats.add(event.iter().map(|held| held.body().len()).sum(), (first_ns, last_ns));
        } else {
            (repeats.first_ns, repeats.last_ns, repeats.lines) = (first_ns, last_ns, event.len());
            (repeats.count, self.totals.counting) = (1, self.totals.counting + 1);
        }
        if !repeats.is_summarized() {
            self.totals.grow(repeats, held_bytes(event), 0);
            repeats.held.append(event);
        } else if repeats.held.len() > repeats.lines {
            self.totals.grow(repeats, 0, held_bytes(&repeats.held[repeats.lines..]));
            repeats.held.truncate(repeats.lines);
        }
        true
    }

    /// As `count`, but with only the event's size. Returns false, and counts nothing, if that is not enough.
    #[inline]
    pub fn count_size(&mut self, key: u64, size_bytes: usize, span_ns: (i64, i64)) -> bool {
        let window = self.by_key.get_mut(&key).filter(|window| window.repeats.is_summarized());
        window.map(|window| window.repeats.add(size_bytes, span_ns)).is_some()
    }

    /// When the first window is due, and its key.
    pub fn earliest(&self) -> Option<(i64, u64)> {
        self.dues.first_key_value().map(|(&(due_ns, _), &key)| (due_ns, key))
    }

    pub fn roll(&mut self, key: u64, now_ns: i64, out: &mut Output) {
        let Some(window) = self.by_key.get_mut(&key).filter(|window| window.has_repeated) else {
            return self.close(key, out);
        };
        self.totals.flush(window, out);
        let (old_ns, total, [_, earlier, latest]) = (window.length_ns, window.total, window.quickest_ns);
        let length_ns = if window.is_error { old_ns } else { self.spec.max_window_ns.min(2 * old_ns) };
        window.expected = u128::from(total) * length_ns as u128 / old_ns as u128;
        window.quickest_ns = [earlier.min(latest).min(BLOCK.saturating_mul(old_ns as u64) / total), NEVER, NEVER];
        window.opened_ns = window.opened_ns.saturating_add(old_ns);
        (window.block_began_ns, window.length_ns) = (window.opened_ns, length_ns);
        (window.total, window.has_repeated, window.surge_began) = (0, false, None);
        self.dues.remove(&window.due);
        let due = self.schedule(key, now_ns, length_ns);
        self.by_key.entry(key).and_modify(|window| window.due = due);
    }

    pub fn close(&mut self, key: u64, out: &mut Output) {
        if let Some(mut window) = self.by_key.remove(&key) {
            self.totals.flush(&mut window, out);
            self.dues.remove(&window.due);
            shrink_if_sparse(&mut self.by_key);
        }
    }

    fn schedule(&mut self, key: u64, now_ns: i64, length_ns: i64) -> (i64, u64) {
        self.serial += 1;
        let due = (now_ns.saturating_add(length_ns + 1), self.serial);
        self.dues.insert(due, key);
        due
    }
}
