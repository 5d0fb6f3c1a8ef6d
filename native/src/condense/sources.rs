//! What `condense` keeps for each source. `sources.py` describes the fields.

use std::collections::VecDeque;

use super::requests::Requests;
use super::scale::{Longest, Scale, is_new_minute};
use super::summaries::held_bytes;
use super::traces::MOST_WRITERS;
use super::windows::{Event, Output, REASONS, Reason, Windows};
use crate::records::memory::allocated;
use crate::text::recognizer::BETWEEN_EVENTS;
use crate::types::{Path, Record, Step};
use crate::values::{paths, walk};

const LONGEST_NAME: usize = 100;

pub fn name_of(record: &Record, names: &[Path], hidden: &[Vec<u8>]) -> Vec<u8> {
    let is_hidden = |step: &Step| matches!(step, Step::Key(key) if hidden.iter().any(|each| each[..] == key[..]));
    let name_at = |path: &Path| Some(walk::text(&paths::read(record, path)?).filter(|name| !name.is_empty())?.to_vec());
    let found = names.iter().filter(|path| !path.iter().any(is_hidden)).find_map(name_at);
    let mut name = found.unwrap_or_else(|| record.origin.tag.to_vec());
    name.truncate(LONGEST_NAME);
    name.shrink_to_fit();
    name
}

#[derive(Default)]
pub struct Source {
    pub name: Option<Vec<u8>>,
    pub received_bytes: usize,
    pub sent_bytes: [usize; REASONS],
    pub touched_ns: i64,
    /// That of the latest writer. If it has ended, there are no others.
    pub event: Box<Event>,
    /// Those of other writers, the latest last, with their size and how many are held.
    parked: VecDeque<Box<Event>>,
    parked_bytes: usize,
    parked_held: usize,
    pub written_ns: Option<i64>,
    pub burst: usize,
    minute: i64,
    passed: [u32; REASONS],
    pub durations: Scale,
    pub longest: Longest,
}

impl Source {
    #[inline]
    pub fn size_bytes(&self) -> usize {
        let events = self.event.size_bytes() + self.parked_bytes + self.parked.capacity() * size_of::<Box<Event>>();
        allocated(size_of::<Self>()) + 160 + LONGEST_NAME + self.durations.size_bytes() + events
    }

    #[inline]
    pub fn is_holding(&self) -> bool {
        !self.event.held.is_empty() || self.parked_held > 0
    }

    pub fn events(&self) -> impl Iterator<Item = &Event> {
        self.parked.iter().chain([&self.event]).map(Box::as_ref)
    }

    pub fn forget_examples(&mut self) {
        self.parked.iter_mut().chain([&mut self.event]).for_each(|event| event.examples.clear());
    }

    /// Make `event` the one that this writer may continue, or else an ended one.
    #[inline]
    pub fn turn_to(&mut self, writer: &[u8], mut end: impl FnMut(&mut Event)) {
        if self.event.lines == 0 || writer.is_empty() || self.event.is_by(writer) {
            return;
        }
        let own = match self.parked.iter().rposition(|event| event.is_by(writer)) {
            Some(index) => self.unpark(index),
            None if self.parked.len() + 1 < MOST_WRITERS => Box::default(),
            None => {
                let mut oldest = self.unpark(0);
                end(&mut oldest);
                oldest
            }
        };
        let other = std::mem::replace(&mut self.event, own);
        self.parked_bytes += other.size_bytes();
        self.parked_held += usize::from(!other.held.is_empty());
        self.parked.push_back(other);
    }

    fn unpark(&mut self, index: usize) -> Box<Event> {
        let event = self.parked.remove(index).unwrap_or_default();
        self.parked_bytes -= event.size_bytes();
        self.parked_held -= usize::from(!event.held.is_empty());
        event
    }

    pub fn end_events(&mut self, idle_since_ns: i64, mut end: impl FnMut(&mut Event)) {
        while self.parked.front().is_some_and(|event| event.touched_ns <= idle_since_ns) {
            end(&mut self.unpark(0));
        }
        if self.parked.is_empty() && self.event.touched_ns <= idle_since_ns {
            end(&mut self.event);
        }
    }

    /// Use some of an allowance.
    pub fn allows(&mut self, reason: Reason, most: u32, minute: i64) -> bool {
        if is_new_minute(minute, self.minute) {
            (self.minute, self.passed) = (minute, [0; REASONS]);
        }
        let allows = self.passed[reason as usize] < most;
        self.passed[reason as usize] += u32::from(allows);
        allows
    }
}

impl Event {
    /// Names mostly differ in a pid at their end, so it looks there first.
    #[inline]
    fn is_by(&self, writer: &[u8]) -> bool {
        let last = writer.len().saturating_sub(2);
        self.writer.get(last) == writer.get(last) && self.writer.starts_with(writer)
    }

    #[inline]
    fn size_bytes(&self) -> usize {
        allocated(size_of::<Self>()) + held_bytes(&self.held) + self.examples.size_bytes() + self.writer.capacity()
    }

    /// Unless the reason is `Summary`, the lines that were held leave.
    pub fn pass(&mut self, reason: Reason, out: &mut Output) {
        self.reason = reason;
        if reason != Reason::Summary {
            out.release(&self.held, self.source, reason, None);
            self.held.clear();
        }
    }

    #[inline]
    pub fn end(&mut self, windows: &mut Windows, requests: &mut Requests, now_ns: i64, out: &mut Output) {
        if self.lines > 1 && !windows.observe(self, now_ns, out) {
            self.pass(Reason::First, out);
        } else if !self.held.is_empty()
            && self.trace != 0
            && let Some(reason) = requests.drop(self, now_ns)
        {
            self.pass(reason, out);
        }
        if !self.held.is_empty() {
            windows.count(self, now_ns, out);
        } else if self.lines > 1 {
            windows.note_passed(self);
        }
        self.held.clear();
        self.held.shrink_to(4);
        self.examples.clear();
        (self.lines, self.trace, self.doubtful) = (0, 0, 0);
        (self.state, self.is_unfinished, self.is_split) = (BETWEEN_EVENTS, false, false);
    }
}
