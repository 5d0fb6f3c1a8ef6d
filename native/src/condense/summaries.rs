//! The repeats of one pattern since its last summary, and that summary. `summaries.py` describes the fields.

use std::cmp::Reverse;

use super::hashes::mix;
use super::line::{Line, Span, append};
use super::profiles::Variable;
use super::scale::bucket_of;
use super::scan::is_digits;
use super::words::{Class, Measure};
use crate::records::held::Held;
use crate::records::memory::allocated;
use crate::values::times::rfc3339;
use crate::values::walk::{self, Kind};

pub const SUMMARY_BYTES: usize = 110;
const MOST_VALUE_BYTES: usize = 600;
const LONGEST_VALUE: usize = 80;
const LONGEST_LABEL: usize = 32;
const MOST_LISTS: usize = 16;
const MOST_STRATA: usize = 16;
const MORE: &[u8] = "…".as_bytes();
/// A list itself, its label and its extremes.
const LIST_BYTES: usize = 2 * size_of::<Values>() + 3 * 48;

pub fn held_bytes(records: &[Held]) -> usize {
    records.iter().map(|held| held.size_bytes() + 2 * size_of::<Held>()).sum()
}

pub fn stratum_of(duration: Option<f64>) -> u32 {
    bucket_of(duration.unwrap_or(0.0)) / 2
}

struct Example {
    position: u32,
    label: Span,
    text: Span,
    quantity: Option<f64>,
    is_whole_number: bool,
    may_be_id: bool,
}

/// The variables of one line that a summary may list: no ids, and nothing that a later rule hides.
#[derive(Default)]
pub struct Examples {
    examples: Vec<Example>,
    texts: Vec<u8>,
}

impl Examples {
    #[inline]
    pub fn size_bytes(&self) -> usize {
        self.examples.capacity() * size_of::<Example>() + self.texts.capacity()
    }

    pub fn clear(&mut self) {
        self.examples.clear();
        self.texts.clear();
    }

    pub fn take_from(&mut self, line: &Line, variables: &[Variable]) {
        for variable in variables {
            let token = &line.tokens[variable.token];
            let text = line.text(token.text);
            if token.is_id || token.is_hidden || (variable.is_open && token.quantity.is_none()) {
                continue;
            }
            if text.len() <= LONGEST_VALUE {
                let example = Example {
                    position: variable.position,
                    label: append(&mut self.texts, line.ahead(token.label), token.label.len().min(LONGEST_LABEL)),
                    text: append(&mut self.texts, line.ahead(token.text), text.len()),
                    quantity: token.quantity,
                    is_whole_number: token.measure == Measure::Plain && is_digits(text, LONGEST_VALUE),
                    may_be_id: token.piece.class == Class::Number || token.piece.is_respelled,
                };
                self.examples.push(example);
            }
        }
    }
}

#[derive(Default)]
struct Values {
    position: u32,
    label: Vec<u8>,
    extremes: Option<[(f64, Vec<u8>); 2]>,
    has_fallen: bool,
    counts: Vec<(Vec<u8>, u64)>,
    must_repeat: bool,
    has_more: bool,
}

impl Values {
    fn size_bytes(&self) -> usize {
        LIST_BYTES + self.counts.capacity() * (size_of::<(Vec<u8>, u64)>() + allocated(LONGEST_VALUE / 2))
    }

    fn add(&mut self, example: &Example, text: &[u8], most: usize) {
        if let Some(quantity) = example.quantity {
            self.has_fallen |= !example.is_whole_number;
            let Some([low, high]) = &mut self.extremes else {
                self.extremes = Some([(quantity, text.into()), (quantity, text.into())]);
                return;
            };
            self.has_fallen |= quantity <= high.0;
            if quantity < low.0 || quantity > high.0 {
                let extreme = if quantity < low.0 { low } else { high };
                extreme.0 = quantity;
                text.clone_into(&mut extreme.1);
            }
        } else if let Some((_, count)) = self.counts.iter_mut().find(|(known, _)| known == text) {
            *count += 1;
            self.must_repeat |= example.may_be_id;
        } else if self.counts.len() < 4 * most {
            self.counts.push((text.into(), 1));
            self.must_repeat |= example.may_be_id;
        } else {
            self.counts.retain(|(_, count)| *count > 1);
            self.counts.iter_mut().for_each(|(_, count)| *count -= 1);
            (self.must_repeat, self.has_more) = (true, true);
        }
    }

    fn listed(&self, most: usize) -> Vec<&[u8]> {
        if let Some([low, high]) = &self.extremes {
            return if low.0 < high.0 && self.has_fallen { vec![&low.1, MORE, &high.1] } else { Vec::new() };
        }
        let mut ranked: Vec<_> = self.counts.iter().filter(|(_, count)| *count > self.must_repeat.into()).collect();
        ranked.sort_by_key(|(_, count)| Reverse(*count));
        let mut texts: Vec<&[u8]> = ranked.into_iter().take(most).map(|(text, _)| &text[..]).collect();
        if !texts.is_empty() && (self.has_more || texts.len() < self.counts.len()) {
            texts.push(MORE);
        }
        texts
    }
}

struct Stratum {
    number: u32,
    count: u64,
    sample: Vec<Held>,
}

#[derive(Default)]
pub struct Repeats {
    pub count: u64,
    pub stored: u64,
    pub first_ns: i64,
    pub last_ns: i64,
    pub events_bytes: usize,
    largest_bytes: usize,
    pub is_summarized: bool,
    /// Every event, until a summary would be smaller.
    pub originals: Vec<Held>,
    /// In order of their numbers.
    strata: Vec<Stratum>,
    values: Vec<Values>,
    pub size_bytes: usize,
}

impl Repeats {
    /// It may take the event's records, and leave others in their place.
    pub fn add(&mut self, event: &mut Vec<Held>, (first_ns, last_ns): (i64, i64), stratum: u32, seed: u64) {
        self.first_ns = if self.count > 0 { self.first_ns.min(first_ns) } else { first_ns };
        self.last_ns = if self.count > 0 { self.last_ns.max(last_ns) } else { last_ns };
        self.count += 1;
        let size_bytes = event.iter().map(|held| held.body().len()).sum();
        self.events_bytes += size_bytes;
        self.largest_bytes = self.largest_bytes.max(size_bytes);
        if self.events_bytes - self.largest_bytes >= SUMMARY_BYTES * event.len() {
            self.is_summarized = true;
            self.size_bytes -= held_bytes(&std::mem::take(&mut self.originals));
        } else if !self.is_summarized {
            self.size_bytes += held_bytes(event);
            self.originals.extend_from_slice(event);
        }
        let at = self.stratum(stratum);
        let own = &mut self.strata[at];
        own.count += 1;
        if (mix(seed.wrapping_add(self.count)) >> 32).is_multiple_of(own.count) {
            self.size_bytes = self.size_bytes + held_bytes(event) - held_bytes(&own.sample);
            std::mem::swap(&mut own.sample, event);
        }
    }

    fn stratum(&mut self, number: u32) -> usize {
        match self.strata.binary_search_by_key(&number, |stratum| stratum.number) {
            Ok(at) => at,
            Err(at) if self.strata.len() >= MOST_STRATA => {
                (0..MOST_STRATA).min_by_key(|&other| self.strata[other].number.abs_diff(number)).unwrap_or(at)
            }
            Err(at) => {
                self.size_bytes += 2 * size_of::<Stratum>() + allocated(4 * size_of::<Held>());
                self.strata.insert(at, Stratum { number, count: 0, sample: Vec::new() });
                at
            }
        }
    }

    pub fn add_values(&mut self, examples: &Examples, most: usize) {
        for example in &examples.examples {
            let at = self.values.iter().position(|each| each.position == example.position).unwrap_or(self.values.len());
            if at == self.values.len() && at < MOST_LISTS {
                let label = example.label.of(&examples.texts).into();
                self.values.push(Values { position: example.position, label, ..Values::default() });
                self.size_bytes += LIST_BYTES;
            }
            if let Some(values) = self.values.get_mut(at) {
                self.size_bytes -= values.size_bytes();
                values.add(example, example.text.of(&examples.texts), most);
                self.size_bytes += values.size_bytes();
            }
        }
    }

    pub fn forget_values(&mut self) {
        self.size_bytes -= std::mem::take(&mut self.values).iter().map(Values::size_bytes).sum::<usize>();
    }

    /// `draw` is spread evenly over 64 bits.
    pub fn sample(&self, draw: u64) -> &[Held] {
        let mut rank = ((u128::from(draw) * u128::from(self.count)) >> 64) as u64;
        for stratum in &self.strata {
            if rank < stratum.count {
                return &stratum.sample;
            }
            rank -= stratum.count;
        }
        &[]
    }

    /// The `dedup` field of a record that stands for `weight` lines of each event.
    pub fn summary(&self, pattern_id: u64, lines: usize, most_values: usize, weight: u64) -> Vec<u8> {
        let (mut out, values) = (Vec::with_capacity(2 * SUMMARY_BYTES), self.listed(lines, most_values));
        walk::put_header(&mut out, Kind::Map, 5);
        walk::put_text(&mut out, b"count");
        walk::put_int(&mut out, (self.count * weight).into());
        let (first, last) = (rfc3339(self.first_ns, true), rfc3339(self.last_ns, true));
        let id = format!("{:012x}", pattern_id >> 16);
        for text in [b"first", &first[..], b"last", &last, b"id", id.as_bytes(), b"values"] {
            walk::put_text(&mut out, text);
        }
        walk::put_header(&mut out, Kind::Array, values.len());
        values.iter().for_each(|value| walk::put_text(&mut out, value.as_bytes()));
        out
    }

    fn listed(&self, lines: usize, most_values: usize) -> Vec<String> {
        let saved_bytes = ((self.events_bytes - self.largest_bytes) / lines.max(1)).saturating_sub(SUMMARY_BYTES);
        let (mut room, mut listed) = ((saved_bytes / 4).min(MOST_VALUE_BYTES), Vec::<String>::new());
        for values in &self.values {
            let texts = values.listed(most_values);
            let separator: &[u8] = if values.label.is_empty() { b"" } else { b": " };
            let text = [&values.label, separator, &texts.join(&b' ')].concat();
            let decoded = String::from_utf8_lossy(&text);
            if texts.len() > 1 && text.len() + 3 <= room && !listed.iter().any(|each| *each == decoded) {
                room -= text.len() + 3;
                listed.push(decoded.into());
            }
        }
        listed
    }
}
