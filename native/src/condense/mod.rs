//! The loops of `condense`. This file is the twin of `condenser.py`: it decides whether each record passes.

mod patterns;
mod scan;
mod summaries;
pub mod tokens;
mod traces;
pub mod windows;
pub mod words;

use std::cmp::Reverse;

use foldhash::HashMap;

use self::patterns::{Learner, literal_hash, mix};
use self::tokens::{Line, Tokenizer};
use self::traces::State;
use self::windows::{Output, Windows, held_bytes};
use crate::records::chunk::{Builder, Chunk};
use crate::records::held::Held;
use crate::records::memory::{shrink_if_sparse, table_bytes};
use crate::types::{CondenseSpec, Digest, NO_DIGEST, Record};

const LONGEST_TRACE: usize = 1000;

/// The latest event of one source. It is counted only when it ends, because the next line may continue it.
#[derive(Default)]
struct Stream {
    key: u64,
    id: u64,
    state: State,
    is_error: bool,
    /// Of its first line.
    time_ns: i64,
    /// The earliest and the latest time of its lines.
    span_ns: (i64, i64),
    touched_ns: i64,
    /// Zero until the source has had a record.
    lines: usize,
    held: Vec<Held>,
}

/// What the streams hold between them.
#[derive(Default)]
struct Holding {
    streams: usize,
    size_bytes: usize,
}

impl Holding {
    fn add(&mut self, stream: &mut Stream, record: &Record, time_ns: i64) {
        self.streams += usize::from(stream.held.is_empty());
        stream.held.push(Held::new(record, time_ns));
        self.size_bytes += held_bytes(&stream.held[stream.held.len() - 1..]);
    }

    /// Call it before the stream's records are released or counted.
    fn subtract(&mut self, stream: &Stream) {
        self.streams -= usize::from(!stream.held.is_empty());
        self.size_bytes -= held_bytes(&stream.held);
    }

    /// Count the stream's event if it is a repeat. If its pattern has no window after all, it leaves.
    #[inline]
    fn end_event(&mut self, stream: &mut Stream, windows: &mut Windows, now_ns: i64, out: &mut Output) {
        if stream.lines <= 1 && stream.held.is_empty() {
            return;
        }
        self.subtract(stream);
        let Stream { key, id, is_error, time_ns, span_ns, lines, .. } = *stream;
        let is_repeat = lines <= 1 || windows.observe(key, id, is_error, time_ns, now_ns, out);
        if !(is_repeat && !stream.held.is_empty() && windows.count(key, &mut stream.held, span_ns)) {
            out.release(&stream.held);
        } else if lines > 1 {
            windows.report_surge(key, time_ns, out);
        }
        stream.held.clear();
        stream.held.shrink_to(4);
    }
}

pub struct Condenser {
    spec: CondenseSpec,
    pub learner: Learner,
    windows: Windows,
    streams: HashMap<u64, Stream>,
    holding: Holding,
    hidden: Vec<Vec<u8>>,
    /// During `admit`, the source and the index of a dropped line that its stream does not hold yet. The next line
    /// usually ends its event, and then it is counted without ever being copied.
    uncopied: Option<(u64, usize)>,
    sweep_ns: Option<i64>,
    pub evictions: u64,
    pub errors: u64,
}

/// The arguments of `Condenser.admit` in the Python kernel.
pub struct Input<'a> {
    pub chunk: &'a Chunk,
    pub view: &'a Chunk,
    pub groups: &'a [Digest],
    pub selected: &'a [u8],
    pub now_ns: i64,
    pub max_bytes: usize,
}

impl Condenser {
    pub fn new(spec: CondenseSpec) -> Self {
        Self {
            learner: Learner::new(spec.slots),
            windows: Windows::new(spec.clone()),
            spec,
            streams: HashMap::default(),
            holding: Holding::default(),
            hidden: Vec::new(),
            uncopied: None,
            sweep_ns: None,
            evictions: 0,
            errors: 0,
        }
    }

    pub fn patterns(&self) -> usize {
        self.windows.by_key.len()
    }

    #[inline]
    pub fn size_bytes(&self) -> usize {
        self.learner.size_bytes() + self.windows.size_bytes() + self.streams_bytes()
    }

    pub fn held(&self) -> usize {
        self.windows.counting() + self.holding.streams
    }

    #[inline]
    fn streams_bytes(&self) -> usize {
        table_bytes(&self.streams) + self.streams.len() * 80 + self.holding.size_bytes
    }

    /// Returns what goes on, and each record's verdict and the digest of its pattern.
    pub fn admit(&mut self, tokenizer: &mut Tokenizer, input: &Input) -> (Output, Vec<u8>, Vec<Digest>) {
        let mut out = Output { chunk: Builder::from_parent(input.chunk), ..Output::default() };
        tokenizer.line.hidden.clone_from(&self.hidden);
        let (mut verdicts, mut digests) =
            (Vec::with_capacity(input.chunk.len()), Vec::with_capacity(input.chunk.len()));
        for (index, (row, seen)) in input.chunk.rows().iter().zip(input.view.rows()).enumerate() {
            let (mut digest, mut is_dropped, selected) = (NO_DIGEST, false, input.selected[index] != 0);
            out.position = row.position;
            if tokenizer.read(&input.view.record(seen), &self.spec.fields).is_some() {
                let line = &tokenizer.line;
                let group =
                    input.groups.get(index).map_or(line.source, |group| (u128::from_be_bytes(*group) >> 64) as u64);
                let (id, dropped) = self.admit_one(input, index, line, group, &mut out);
                (digest, is_dropped) = ((u128::from(id) << 64 | u128::from(id)).to_be_bytes(), dropped);
            } else {
                self.errors += u64::from(selected);
            }
            if !is_dropped {
                out.chunk.keep(row);
            }
            verdicts.push(is_dropped.into());
            digests.push(digest);
            if self.is_over(input.max_bytes) || index + 1 == input.chunk.len() {
                self.hold_uncopied(input.chunk);
                self.make_room(input.max_bytes, input.now_ns, &mut out);
            }
        }
        (out, verdicts, digests)
    }

    fn hold_uncopied(&mut self, chunk: &Chunk) {
        if let Some((source, index)) = self.uncopied.take()
            && let Some(stream) = self.streams.get_mut(&source)
        {
            self.holding.add(stream, &chunk.record(&chunk.rows()[index]), stream.time_ns);
        }
    }

    #[inline]
    fn admit_one(&mut self, input: &Input, index: usize, line: &Line, group: u64, out: &mut Output) -> (u64, bool) {
        let (record, now_ns) = (|index| input.chunk.record(&input.chunk.rows()[index]), input.now_ns);
        let time_ns = input.chunk.rows()[index].time_ns.filter(|_| self.spec.record_clock).unwrap_or(now_ns);
        if self.uncopied.is_some_and(|(source, _)| source != line.source) {
            self.hold_uncopied(input.chunk);
        }
        let stream = self.streams.entry(line.source).or_default();
        let (continues, state) = traces::follow(stream.state, line.message(), line.is_error);
        if let Some((_, last)) = self.uncopied.take()
            && (continues || !self.windows.count_size(stream.key, record(last).body.len(), stream.span_ns))
        {
            self.holding.add(stream, &record(last), stream.time_ns);
        }
        let may_drop = input.selected[index] != 0 && !(self.spec.pass_errors && line.is_error);
        let is_dropped;
        if continues && stream.lines > 0 {
            let pattern = if state == State::Go { literal_hash(line) } else { self.learner.pattern_of(line, false) };
            (stream.key, stream.lines) = (mix(mix(stream.key).wrapping_add(pattern)), stream.lines + 1);
            stream.is_error |= line.is_error;
            stream.span_ns = (stream.span_ns.0.min(time_ns), stream.span_ns.1.max(time_ns));
            let is_known = stream.lines <= LONGEST_TRACE && self.learner.has_seen(stream.key);
            is_dropped = is_known && may_drop && !stream.held.is_empty();
            if is_dropped {
                self.holding.add(stream, &record(index), time_ns);
            } else {
                self.holding.subtract(stream);
                out.release(&std::mem::take(&mut stream.held));
            }
        } else {
            self.holding.end_event(stream, &mut self.windows, now_ns, out);
            let key = mix(mix(group).wrapping_add(self.learner.pattern_of(line, true)));
            is_dropped = may_drop && !continues && self.windows.observe(key, key, line.is_error, time_ns, now_ns, out);
            if is_dropped {
                self.windows.note(key, time_ns, line, &self.learner.variables, out);
                self.uncopied = Some((line.source, index));
            }
            (stream.key, stream.id, stream.is_error, stream.time_ns, stream.lines) =
                (key, key, line.is_error, time_ns, 1);
            stream.span_ns = (time_ns, time_ns);
            self.sweep_ns.get_or_insert(now_ns.saturating_add(self.spec.idle_ns));
        }
        (stream.state, stream.touched_ns) = (state, now_ns);
        (stream.id, is_dropped)
    }

    pub fn next_due(&self) -> Option<i64> {
        self.sweep_ns.into_iter().chain(self.windows.earliest().map(|(due_ns, _)| due_ns)).min()
    }

    pub fn expire(&mut self, now_ns: i64, most: usize, max_bytes: usize) -> Output {
        let mut out = Output::default();
        if self.sweep_ns.is_some_and(|sweep_ns| sweep_ns <= now_ns) {
            self.end_streams(now_ns.saturating_sub(self.spec.idle_ns), now_ns, &mut out);
            self.sweep_ns = (!self.streams.is_empty()).then_some(now_ns.saturating_add(self.spec.idle_ns / 4 + 1));
        }
        for _ in 0..most {
            match self.windows.earliest() {
                Some((due_ns, key)) if due_ns <= now_ns && out.size_bytes < max_bytes => {
                    self.windows.roll(key, now_ns, &mut out)
                }
                _ => break,
            }
        }
        out
    }

    pub fn shrink(&mut self, max_bytes: usize) -> Output {
        let mut out = Output::default();
        self.make_room(max_bytes, 0, &mut out);
        out
    }

    pub fn drain(&mut self, most: usize, max_bytes: usize) -> Output {
        let mut out = Output::default();
        self.end_streams(i64::MAX, 0, &mut out);
        for _ in 0..most {
            let Some((_, key)) = self.windows.earliest().filter(|_| out.size_bytes < max_bytes) else { break };
            self.windows.close(key, &mut out);
        }
        out
    }

    pub fn open_counts(&self, part: u64, parts: u64) -> Output {
        fn sorted<V>(table: &HashMap<u64, V>, part: u64, parts: u64) -> impl Iterator<Item = &V> {
            let mut entries: Vec<_> = table.iter().filter(|(key, _)| *key % parts.max(1) == part).collect();
            entries.sort_unstable_by_key(|(key, _)| **key);
            entries.into_iter().map(|(_, value)| value)
        }
        let mut out = Output::default();
        sorted(&self.streams, part, parts).filter(|_| self.spec.summary).for_each(|stream| out.release(&stream.held));
        sorted(&self.windows.by_key, part, parts).for_each(|window| window.write(&mut out));
        out
    }

    pub fn top(&self, count: usize) -> Vec<(u64, &Held)> {
        let mut held: Vec<_> =
            self.windows.by_key.iter().filter_map(|(key, each)| Some((each.total, key, each.sample()?))).collect();
        held.sort_unstable_by_key(|&(total, key, _)| Reverse((total, key)));
        held.into_iter().take(count).map(|(total, _, sample)| (total, sample)).collect()
    }

    pub fn hide(&mut self, names: Vec<Vec<u8>>) {
        self.hidden = names;
        self.windows.forget_values();
    }

    fn end_streams(&mut self, idle_since_ns: i64, now_ns: i64, out: &mut Output) {
        let mut idle: Vec<_> = self.streams.extract_if(|_, stream| stream.touched_ns <= idle_since_ns).collect();
        idle.sort_unstable_by_key(|(source, stream)| (stream.touched_ns, *source));
        for (_, mut stream) in idle {
            let now_ns = if now_ns == 0 { stream.touched_ns } else { now_ns };
            self.holding.end_event(&mut stream, &mut self.windows, now_ns, out);
        }
        shrink_if_sparse(&mut self.streams);
        self.sweep_ns = self.sweep_ns.filter(|_| !self.streams.is_empty());
    }

    #[inline]
    fn is_over(&self, max_bytes: usize) -> bool {
        self.size_bytes() > max_bytes || (self.spec.max_count != 0 && self.patterns() > self.spec.max_count)
    }

    /// The largest of the three tables gives up some memory, until they all fit.
    fn make_room(&mut self, max_bytes: usize, now_ns: i64, out: &mut Output) {
        while self.is_over(max_bytes) {
            let (learned, windows, streams) =
                (self.learner.size_bytes(), self.windows.size_bytes(), self.streams_bytes());
            let is_large = learned + windows + streams > max_bytes;
            if is_large && learned > windows.max(streams) {
                self.learner.forget_older_half();
            } else if let Some((_, key)) = self.windows.earliest().filter(|_| !is_large || windows >= streams) {
                self.evictions += 1;
                self.windows.close(key, out);
            } else {
                self.end_streams(i64::MAX, now_ns, out);
            }
        }
    }
}
