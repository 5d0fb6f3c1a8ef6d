//! What `condense` goes by, besides a line's text, to tell whether it continues an event. See `traces.py`.

use super::line::Line;
use super::windows::Event;
use crate::text::recognizer::Action;
use crate::types::{CondenseSpec, Path, Record, Step};
use crate::values::{paths, walk};

pub const MOST_WRITERS: usize = 16;
pub const MOST_DOUBTFUL: usize = 50;
const SECOND: u64 = 1_000_000_000;
const AT_ONCE_NS: u64 = 2 * SECOND / 1000;
const SOON_NS: u64 = SECOND / 4;
const LONGEST_BURST: usize = 8;
const PART_BYTES: usize = 16 << 10;

fn gap_ns(earlier_ns: Option<i64>, written_ns: Option<i64>) -> Option<u64> {
    Some(earlier_ns?.abs_diff(written_ns?))
}

pub fn is_at_once(earlier_ns: Option<i64>, written_ns: Option<i64>) -> bool {
    gap_ns(earlier_ns, written_ns).is_some_and(|gap_ns| gap_ns <= AT_ONCE_NS)
}

/// Whether a line with no text may be part of the event. Some loggers say everything in other fields.
pub fn is_blank_of(event: &Event, line: &Line) -> bool {
    let has_text = !event.is_blank || event.lines > 1;
    has_text && (line.is_severe.is_none() || line.is_severe == event.is_severe) && !line.has_failed
}

pub fn may_guess(action: Action, event: &Event, line: &Line, written_ns: Option<i64>, burst: usize) -> bool {
    let is_coarse = written_ns.is_some_and(|time_ns| time_ns.unsigned_abs().is_multiple_of(SECOND));
    if action == Action::Near {
        let times_tell = !is_coarse && burst < LONGEST_BURST;
        return line.is_severe.is_none() && times_tell && is_at_once(event.written_ns, written_ns);
    }
    let is_soon = gap_ns(event.written_ns, written_ns).unwrap_or(0) <= if is_coarse { SECOND } else { SOON_NS };
    (line.is_severe.is_none() || line.is_severe == event.is_severe) && is_soon
}

/// A bit for the way that a name starts. A name too short to tell may be the start of any flat key.
#[inline]
fn initial(name: &[u8]) -> u64 {
    if let [first, second, ..] = *name { 1 << (first.wrapping_mul(5).wrapping_add(second) % 64) } else { u64::MAX }
}

/// The bits of a record's fields, or all bits if it takes work to find them. They spare most reads of absent fields.
#[inline]
fn initials(record: &Record) -> u64 {
    if record.key_offsets.is_empty() || !record.origin.context.is_empty() {
        return u64::MAX;
    }
    let names = record.key_offsets.iter().map(|&offset| walk::short_text(record.body, offset.into()));
    names.fold(0, |bits, name| bits | name.map_or(u64::MAX, initial))
}

/// `text` is a part of `message`.
#[inline]
pub fn is_unfinished(spec: &CondenseSpec, record: &Record, message: &[u8], text: &[u8]) -> bool {
    let prefix = &message[..text.as_ptr().addr() - message.as_ptr().addr()];
    let initials = initials(record);
    let may_have = |path: &Path| !matches!(&path[..], [Step::Key(key), ..] if initials & initial(key) == 0);
    (message.len() == PART_BYTES && !message.ends_with(b"\n"))
        || prefix.ends_with(b" P ")
        || spec.part_marks.iter().filter(|(path, ..)| may_have(path)).any(|(path, value, longest)| {
            paths::read(record, path).is_some_and(|found| *found == **value) && !(1..message.len()).contains(longest)
        })
}
