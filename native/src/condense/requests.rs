//! Whole requests. It keeps the lines that were lately dropped, by trace id. `requests.py` describes the fields.

use std::collections::VecDeque;

use foldhash::HashMap;

use super::summaries::held_bytes;
use super::trace_ids::TraceId;
use super::windows::{Event, Output, Reason};
use crate::records::held::Held;
use crate::records::memory::{allocated, shrink_if_sparse, table_bytes};
use crate::types::CondenseSpec;

const MOST_LINES: u32 = 1000;
const MOST_GUESSED_LINES: u32 = 20;
const RANDOM_BITS: u64 = (1 << 56) - 1;
const SECOND: i64 = 1_000_000_000;

struct Dropped {
    records: Vec<Held>,
    pattern_id: u64,
    source: u64,
}

#[derive(Default)]
struct Trace {
    reason: Option<Reason>,
    is_sure: bool,
    has_lost: bool,
    lines: u32,
    visits: u32,
    dropped: VecDeque<Dropped>,
}

impl Trace {
    fn is_request(&self) -> bool {
        self.lines <= if self.is_sure { MOST_LINES } else { MOST_GUESSED_LINES }
    }

    fn size_bytes(&self) -> usize {
        allocated(self.dropped.capacity() * size_of::<Dropped>())
    }
}

#[derive(Default)]
pub struct Requests {
    within_ns: i64,
    sample_threshold: u64,
    has_summaries: bool,
    traces: HashMap<u64, Trace>,
    visits: VecDeque<(i64, u64, bool)>,
    short_until_ns: i64,
    dropped_bytes: usize,
    pub incomplete: u64,
}

impl Requests {
    pub fn new(spec: &CondenseSpec) -> Self {
        let &CondenseSpec { within_ns, sample_threshold, summary, .. } = spec;
        Self { within_ns, sample_threshold, has_summaries: summary, ..Self::default() }
    }

    #[inline]
    pub fn size_bytes(&self) -> usize {
        table_bytes(&self.traces) + self.visits.capacity() * size_of::<(i64, u64, bool)>() + self.dropped_bytes
    }

    /// A line has this id. Returns why it passes, if it does.
    pub fn note(&mut self, id: TraceId, now_ns: i64) -> Option<Reason> {
        let trace = self.traces.entry(id.bits).or_insert_with(|| Trace {
            reason: (id.bits & RANDOM_BITS >= self.sample_threshold).then_some(Reason::Sampled),
            has_lost: now_ns < self.short_until_ns,
            ..Trace::default()
        });
        trace.lines = trace.lines.saturating_add(1);
        trace.is_sure |= id.is_sure;
        trace.visits += 1;
        self.visits.push_back((now_ns, id.bits, false));
        trace.reason.filter(|_| trace.is_request())
    }

    pub fn may_keep(&self, bits: u64) -> bool {
        self.traces.get(&bits).is_some_and(|trace| trace.is_request() && trace.reason.is_none())
    }

    /// Send the request's dropped lines, and pass its later ones. A summary counts the first, so they weigh 0.
    pub fn keep(&mut self, bits: u64, out: &mut Output) {
        let Some(trace) = self.traces.get_mut(&bits) else { return };
        trace.reason = Some(Reason::Request);
        self.incomplete += u64::from(trace.has_lost);
        for Dropped { records, pattern_id, source } in trace.dropped.drain(..) {
            self.dropped_bytes -= held_bytes(&records);
            let dedup = [b"\x82\xa5count\x00\xa2id\xac", format!("{:012x}", pattern_id >> 16).as_bytes()].concat();
            out.release(&records, source, Reason::Request, self.has_summaries.then_some(&dedup));
        }
    }

    /// An event is about to be counted. Returns why it must leave instead, if its request has failed meanwhile.
    pub fn drop(&mut self, event: &Event, now_ns: i64) -> Option<Reason> {
        let trace = self.traces.get_mut(&event.trace).filter(|trace| trace.is_request())?;
        if trace.reason.is_none() {
            self.dropped_bytes -= trace.size_bytes();
            trace.dropped.push_back(Dropped {
                records: event.held.clone(),
                pattern_id: event.id,
                source: event.source,
            });
            self.dropped_bytes += trace.size_bytes() + held_bytes(&event.held);
            trace.visits += 1;
            self.visits.push_back((now_ns, event.trace, true));
        }
        trace.reason
    }

    pub fn next_due(&self) -> Option<i64> {
        self.visits.front().map(|(time_ns, ..)| time_ns.saturating_add(self.within_ns).saturating_add(SECOND))
    }

    pub fn expire(&mut self, now_ns: i64) {
        while self.visits.front().is_some_and(|(time_ns, ..)| time_ns.saturating_add(self.within_ns) < now_ns) {
            self.forget_oldest(false);
        }
    }

    pub fn forget_oldest(&mut self, is_early: bool) {
        if let Some((time_ns, bits, has_event)) = self.visits.pop_front()
            && let Some(trace) = self.traces.get_mut(&bits)
        {
            if has_event && let Some(dropped) = trace.dropped.pop_front() {
                self.dropped_bytes -= held_bytes(&dropped.records);
                if is_early {
                    (trace.has_lost, self.short_until_ns) = (true, time_ns.saturating_add(self.within_ns));
                }
            }
            trace.visits -= 1;
            if trace.visits == 0 {
                self.dropped_bytes -= trace.size_bytes();
                self.traces.remove(&bits);
            }
        }
        shrink_if_sparse(&mut self.traces);
        if self.visits.len() * 4 <= self.visits.capacity() {
            self.visits.shrink_to(2 * self.visits.len());
        }
    }
}
