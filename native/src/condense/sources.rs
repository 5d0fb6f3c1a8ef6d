//! What `condense` keeps for each source. `sources.py` describes the fields.

use super::requests::Requests;
use super::scale::{Scale, is_new_minute};
use super::summaries::held_bytes;
use super::traces::State;
use super::windows::{Event, Output, REASONS, Reason, Windows};
use crate::records::memory::allocated;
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
    pub event: Event,
    /// Of that event. It is zero if the event has ended.
    pub lines: usize,
    pub state: State,
    pub reason: Reason,
    minute: i64,
    passed: [u32; REASONS],
    pub durations: Scale,
}

impl Source {
    #[inline]
    pub fn size_bytes(&self) -> usize {
        let event = held_bytes(&self.event.held) + self.event.examples.size_bytes();
        allocated(size_of::<Self>()) + 160 + LONGEST_NAME + self.durations.size_bytes() + event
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

    #[inline]
    pub fn end_event(&mut self, windows: &mut Windows, requests: &mut Requests, now_ns: i64, out: &mut Output) {
        let event = &mut self.event;
        if self.lines > 1 && !windows.observe(event, now_ns, out) {
            out.release(&event.held, event.source, Reason::First, None);
        } else if !event.held.is_empty() {
            match if event.trace == 0 { None } else { requests.drop(event, now_ns) } {
                Some(reason) => out.release(&event.held, event.source, reason, None),
                None => windows.count(event, now_ns, out),
            }
        }
        event.held.clear();
        event.held.shrink_to(4);
        event.examples.clear();
        (self.lines, event.trace) = (0, 0);
    }
}
