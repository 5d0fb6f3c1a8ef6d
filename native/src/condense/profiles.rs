//! What one pattern's lines have had at each position that varies. `profiles.py` describes the fields.

use super::hashes::term;
use super::line::{Line, Token};
use super::scale::{ENOUGH_VALUES, Scale, is_new_minute};
use super::words::{Class, Measure, hash};
use crate::records::memory::allocated;

const STEADY_AFTER: usize = 50;
const LINES_PER_VALUE: usize = 10;
const MOST_VALUES: usize = 512;
const MOST_NUMBERS: usize = 16;
const FEW_VALUES: usize = 4;
const COMMON_VALUES: usize = 32;
const HALVED_AT: u32 = 1024;
const SPLIT_LINES: u32 = 12;
const SECOND_SPLIT_LINES: f64 = 60.0;
const MOST_POSITIONS: usize = 48;

#[derive(Clone, Copy, Default)]
pub struct Variable {
    pub position: u32,
    /// Its index in the line.
    pub token: usize,
    pub is_wildcard: bool,
    pub value: u32,
    pub share: f64,
    pub is_among_many: bool,
    pub is_open: bool,
}

#[derive(Default)]
pub struct Finding {
    pub pattern: u64,
    pub variables: Vec<Variable>,
    pub is_familiar: bool,
    pub is_rare: bool,
    pub is_unusual: bool,
    pub duration: Option<f64>,
    pub is_duration_judged: bool,
}

impl Finding {
    pub fn clear(&mut self, pattern: u64) {
        self.variables.clear();
        *self = Self { pattern, variables: std::mem::take(&mut self.variables), ..Self::default() };
    }

    /// Give a frequent value a pattern of its own: a path before a word, and a word before an address.
    #[inline]
    pub fn add_frequent_values(&mut self, line: &Line, lines_a_minute: u32) -> bool {
        if lines_a_minute < SPLIT_LINES || !self.variables.iter().any(|variable| variable.share > 0.0) {
            return false;
        }
        let rank_of = |variable: &Variable| {
            let token = &line.tokens[variable.token];
            if line.text(token.text).starts_with(b"/") { 0 } else { 1 + u8::from(token.piece.class == Class::Number) }
        };
        let (mut lines, mut is_first) = (f64::from(lines_a_minute), true);
        for rank in 0..3 {
            for variable in self.variables.iter().filter(|each| each.share > 0.0 && rank_of(each) == rank) {
                if is_first || variable.is_among_many || lines * variable.share >= SECOND_SPLIT_LINES {
                    self.pattern = with_value(self.pattern, variable);
                    lines *= variable.share;
                }
                is_first = false;
            }
        }
        true
    }
}

fn with_value(pattern: u64, variable: &Variable) -> u64 {
    term(variable.position.into(), pattern.wrapping_add(variable.value.into()))
}

#[derive(Clone, Copy, PartialEq)]
enum State {
    Usual,
    Frequent,
    Apart,
}

#[derive(Clone, Copy)]
struct Entry {
    value: u32,
    count: u16,
    state: State,
}

#[derive(Default)]
struct Position {
    number: u32,
    /// In order of their values.
    values: Vec<Entry>,
    recent: u32,
    first: u32,
    is_open: bool,
    scale: Option<Box<Scale>>,
}

impl Position {
    /// Returns whether the value is rare, and whether it makes a pattern of its own.
    fn count(&mut self, variable: &mut Variable, token: &Token, lines: usize) -> (bool, bool) {
        let (is_amount, is_number) = (token.quantity.is_some(), token.piece.class == Class::Number);
        let value = variable.value;
        let is_steady = !self.is_open && lines >= STEADY_AFTER.max(LINES_PER_VALUE * self.values.len());
        let found = self.values.binary_search_by_key(&value, |entry| entry.value);
        if let Err(at) = found {
            if !self.make_room(is_amount, lines) {
                return (false, false);
            }
            self.first = if self.values.is_empty() { value } else { self.first };
            self.values
                .insert(at, Entry { value, count: 0, state: if is_steady { State::Apart } else { State::Usual } });
        }
        let (Ok(at) | Err(at)) = found;
        let distinct = self.values.len();
        let entry = &mut self.values[at];
        entry.count += 1;
        self.recent += 1;
        if is_steady && is_number && distinct <= FEW_VALUES && value != self.first {
            entry.state = State::Apart;
        }
        let (count, is_among_many) = (u32::from(entry.count), self.is_open || distinct > 20);
        if !(is_amount || token.is_id) && entry.state != State::Apart && (distinct > 1 || self.is_open) {
            if count >= (if is_among_many || is_number { 10 } else { 3 }) && 25 * count >= self.recent {
                entry.state = State::Frequent;
            } else if 40 * count < self.recent {
                entry.state = State::Usual;
            }
        }
        if entry.state == State::Frequent {
            variable.share = f64::from(count) / f64::from(self.recent);
        }
        variable.is_among_many = is_among_many && count >= 20;
        let is_apart = entry.state == State::Apart;
        if self.recent >= HALVED_AT {
            self.halve();
        }
        (found.is_err() && is_steady, is_apart)
    }

    /// For a new value. Among ids it is the algorithm of Misra and Gries, which keeps the frequent ones.
    fn make_room(&mut self, is_amount: bool, lines: usize) -> bool {
        let count = self.values.len();
        let are_all_new = count >= 64 && count + 1 >= lines;
        if !self.is_open && (count >= if is_amount { MOST_NUMBERS } else { MOST_VALUES } || are_all_new) {
            self.is_open = true;
            self.values.retain(|entry| entry.state == State::Frequent);
            self.values.shrink_to_fit();
            return false;
        }
        if self.is_open && count >= COMMON_VALUES {
            self.values.retain(|entry| entry.count > 1);
            self.values.iter_mut().for_each(|entry| entry.count -= 1);
            self.recent += 1;
            return false;
        }
        true
    }

    fn halve(&mut self) {
        self.recent /= 2;
        let has_many = self.values.len() > MOST_NUMBERS;
        for entry in &mut self.values {
            entry.count /= 2;
            if entry.state == State::Apart && has_many {
                entry.state = State::Usual;
            }
        }
    }
}

#[derive(Default)]
pub struct Profile {
    pub lines: u32,
    /// In order of their numbers.
    positions: Vec<Position>,
    minute: i64,
    minute_lines: u32,
    last_minute_lines: u32,
    /// Its size, as its learner last counted it.
    pub counted_bytes: usize,
}

impl Profile {
    #[inline]
    pub fn size_bytes(&self) -> usize {
        let own = |position: &Position| {
            let scale = position.scale.as_ref().map_or(0, |scale| allocated(size_of::<Scale>()) + scale.size_bytes());
            allocated(position.values.capacity() * size_of::<Entry>()) + scale
        };
        allocated(self.positions.capacity() * size_of::<Position>()) + self.positions.iter().map(own).sum::<usize>()
    }

    pub fn lines_a_minute(&self) -> u32 {
        self.minute_lines.max(self.last_minute_lines)
    }

    #[inline]
    pub fn count_line(&mut self, minute: i64) {
        if is_new_minute(minute, self.minute) {
            self.last_minute_lines = if minute == self.minute + 1 { self.minute_lines } else { 0 };
            (self.minute, self.minute_lines) = (minute, 0);
        }
        self.minute_lines = self.minute_lines.saturating_add(1);
        self.lines = self.lines.saturating_add(1);
    }

    /// A line's variables mostly come in order, so it first looks at `next`, and leaves that after the one found.
    #[inline(always)]
    fn position(&mut self, number: u32, next: &mut usize) -> Option<&mut Position> {
        let ahead = self.positions.iter().skip(*next).take(4).position(|position| position.number == number);
        let search = || self.positions.binary_search_by_key(&number, |position| position.number);
        let at = match ahead.map_or_else(search, |ahead| Ok(*next + ahead)) {
            Ok(at) => at,
            Err(_) if self.positions.len() >= MOST_POSITIONS => return None,
            Err(at) => {
                self.positions.insert(at, Position { number, ..Position::default() });
                at
            }
        };
        *next = at + 1;
        Some(&mut self.positions[at])
    }

    pub fn count_values(&mut self, line: &Line, finding: &mut Finding) {
        let (lines, mut next) = (self.lines as usize - 1, 0);
        for variable in &mut finding.variables {
            let token = &line.tokens[variable.token];
            let is_amount = token.quantity.is_some();
            if is_amount && (matches!(token.measure, Measure::Size | Measure::Duration) || token.in_tail) {
                continue;
            }
            let Some(position) = self.position(variable.position, &mut next) else { continue };
            if !(position.is_open && is_amount) {
                let spelling = if variable.is_wildcard { token.piece.spelling } else { hash(line.text(token.text)) };
                variable.value = (spelling >> 32) as u32;
                let (is_rare, is_apart) = position.count(variable, token, lines);
                finding.is_rare |= is_rare;
                if is_apart {
                    finding.pattern = with_value(finding.pattern, variable);
                }
            }
            variable.is_open = position.is_open;
        }
    }

    /// If a second profile has had enough lines, its verdict replaces that of the first.
    pub fn measure(&mut self, line: &Line, finding: &mut Finding, minute: i64) {
        let (mut is_unusual, mut next) = (false, 0);
        for variable in &finding.variables {
            let token = &line.tokens[variable.token];
            let Some(quantity) = token.quantity.filter(|_| !token.is_id) else { continue };
            let Some(position) = self.position(variable.position, &mut next) else { continue };
            let scale = position.scale.get_or_insert_default();
            if token.measure == Measure::Duration {
                finding.duration.get_or_insert(quantity);
                finding.is_duration_judged |= scale.total >= ENOUGH_VALUES;
            }
            is_unusual |= scale.is_unusual(quantity, token.measure, minute);
        }
        finding.is_unusual = is_unusual || (finding.is_unusual && self.lines <= ENOUGH_VALUES);
    }

    pub fn dump(&self) -> Vec<u32> {
        let mut words = vec![self.lines];
        for each in &self.positions {
            words.extend([each.number, each.recent, each.first, each.is_open.into(), each.values.len() as u32]);
            words.extend(
                each.values.iter().flat_map(|entry| [entry.value, 4 * u32::from(entry.count) + entry.state as u32]),
            );
            match &each.scale {
                Some(scale) => scale.dump(&mut words),
                None => words.extend([0; 3]),
            }
        }
        words
    }

    pub fn load(words: &mut impl Iterator<Item = u32>) -> Self {
        fn pairs(words: &mut impl Iterator<Item = u32>) -> Vec<(u32, u32)> {
            let count = words.next().unwrap_or(0);
            (0..count).map_while(|_| words.next().zip(words.next())).collect()
        }
        let mut profile = Self { lines: words.next().unwrap_or(0), ..Self::default() };
        while let [Some(number), Some(recent), Some(first), Some(is_open)] = std::array::from_fn(|_| words.next()) {
            let entry = |(value, word): (u32, u32)| {
                let state = [State::Usual, State::Frequent, State::Apart, State::Usual][word as usize % 4];
                Entry { value, count: (word / 4).min(HALVED_AT) as u16, state }
            };
            let values = pairs(words).into_iter().map(entry).collect();
            let (zeros, negatives) = (words.next().unwrap_or(0), words.next().unwrap_or(0));
            let counts = pairs(words);
            let scale = (!counts.is_empty()).then(|| Box::new(Scale::load(zeros, negatives, &counts)));
            let (recent, is_open) = (recent % HALVED_AT, is_open != 0);
            profile.positions.push(Position { number, values, recent, first, is_open, scale });
        }
        profile
    }
}
