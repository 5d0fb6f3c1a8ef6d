//! The loops of `condense`. This file is the twin of `condenser.py`: it decides whether each record passes.

mod counts;
mod hashes;
mod holes;
mod judge;
mod line;
mod outline;
mod patterns;
mod profiles;
mod requests;
mod scale;
mod scan;
pub mod shapes;
mod sources;
mod summaries;
mod tokens;
mod trace_ids;
mod traces;
pub mod windows;
pub mod words;

use std::cmp::Reverse;
use std::sync::Arc;

use foldhash::HashMap;
use xxhash_rust::xxh3::xxh3_64;

use self::hashes::mix;
use self::line::Line;
use self::patterns::Learner;
use self::profiles::Finding;
use self::requests::Requests;
use self::shapes::Tokenizer;
use self::sources::{Source, name_of};
use self::summaries::stratum_of;
use self::windows::{MINUTE_NS, Output, Reason, Windows};
use self::words::Measure;
use crate::records::chunk::{Builder, Chunk};
use crate::records::counts::Changed;
use crate::records::held::Held;
use crate::records::memory::{shrink_if_sparse, table_bytes};
use crate::text::recognizer::{ABOUT_TROUBLE, Action, BETWEEN_EVENTS, Recognizer};
use crate::types::{CondenseSpec, Digest, NO_DIGEST, Record};

const LONGEST_TRACE: usize = 1000;
const FORGOTTEN_NS: i64 = 10 * MINUTE_NS;
const ALL_ERRORS: u32 = u32::MAX;

/// The arguments of `Condenser.admit` in the Python kernel.
pub struct Input<'a> {
    pub chunk: &'a Chunk,
    pub view: &'a Chunk,
    pub groups: &'a [Digest],
    pub selected: &'a [u8],
    pub now_ns: i64,
    pub max_bytes: usize,
}

/// One record that is being judged.
struct Arrival<'a> {
    line: &'a Line<'a>,
    group: u64,
    may_drop: bool,
    time_ns: i64,
    /// Its own time, whatever the rule's clock.
    written_ns: Option<i64>,
    now_ns: i64,
}

fn group_of(groups: &[Digest], index: usize) -> u64 {
    groups.get(index).map_or(0, |group| (u128::from_be_bytes(*group) >> 64) as u64)
}

fn key_of(line: &Line, group: u64, pattern: u64) -> u64 {
    mix(mix(line.source.wrapping_add(group)).wrapping_add(pattern))
}

fn passes_as_error(spec: &CondenseSpec, source: &mut Source, is_error: bool, is_trouble: bool, minute: i64) -> bool {
    match spec.errors {
        ALL_ERRORS => is_error || is_trouble,
        most => is_error && source.allows(Reason::Error, most, minute),
    }
}

/// What the sources hold between them.
#[derive(Default)]
struct Holding {
    sources: usize,
    size_bytes: usize,
}

impl Holding {
    #[inline]
    fn add(&mut self, source: &Source) {
        self.sources += usize::from(source.is_holding());
        self.size_bytes += source.size_bytes();
    }

    #[inline]
    fn subtract(&mut self, source: &Source) {
        self.sources -= usize::from(source.is_holding());
        self.size_bytes -= source.size_bytes();
    }
}

pub struct Condenser {
    spec: CondenseSpec,
    recognizer: Arc<Recognizer>,
    /// Of the latest line.
    writer: Vec<u8>,
    pub learner: Learner,
    windows: Windows,
    pub requests: Requests,
    sources: HashMap<u64, Box<Source>>,
    changed_sources: Changed<u64>,
    others: Source,
    holding: Holding,
    hidden: Vec<Vec<u8>>,
    finding: Finding,
    sweep_ns: Option<i64>,
    pub evictions: u64,
    pub errors: u64,
}

impl Condenser {
    pub fn new(spec: CondenseSpec, recognizer: Arc<Recognizer>) -> Self {
        Self {
            recognizer,
            writer: Vec::new(),
            learner: Learner::new(spec.slots),
            windows: Windows::new(spec.clone()),
            requests: Requests::new(&spec),
            spec,
            sources: HashMap::default(),
            changed_sources: Changed::default(),
            others: Source::default(),
            holding: Holding::default(),
            hidden: Vec::new(),
            finding: Finding::default(),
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
        self.learner.size_bytes() + self.windows.size_bytes() + self.sources_bytes() + self.requests.size_bytes()
    }

    pub fn held(&self) -> usize {
        self.windows.counting() + self.holding.sources
    }

    #[inline]
    fn sources_bytes(&self) -> usize {
        table_bytes(&self.sources) + self.holding.size_bytes
    }

    /// Returns what goes on, and for each record the digest of its pattern, its reason, and whether it continues an event.
    pub fn admit(&mut self, tokenizer: &mut Tokenizer, input: &Input) -> (Output, Vec<Digest>, Vec<u8>, Vec<u8>) {
        let mut out = Output { chunk: Builder::from_parent(input.chunk), ..Output::default() };
        self.requests.expire(input.now_ns);
        let mut digests = Vec::with_capacity(input.chunk.len());
        let mut reasons = Vec::with_capacity(input.chunk.len());
        let mut continues = Vec::with_capacity(input.chunk.len());
        for (index, (row, seen)) in input.chunk.rows().iter().zip(input.view.rows()).enumerate() {
            let (may_drop, now_ns) = (input.selected[index] != 0, input.now_ns);
            out.position = row.position;
            let source = if let Some(line) = tokenizer.read(&input.view.record(seen), &self.spec.fields, &self.hidden) {
                let time_ns = row.time_ns.filter(|_| self.spec.record_clock).unwrap_or(now_ns);
                let group = group_of(input.groups, index);
                let arrival = Arrival { line: &line, group, may_drop, time_ns, written_ns: row.time_ns, now_ns };
                let source = self.admit_one(&input.chunk.record(row), &arrival, &mut out);
                digests.push((u128::from(source.event.id) << 64 | u128::from(source.event.id)).to_be_bytes());
                source
            } else {
                self.errors += u64::from(may_drop);
                self.others.event.reason = if may_drop { Reason::Unreadable } else { Reason::Exempt };
                digests.push(NO_DIGEST);
                &mut self.others
            };
            source.received_bytes += row.size();
            reasons.push(source.event.reason as u8);
            continues.push(u8::from(source.event.lines > 1));
            if source.event.reason != Reason::Summary {
                source.sent_bytes[source.event.reason as usize] += row.size();
                out.chunk.keep(row);
            }
            self.make_room(input.max_bytes, now_ns, &mut out);
        }
        (self.finish(out), digests, reasons, continues)
    }

    /// Returns the record's source, which has its reason and the id of its pattern.
    #[inline]
    fn admit_one(&mut self, record: &Record, arrival: &Arrival, out: &mut Output) -> &mut Source {
        let Self { spec, recognizer, writer, learner, windows, requests, holding, hidden, finding, .. } = self;
        let &Arrival { line, time_ns, written_ns, now_ns, .. } = arrival;
        let source = self.sources.entry(line.source).or_insert_with(|| {
            let source = Source::default();
            holding.add(&source);
            Box::new(source)
        });
        holding.subtract(source);
        self.changed_sources.note(line.source);
        source.touched_ns = now_ns;
        source.name.get_or_insert_with(|| name_of(record, &spec.source_names, hidden));
        let message = line.message.unwrap_or_default();
        let text = recognizer.split(message, writer);
        source.turn_to(writer, |event| event.end(windows, requests, now_ns, out));
        let mut judge = Judge { spec, learner, windows, requests, finding, is_read: false, source, out };
        let (action, state, end) = judge.step(recognizer, arrival, text);
        if action != Action::Open && judge.source.event.lines > 0 {
            judge.continue_event(arrival, action, &text[..end]);
        } else {
            judge.begin_event(arrival);
            let source = &mut *judge.source;
            if action != Action::Open && source.event.reason == Reason::Summary {
                source.event.reason = Reason::First;
            }
            source.event.writer.clone_from(writer);
            source.burst = if traces::is_at_once(source.written_ns, written_ns) { source.burst + 1 } else { 0 };
            self.sweep_ns.get_or_insert(now_ns.saturating_add(spec.idle_ns));
        }
        judge.source.written_ns = written_ns;
        let event = &mut judge.source.event;
        (event.state, event.touched_ns, event.written_ns) = (state, now_ns, written_ns);
        event.is_unfinished = traces::is_unfinished(spec, record, message, text);
        event.is_split |= event.is_unfinished;
        if spec.within_ns > 0 {
            judge.follow_request(arrival);
        }
        if source.event.reason == Reason::Summary {
            source.event.held.push(Held::new(record, time_ns));
        }
        holding.add(source);
        source
    }

    /// Close the windows of these records, so that the next of each pattern passes.
    pub fn forget(&mut self, tokenizer: &mut Tokenizer, view: &Chunk, groups: &[Digest]) -> Output {
        let mut out = Output::default();
        for (index, record) in view.records().enumerate() {
            if let Some(line) = tokenizer.read(&record, &self.spec.fields, &self.hidden) {
                let minute = record.time_ns.unwrap_or(0).div_euclid(MINUTE_NS);
                self.learner.read(&line, minute, true, &mut self.finding);
                self.windows.close(key_of(&line, group_of(groups, index), self.finding.pattern), &mut out);
            }
        }
        self.finish(out)
    }

    pub fn next_due(&self) -> Option<i64> {
        self.sweep_ns
            .into_iter()
            .chain(self.requests.next_due())
            .chain(self.windows.earliest().map(|(due_ns, _)| due_ns))
            .min()
    }

    pub fn expire(&mut self, now_ns: i64, most: usize, max_bytes: usize) -> Output {
        let mut out = Output::default();
        self.requests.expire(now_ns);
        if self.sweep_ns.is_some_and(|sweep_ns| sweep_ns <= now_ns) {
            self.end_events(now_ns.saturating_sub(self.spec.idle_ns), now_ns, &mut out);
            self.forget_sources(now_ns.saturating_sub(FORGOTTEN_NS));
        }
        for _ in 0..most {
            match self.windows.earliest() {
                Some((due_ns, key)) if due_ns <= now_ns && out.size_bytes < max_bytes => {
                    self.windows.expire(key, now_ns, &mut out)
                }
                _ => break,
            }
        }
        self.finish(out)
    }

    pub fn shrink(&mut self, max_bytes: usize) -> Output {
        let mut out = Output::default();
        self.make_room(max_bytes, 0, &mut out);
        self.finish(out)
    }

    pub fn drain(&mut self, most: usize, max_bytes: usize) -> Output {
        let mut out = Output::default();
        self.end_events(i64::MAX, 0, &mut out);
        for _ in 0..most {
            let Some((_, key)) = self.windows.earliest().filter(|_| out.size_bytes < max_bytes) else { break };
            self.windows.close(key, &mut out);
        }
        self.finish(out)
    }

    pub fn top(&self, count: usize) -> Vec<(u64, &Held)> {
        let windows = self.windows.by_key.iter();
        let mut held: Vec<_> =
            windows.filter_map(|(key, each)| Some((each.total, key, each.sample().first()?))).collect();
        held.sort_unstable_by_key(|&(total, key, _)| Reverse((total, key)));
        held.into_iter().take(count).map(|(total, _, sample)| (total, sample)).collect()
    }

    pub fn take_tallies(&mut self) -> Vec<(Vec<u8>, usize, Vec<usize>)> {
        let mut tallies = Vec::new();
        for source in self.sources.values_mut().map(Box::as_mut).chain([&mut self.others]) {
            let (received, sent) = (std::mem::take(&mut source.received_bytes), std::mem::take(&mut source.sent_bytes));
            if received > 0 || sent.iter().any(|&bytes| bytes > 0) {
                tallies.push((source.name.clone().unwrap_or_default(), received, sent.to_vec()));
            }
        }
        tallies.sort_unstable();
        tallies
    }

    pub fn name_of(&self, record: &Record) -> Vec<u8> {
        name_of(record, &self.spec.source_names, &self.hidden)
    }

    pub fn hide(&mut self, names: Vec<Vec<u8>>) {
        self.hidden = names;
        self.windows.forget_values();
        for source in self.sources.values_mut() {
            source.name = None;
            source.forget_examples();
        }
    }

    fn end_events(&mut self, idle_since_ns: i64, now_ns: i64, out: &mut Output) {
        let mut busy: Vec<_> = self.sources.iter_mut().filter(|(_, source)| source.event.lines > 0).collect();
        busy.sort_unstable_by_key(|(key, source)| (source.touched_ns, **key));
        self.sweep_ns = None;
        for (&key, source) in busy {
            self.holding.subtract(source);
            source.end_events(idle_since_ns, |event| {
                self.changed_sources.note(key);
                event.end(&mut self.windows, &mut self.requests, event.touched_ns, out)
            });
            self.holding.add(source);
            if source.event.lines > 0 {
                self.sweep_ns = Some(now_ns.saturating_add(self.spec.idle_ns / 4 + 1));
            }
        }
    }

    fn forget_sources(&mut self, idle_since_ns: i64) {
        for (_, source) in
            self.sources.extract_if(|_, source| source.event.lines == 0 && source.touched_ns <= idle_since_ns)
        {
            self.holding.subtract(&source);
            self.others.received_bytes += source.received_bytes;
            self.others.sent_bytes.iter_mut().zip(source.sent_bytes).for_each(|(total, bytes)| *total += bytes);
        }
        shrink_if_sparse(&mut self.sources);
    }

    /// The lines that are kept for requests go first, down to a quarter. Then the largest table gives way.
    #[inline]
    fn make_room(&mut self, max_bytes: usize, now_ns: i64, out: &mut Output) {
        while self.size_bytes() > max_bytes || (self.spec.max_count != 0 && self.patterns() > self.spec.max_count) {
            let (learned, windows) = (self.learner.size_bytes(), self.windows.size_bytes());
            let (sources, is_large) = (self.sources_bytes(), self.size_bytes() > max_bytes);
            if is_large && 4 * self.requests.size_bytes() > self.size_bytes() {
                self.requests.forget_oldest(true);
            } else if is_large && learned > windows.max(sources) {
                self.learner.forget_older_half();
            } else if let Some((_, key)) = self.windows.earliest().filter(|_| !is_large || windows >= sources) {
                self.evictions += 1;
                self.windows.close(key, out);
            } else {
                self.end_events(i64::MAX, now_ns, out);
                self.forget_sources(i64::MAX);
            }
        }
    }

    fn finish(&mut self, mut out: Output) -> Output {
        for (key, reason, size_bytes) in out.released.drain(..) {
            let source = self.sources.get_mut(&key).map_or(&mut self.others, Box::as_mut);
            source.sent_bytes[reason as usize] += size_bytes;
        }
        out
    }
}

/// The parts of a condenser that one record of one source changes.
struct Judge<'a> {
    spec: &'a CondenseSpec,
    learner: &'a mut Learner,
    windows: &'a mut Windows,
    requests: &'a mut Requests,
    finding: &'a mut Finding,
    /// Whether `finding` is about this record.
    is_read: bool,
    source: &'a mut Source,
    out: &'a mut Output,
}

impl Judge<'_> {
    /// The learner reads each line at most once.
    #[inline]
    fn read(&mut self, arrival: &Arrival, words_may_vary: bool) {
        if !std::mem::replace(&mut self.is_read, true) {
            self.learner.read(arrival.line, arrival.time_ns.div_euclid(MINUTE_NS), words_may_vary, self.finding);
        }
    }

    /// The recognizer's step, with any guess checked.
    #[inline]
    fn step(&mut self, recognizer: &Recognizer, arrival: &Arrival, text: &[u8]) -> (Action, usize, usize) {
        let (line, event) = (arrival.line, &self.source.event);
        if line.message.is_none() {
            return (Action::Open, BETWEEN_EVENTS, 0);
        } else if event.is_unfinished {
            return (Action::Join, event.state, 0);
        }
        let (mut action, mut state, mut end) = recognizer.step(event.state, text);
        let is_blank = text.iter().all(|byte| matches!(byte, b' ' | b'\t'));
        if is_blank && action == Action::Join {
            action = Action::Pend;
        }
        if action >= Action::Pend && !self.takes_doubtful(action, arrival, is_blank) {
            (action, state, end) = recognizer.step(BETWEEN_EVENTS, text);
        }
        if action == Action::Open && line.is_trouble {
            (_, state, _) = recognizer.step(ABOUT_TROUBLE, text);
        }
        if state != BETWEEN_EVENTS && text.contains(&b'\n') {
            state = BETWEEN_EVENTS;
        }
        (action, state, end)
    }

    fn takes_doubtful(&mut self, action: Action, arrival: &Arrival, is_blank: bool) -> bool {
        let (line, source) = (arrival.line, &self.source);
        if source.event.doubtful >= traces::MOST_DOUBTFUL || (is_blank && !traces::is_blank_of(&source.event, line)) {
            return false;
        } else if action == Action::Pend {
            return true;
        } else if !traces::may_guess(action, &source.event, line, arrival.written_ns, source.burst) {
            return false;
        }
        self.read(arrival, true);
        !self.windows.by_key.contains_key(&key_of(line, arrival.group, self.finding.pattern))
    }

    #[inline]
    fn begin_event(&mut self, arrival: &Arrival) {
        self.read(arrival, true);
        let Self { spec, windows, requests, finding, source, out, .. } = self;
        let &Arrival { line, group, time_ns, now_ns, .. } = arrival;
        source.event.end(windows, requests, now_ns, out);
        let minute = time_ns.div_euclid(MINUTE_NS);
        let is_slow = finding.duration.is_some_and(|each| source.durations.is_unusual(each, Measure::Duration, minute));
        let is_longest = is_slow && finding.duration.is_some_and(|each| source.longest.admits(each, minute));
        let is_unusual = spec.outliers > 0 && (finding.is_unusual || (is_slow && !finding.is_duration_judged));
        let key = key_of(line, group, finding.pattern.wrapping_add(is_unusual.into()));
        let event = &mut source.event;
        (event.key, event.id) = (key, key);
        (event.source, event.is_trouble) = (line.source, line.is_trouble || line.is_error());
        (event.time_ns, event.span_ns) = (time_ns, (time_ns, time_ns));
        event.is_familiar = finding.is_familiar && !(finding.is_rare || is_unusual);
        (event.stratum, event.lines) = (0, 1);
        (event.is_severe, event.is_error) = (line.is_severe, line.is_error() || (line.has_frames && line.is_trouble));
        event.is_blank = line.message.is_none_or(<[u8]>::is_empty);
        let is_error = event.is_error;
        if !arrival.may_drop {
            source.event.reason = Reason::Exempt;
            return;
        }
        let is_repeat = windows.observe(event, now_ns, out);
        let most_outliers = spec.outliers.saturating_mul(if is_longest { 2 } else { is_unusual.into() });
        source.event.reason = if passes_as_error(spec, source, is_error, line.is_trouble, minute) {
            Reason::Error
        } else if most_outliers > 0 && !is_error && source.allows(Reason::Outlier, most_outliers, minute) {
            Reason::Outlier
        } else if finding.is_rare {
            Reason::Rare
        } else if !is_repeat {
            Reason::First
        } else {
            source.event.stratum = stratum_of(finding.duration);
            if spec.summary && spec.values > 0 {
                source.event.examples.take_from(line, &finding.variables);
            }
            Reason::Summary
        };
    }

    /// A line of a kept request passes. An error or an outlier that passes has its request kept.
    #[inline]
    fn follow_request(&mut self, arrival: &Arrival) {
        let Self { spec, requests, source, out, .. } = self;
        let &Arrival { line, time_ns, now_ns, .. } = arrival;
        if source.event.trace == 0 {
            let Some(id) = line.trace_id_by(&spec.trace_names) else { return };
            source.event.trace = id.bits;
            if let Some(reason) = requests.note(id, now_ns).filter(|_| source.event.reason == Reason::Summary) {
                source.event.pass(reason, out);
            }
        }
        let has_failed = matches!(source.event.reason, Reason::Error | Reason::Outlier)
            || (line.is_error() && source.event.reason != Reason::Summary);
        let most = Some(spec.errors.saturating_add(spec.outliers)).filter(|&most| most > 0).unwrap_or(100);
        let (trace, minute) = (source.event.trace, time_ns.div_euclid(MINUTE_NS));
        if has_failed && requests.may_keep(trace) && source.allows(Reason::Request, most, minute) {
            requests.keep(trace, out);
        }
    }

    /// `matched` is the part of the line that showed the action.
    fn continue_event(&mut self, arrival: &Arrival, action: Action, matched: &[u8]) {
        let &Arrival { line, time_ns, .. } = arrival;
        let part = match action {
            Action::Frame => xxh3_64(matched),
            Action::Dump | Action::Pend => line.literal,
            _ => {
                self.read(arrival, false);
                self.finding.pattern
            }
        };
        let event = &mut self.source.event;
        event.doubtful = if action >= Action::Pend { event.doubtful + 1 } else { 0 };
        event.lines += 1;
        event.key = mix(mix(event.key).wrapping_add(part));
        event.is_trouble |= line.is_trouble;
        event.span_ns = (event.span_ns.0.min(time_ns), event.span_ns.1.max(time_ns));
        event.examples.clear();
        let is_known = event.lines <= LONGEST_TRACE && self.learner.has_seen(event.key);
        let reason = match self.later_reason(arrival, action == Action::Frame) {
            Reason::Summary if !is_known => Reason::First,
            reason => reason,
        };
        self.source.event.pass(reason, self.out);
    }

    /// Why an event passes, now that it has this line too. It uses the allowance for errors only once.
    fn later_reason(&mut self, arrival: &Arrival, is_frame: bool) -> Reason {
        let Self { spec, finding, source, .. } = self;
        let (line, minute, event) = (arrival.line, arrival.time_ns.div_euclid(MINUTE_NS), &mut source.event);
        let turns_error = (is_frame || line.is_error()) && !event.is_error;
        event.is_error |= turns_error;
        event.is_trouble |= turns_error;
        let (reason, is_error) = (event.reason, event.is_error);
        if reason == Reason::Exempt || (reason == Reason::Summary && !arrival.may_drop) {
            Reason::Exempt
        } else if passes_as_error(spec, source, turns_error, line.is_trouble, minute) {
            Reason::Error
        } else if reason != Reason::Summary || !self.is_read {
            reason
        } else if finding.is_unusual && !is_error && source.allows(Reason::Outlier, spec.outliers, minute) {
            Reason::Outlier
        } else if finding.is_rare {
            Reason::Rare
        } else {
            Reason::Summary
        }
    }
}
