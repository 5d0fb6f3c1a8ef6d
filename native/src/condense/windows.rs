//! Counts the repeats of each pattern, and decides when a summary leaves. `windows.py` describes the fields.

use std::collections::BTreeMap;
use std::sync::Arc;

use foldhash::HashMap;

use super::hashes::{GOLDEN, mix};
use super::summaries::{Examples, Repeats, SUMMARY_BYTES};
use crate::records::chunk::Builder;
use crate::records::counts::Changed;
use crate::records::held::Held;
use crate::records::memory::{shrink_if_sparse, table_bytes};
use crate::types::{BLANK, CondenseSpec, EDITED, Origin, Path, RELEASED, Record, Step};
use crate::values::paths::{self, Editor};
use crate::values::walk::{self, Kind};

pub const MINUTE_NS: i64 = 60_000_000_000;
const BUSY_REPEATS: u64 = 10;
const LATENESS_NS: i64 = 2_000_000_000;
const SURGE_FACTOR: u128 = 3;
const BLOCK: u64 = 30;
const BLOCK_FACTOR: u64 = 4;
const TICK_NS: u64 = 1_000_000_000;
const NEVER: u64 = u64::MAX;
/// A window itself, its entry in the tree of due times, and its share of a hash table's old slots while the table grows.
const WINDOW_BYTES: usize = size_of::<Window>() + 16 + 56 + 48;

/// `Reason` in `sidecar/kernel/types.py`.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum Reason {
    First,
    Error,
    Outlier,
    Rare,
    #[default]
    Summary,
    Exempt,
    Unreadable,
    Request,
    Sampled,
}

pub const REASONS: usize = Reason::Sampled as usize + 1;

/// What one call passes and releases.
#[derive(Default)]
pub struct Output {
    pub chunk: Builder,
    pub position: i64,
    pub size_bytes: usize,
    pub released: Vec<(u64, Reason, usize)>,
    pub origin: Arc<Origin>,
    pub editor: Editor,
}

impl Output {
    pub fn release(&mut self, records: &[Held], source: u64, reason: Reason, dedup: Option<&[u8]>) {
        for held in records {
            let record = held.record(&mut self.origin, self.position);
            let record = Record { flags: record.flags | RELEASED, ..record };
            self.size_bytes += record.body.len();
            let edited = dedup.and_then(|_| self.editor.edit(record, &[Step::Key(b"dedup".into())], dedup));
            let record = edited.unwrap_or(record);
            let sent = if record.flags & EDITED == 0 { record.source } else { record.body };
            self.released.push((source, reason, sent.len()));
            self.chunk.push(record);
        }
    }
}

#[derive(Default)]
pub struct Event {
    pub key: u64,
    pub id: u64,
    pub source: u64,
    pub is_trouble: bool,
    pub time_ns: i64,
    pub span_ns: (i64, i64),
    pub is_familiar: bool,
    pub trace: u64,
    pub stratum: u32,
    pub examples: Examples,
    pub held: Vec<Held>,
    pub reason: Reason,
    /// It is zero if the event has ended.
    pub lines: usize,
    pub writer: Vec<u8>,
    pub state: usize,
    pub touched_ns: i64,
    pub written_ns: Option<i64>,
    pub doubtful: usize,
    pub is_severe: Option<bool>,
    pub is_blank: bool,
    pub is_error: bool,
    pub is_unfinished: bool,
    pub is_split: bool,
}

#[derive(Default)]
pub struct Window {
    key: u64,
    id: u64,
    source: u64,
    is_trouble: bool,
    opened_ns: i64,
    length_ns: i64,
    block_began_ns: i64,
    draw: u64,
    ends_ns: i64,
    due: (i64, u64),
    pub total: u64,
    has_repeated: bool,
    has_passed: bool,
    is_split: bool,
    expected: u128,
    surge_began: Option<u64>,
    quickest_ns: [u64; 3],
    minute: i64,
    minute_count: u64,
    pub repeats: Repeats,
}

impl Window {
    pub fn sample(&self) -> &[Held] {
        self.repeats.sample(self.draw)
    }

    /// Put out the repeats so far: as they came if that is smaller, and otherwise as a summary.
    fn write(&self, books: &Books, out: &mut Output) {
        let sample = self.sample();
        let dedup = |weight| self.repeats.summary(self.id, sample.len(), books.most_values, weight);
        if let Some(note) = self.note(&books.text_fields, out) {
            out.release(&sample[..1], self.source, Reason::Summary, Some(&dedup(1)));
            out.release(&[note], self.source, Reason::Summary, Some(&dedup(sample.len() as u64 - 1)));
        } else if self.repeats.is_summarized {
            out.release(sample, self.source, Reason::Summary, Some(&dedup(1)));
        } else {
            out.release(&self.repeats.originals, self.source, Reason::Summary, None);
        }
    }

    /// A record to stand for all but the first line of an event that has passed whole, if that is smaller.
    fn note(&self, text_fields: &[Path], out: &mut Output) -> Option<Held> {
        let sample @ [first, _, .., last] = self.sample() else { return None };
        let is_smaller = self.repeats.events_bytes > first.body().len() + last.body().len() + 2 * SUMMARY_BYTES;
        if !self.has_passed || self.is_split || !is_smaller {
            return None;
        }
        let last = last.record(&mut out.origin, 0);
        let is_text = |value: &[u8]| walk::head(value, 0).is_ok_and(|head| matches!(head.kind, Kind::Str | Kind::Bin));
        let path = text_fields.iter().find(|path| paths::read(&last, path).is_some_and(|value| is_text(&value)))?;
        let mut text = Vec::new();
        walk::put_text(&mut text, format!("[{} more lines left out]", sample.len() - 1).as_bytes());
        Some(Held::new(&out.editor.edit(Record { flags: last.flags & !BLANK, ..last }, path, Some(&text))?, 0))
    }

    /// Whether the event that was just observed shows a surge. A new pattern must be trouble.
    #[inline]
    fn is_surge(&mut self, time_ns: i64) -> bool {
        let since = self.total - self.surge_began.unwrap_or(0);
        let is_more = || (self.is_trouble || self.expected > 0) && u128::from(since) > SURGE_FACTOR * self.expected;
        let mut is_surge = is_power_of_ten(since) && (self.surge_began.is_some() || is_more());
        if self.total.is_multiple_of(BLOCK) {
            is_surge |= self.surge_began.is_some() && since == 2 * BLOCK;
            let (took_ns, [last_window, earlier, latest]) = (time_ns.abs_diff(self.block_began_ns), self.quickest_ns);
            let beats = |took_ns: u64, other: u64| took_ns.saturating_mul(BLOCK_FACTOR) < other && other < NEVER;
            let is_faster = beats(took_ns, last_window.min(earlier)) || beats(took_ns.saturating_add(TICK_NS), latest);
            if self.surge_began.is_none() && is_faster {
                (is_surge, self.surge_began) = (true, Some(self.total - BLOCK));
            }
            (self.block_began_ns, self.quickest_ns) = (time_ns, [last_window, earlier.min(latest), took_ns]);
        }
        is_surge
    }
}

#[inline]
fn is_power_of_ten(number: u64) -> bool {
    number >= 10 && number.is_multiple_of(10) && 10_u64.pow(number.ilog10()) == number
}

/// What all the windows share, apart from their table, so that one of them can be changed along with it.
#[derive(Default)]
struct Books {
    dues: BTreeMap<(i64, u64), u64>,
    serial: u64,
    repeats_bytes: usize,
    counting: usize,
    changed: Changed<u64>,
    most_values: usize,
    text_fields: Vec<Path>,
}

impl Books {
    fn flush(&mut self, window: &mut Window, out: &mut Output) {
        if window.repeats.count > 0 {
            window.write(self, out);
            window.has_passed = true;
            self.counting -= 1;
            self.changed.note(window.key);
            self.repeats_bytes -= std::mem::take(&mut window.repeats).size_bytes;
            window.draw = window.draw.wrapping_add(GOLDEN);
        }
    }

    fn start(&mut self, key: u64, window: &mut Window, now_ns: i64) {
        window.ends_ns = now_ns.saturating_add(window.length_ns).saturating_add(1);
        self.schedule(key, window, window.ends_ns);
    }

    fn schedule(&mut self, key: u64, window: &mut Window, due_ns: i64) {
        self.dues.remove(&window.due);
        self.serial += 1;
        window.due = (due_ns.min(window.ends_ns), self.serial);
        self.dues.insert(window.due, key);
    }
}

pub struct Windows {
    spec: CondenseSpec,
    minute_ns: i64,
    pub by_key: HashMap<u64, Box<Window>>,
    books: Books,
}

impl Windows {
    pub fn new(spec: CondenseSpec) -> Self {
        let books = Books { most_values: spec.values, text_fields: spec.text_fields.clone(), ..Books::default() };
        Self { minute_ns: spec.window_ns.max(MINUTE_NS), spec, by_key: HashMap::default(), books }
    }

    #[inline]
    pub fn size_bytes(&self) -> usize {
        table_bytes(&self.by_key) + self.by_key.len() * WINDOW_BYTES + self.books.repeats_bytes
    }

    pub fn counting(&self) -> usize {
        self.books.counting
    }

    /// Note an event. Returns false if it is the first of its pattern.
    #[inline]
    pub fn observe(&mut self, event: &Event, now_ns: i64, out: &mut Output) -> bool {
        let &Event { key, id, source, is_trouble, time_ns, .. } = event;
        while let Some(window) = self.by_key.get_mut(&key) {
            if time_ns.saturating_sub(window.opened_ns) > window.length_ns {
                self.roll(key, now_ns, out);
            } else if window.opened_ns.saturating_sub(time_ns) > self.spec.max_window_ns {
                self.close(key, out);
            } else {
                (window.total, window.has_repeated) = (window.total + 1, true);
                if window.repeats.count >= BUSY_REPEATS && time_ns.div_euclid(self.minute_ns) > window.minute {
                    self.books.flush(window, out);
                }
                if window.is_surge(time_ns) {
                    self.books.flush(window, out);
                }
                return true;
            }
        }
        let mut window = Box::new(Window {
            key,
            id,
            source,
            is_trouble,
            opened_ns: time_ns,
            length_ns: if event.is_familiar && !is_trouble { self.spec.max_window_ns } else { self.spec.window_ns },
            block_began_ns: time_ns,
            draw: mix(key.wrapping_add_signed(time_ns)),
            total: 1,
            is_split: event.is_split,
            quickest_ns: [NEVER; 3],
            ..Window::default()
        });
        self.books.start(key, &mut window, now_ns);
        self.by_key.insert(key, window);
        false
    }

    /// Count the held records of a repeat. If its pattern has no window after all, they leave.
    #[inline]
    pub fn count(&mut self, event: &mut Event, now_ns: i64, out: &mut Output) {
        let Some(window) = self.by_key.get_mut(&event.key) else {
            return out.release(&event.held, event.source, Reason::Summary, None);
        };
        if !self.spec.summary {
            return;
        }
        let (repeats, books) = (&mut window.repeats, &mut self.books);
        let minute = event.time_ns.div_euclid(self.minute_ns);
        if minute > window.minute || repeats.count == 0 {
            (window.minute, window.minute_count) = (minute, 0);
        }
        window.minute_count += 1;
        books.counting += usize::from(repeats.count == 0);
        books.changed.note(event.key);
        books.repeats_bytes -= repeats.size_bytes;
        repeats.add(&mut event.held, event.span_ns, event.stratum, window.draw);
        repeats.add_values(&event.examples, self.spec.values);
        books.repeats_bytes += repeats.size_bytes;
        if window.minute_count == BUSY_REPEATS && repeats.count > BUSY_REPEATS {
            books.flush(window, out);
        } else if repeats.count == BUSY_REPEATS {
            let left_ns = self.minute_ns - event.time_ns.rem_euclid(self.minute_ns);
            books.schedule(event.key, window, now_ns.saturating_add(left_ns).saturating_add(LATENESS_NS));
        }
    }

    pub fn take_changed(&mut self) -> Vec<u64> {
        self.books.changed.take()
    }

    /// Returns a window's count and its span. It also puts out its summary, unless the last one will still do.
    pub fn store(&mut self, key: u64, is_whole: bool, out: &mut Output) -> (u64, [i64; 2]) {
        let Some(window) = self.by_key.get_mut(&key).filter(|window| window.repeats.count > 0) else {
            return (0, [0; 2]);
        };
        if is_whole || window.repeats.count >= 2 * window.repeats.stored {
            window.write(&self.books, out);
            window.repeats.stored = if window.repeats.is_summarized { window.repeats.count } else { 0 };
        }
        (window.repeats.count, [window.repeats.first_ns, window.repeats.last_ns])
    }

    pub fn note_passed(&mut self, event: &Event) {
        if let Some(window) = self.by_key.get_mut(&event.key) {
            window.has_passed = true;
        }
    }

    pub fn forget_values(&mut self) {
        for window in self.by_key.values_mut() {
            self.books.repeats_bytes -= window.repeats.size_bytes;
            window.repeats.forget_values();
            self.books.repeats_bytes += window.repeats.size_bytes;
        }
    }

    /// When the next window is due, and its key.
    pub fn earliest(&self) -> Option<(i64, u64)> {
        self.books.dues.first_key_value().map(|(&(due_ns, _), &key)| (due_ns, key))
    }

    /// Its time is up, or its minute is.
    pub fn expire(&mut self, key: u64, now_ns: i64, out: &mut Output) {
        let Some(window) = self.by_key.get_mut(&key) else { return };
        if window.due.0 >= window.ends_ns {
            return self.roll(key, now_ns, out);
        }
        if window.repeats.count >= BUSY_REPEATS {
            self.books.flush(window, out);
        }
        self.books.schedule(key, window, i64::MAX);
    }

    /// End a window. A pattern that has repeated gets another, twice as long unless it is trouble.
    fn roll(&mut self, key: u64, now_ns: i64, out: &mut Output) {
        let Some(window) = self.by_key.get_mut(&key).filter(|window| window.has_repeated) else {
            return self.close(key, out);
        };
        let (old_ns, ended_ns) = (window.length_ns, window.opened_ns.saturating_add(window.length_ns));
        let left_ns = (window.minute + 1).saturating_mul(self.minute_ns).saturating_sub(ended_ns);
        let waits = window.repeats.count >= BUSY_REPEATS && old_ns >= self.minute_ns && left_ns > 0;
        if !waits {
            self.books.flush(window, out);
        }
        if !window.is_trouble {
            window.length_ns = old_ns.saturating_mul(2).min(self.spec.max_window_ns);
        }
        window.expected = u128::from(window.total) * window.length_ns as u128 / old_ns as u128;
        let steady_ns = (u128::from(BLOCK) * old_ns as u128 / u128::from(window.total)).min(NEVER.into()) as u64;
        window.quickest_ns = [window.quickest_ns[1].min(window.quickest_ns[2]).min(steady_ns), NEVER, NEVER];
        (window.opened_ns, window.block_began_ns) = (ended_ns, ended_ns);
        (window.total, window.has_repeated, window.has_passed) = (0, false, false);
        window.surge_began = None;
        self.books.start(key, window, now_ns);
        if waits {
            self.books.schedule(key, window, now_ns.saturating_add(left_ns).saturating_add(LATENESS_NS));
        }
    }

    pub fn close(&mut self, key: u64, out: &mut Output) {
        if let Some(mut window) = self.by_key.remove(&key) {
            self.books.flush(&mut window, out);
            self.books.dues.remove(&window.due);
            shrink_if_sparse(&mut self.by_key);
        }
    }
}
