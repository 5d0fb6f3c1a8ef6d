//! Learns which words and names vary, and gives each line the hash of its pattern.

use foldhash::HashMap;

use super::tokens::{Line, Token};
use super::words::{Class, ODD, hash};
use crate::records::memory::{allocated, table_bytes};

const LITERAL_VALUES: usize = 3;
const LEAST_WORDS: usize = 3;
const ESTABLISHED_LINES: u32 = 10;
const STEADY_AFTER: u32 = 20;
const STEADY_VALUES: usize = 16;
const LINES_PER_VALUE: u32 = 10;
const WATCHED_POSITIONS: usize = 32;
const LISTED_POSITIONS: usize = 16;
const ANY: u64 = 1;

#[inline(always)]
pub fn mix(value: u64) -> u64 {
    let value = value.wrapping_mul(ODD);
    (value ^ value >> 32).wrapping_mul(ODD)
}

#[inline(always)]
fn term(place: u64, spelling: u64) -> u64 {
    mix(spelling.wrapping_add(place.wrapping_mul(ODD)))
}

/// Up to `N` distinct values.
#[derive(Clone, Copy)]
struct Values<const N: usize> {
    length: u8,
    values: [u32; N],
}

impl<const N: usize> Values<N> {
    const NONE: Self = Self { length: 0, values: [0; N] };

    fn of(values: impl IntoIterator<Item = u32>) -> Self {
        let mut all = Self::NONE;
        values.into_iter().for_each(|value| all.push(value));
        all
    }

    fn get(&self) -> &[u32] {
        &self.values[..self.length.into()]
    }

    fn push(&mut self, value: u32) {
        if let Some(free) = self.values.get_mut(usize::from(self.length)) {
            (*free, self.length) = (value, self.length + 1);
        }
    }
}

type Slot = Values<{ LITERAL_VALUES + 1 }>;

#[derive(Default)]
struct Profile {
    lines: u32,
    positions: Vec<Values<STEADY_VALUES>>,
}

impl Profile {
    fn size_bytes(&self) -> usize {
        allocated(self.positions.capacity() * size_of::<Values<STEADY_VALUES>>())
    }
}

struct Generations<V> {
    half: usize,
    young: HashMap<u64, V>,
    old: HashMap<u64, V>,
}

impl<V> Generations<V> {
    fn new(most: usize) -> Self {
        Self { half: most / 2, young: HashMap::default(), old: HashMap::default() }
    }

    fn size_bytes(&self) -> usize {
        table_bytes(&self.young) + table_bytes(&self.old)
    }

    fn peek(&self, key: u64) -> Option<&V> {
        self.young.get(&key).or_else(|| self.old.get(&key))
    }

    #[inline]
    fn get(&mut self, key: u64, new: impl FnOnce() -> V) -> &mut V {
        self.young.entry(key).or_insert_with(|| self.old.remove(&key).unwrap_or_else(new))
    }

    fn rotate(&mut self) -> HashMap<u64, V> {
        std::mem::replace(&mut self.old, std::mem::take(&mut self.young))
    }

    fn sorted(&self) -> Vec<(&u64, &V)> {
        let mut entries: Vec<_> = self.old.iter().chain(&self.young).collect();
        entries.sort_unstable_by_key(|(key, _)| **key);
        entries
    }
}

/// The tokens that count in a pattern, each with its index and its place. Adjacent numbers count as one.
#[inline(always)]
fn placed(line: &Line) -> impl Iterator<Item = (usize, &Token, u64)> {
    let (mut count, mut after_number) = (0, false);
    line.tokens.iter().enumerate().filter_map(move |(index, token)| {
        let is_number = token.piece.class >= Class::Number;
        let counts = !(std::mem::replace(&mut after_number, is_number) && is_number);
        count += u64::from(counts);
        counts.then_some((index, token, count << 8 | u64::from(token.before)))
    })
}

/// The hash of a line with only its numbers masked.
pub fn literal_hash(line: &Line) -> u64 {
    placed(line).fold(0, |sum, (_, token, place)| {
        sum.wrapping_add(term(place, if token.piece.class >= Class::Number { ANY } else { token.piece.spelling }))
    })
}

pub struct Learner {
    slots: Generations<Slot>,
    profiles: Generations<Profile>,
    profile_bytes: usize,
    /// For the latest line, the index of each token that a summary may list.
    pub variables: Vec<usize>,
    wildcards: Vec<usize>,
}

impl Learner {
    pub fn new(most_slots: usize) -> Self {
        let (slots, profiles) = (Generations::new(most_slots), Generations::new(most_slots / 4));
        Self { slots, profiles, profile_bytes: 0, variables: Vec::new(), wildcards: Vec::new() }
    }

    #[inline]
    pub fn size_bytes(&self) -> usize {
        self.slots.size_bytes() + self.profiles.size_bytes() + self.profile_bytes
    }

    pub fn pattern_of(&mut self, line: &Line, words_may_vary: bool) -> u64 {
        let mut pattern = literal_hash(line);
        self.wildcards.clear();
        if words_may_vary
            && self.profiles.peek(pattern).is_none_or(|known| known.lines < ESTABLISHED_LINES)
            && line.tokens.iter().filter(|token| token.piece.class < Class::Number && token.has_text()).count()
                >= LEAST_WORDS
        {
            pattern = self.generalize(line, pattern);
        }
        pattern = self.add_steady_values(line, pattern);
        self.rotate_if_full();
        pattern
    }

    pub fn has_seen(&mut self, key: u64) -> bool {
        let mut was_known = true;
        self.slots.get(key, || {
            was_known = false;
            Slot::NONE
        });
        self.rotate_if_full();
        was_known
    }

    pub fn forget_older_half(&mut self) {
        self.slots.rotate();
        self.rotate_profiles();
    }

    fn generalize(&mut self, line: &Line, mut pattern: u64) -> u64 {
        let learnable = || placed(line).filter(|(_, token, _)| matches!(token.piece.class, Class::Word | Class::Name));
        let swap = |token: &Token, place| term(place, ANY).wrapping_sub(term(place, token.piece.spelling));
        let names = learnable().filter(|(_, token, _)| token.piece.class == Class::Name);
        let skeleton = names.fold(pattern, |sum, (_, token, place)| sum.wrapping_add(swap(token, place)));
        for (index, token, place) in learnable() {
            let (swap, value) = (swap(token, place), (token.piece.spelling >> 32) as u32);
            let without = if token.piece.class == Class::Word { skeleton.wrapping_add(swap) } else { skeleton };
            let slot = self.slots.get(term(place, without), || Slot::NONE);
            if !slot.get().contains(&value) {
                slot.push(value);
            }
            if slot.get().len() > LITERAL_VALUES {
                pattern = pattern.wrapping_add(swap);
                self.wildcards.push(index);
            }
        }
        pattern
    }

    /// It also lists the line's variables.
    fn add_steady_values(&mut self, line: &Line, mut pattern: u64) -> u64 {
        let profile = self.profiles.get(pattern, Profile::default);
        self.profile_bytes -= profile.size_bytes();
        self.variables.clear();
        for (index, Token { piece, .. }) in line.tokens.iter().enumerate() {
            if (piece.class == Class::Number) | (piece.class == Class::Name) & piece.is_respelled {
                self.variables.push(index);
            }
        }
        if !self.wildcards.is_empty() {
            self.variables.extend(&self.wildcards);
            self.variables.sort_unstable();
            self.variables.dedup();
        }
        let variables =
            self.variables.iter().map(|index| (&line.tokens[*index], self.wildcards.binary_search(index).is_ok()));
        let watched = variables.filter(|(token, is_wildcard)| *is_wildcard || token.piece.class == Class::Number);
        for (position, (token, is_wildcard)) in watched.take(WATCHED_POSITIONS).enumerate() {
            let (value_of, may_be_steady) = (|| (hash(line.text(token)) >> 32) as u32, token.steady || is_wildcard);
            if position == profile.positions.len() {
                profile.positions.push(Values::of(may_be_steady.then(value_of)));
            }
            let values = &mut profile.positions[position];
            if values.length > 0 {
                let value = value_of();
                if value != values.values[0]
                    && profile.lines >= STEADY_AFTER.max(LINES_PER_VALUE * u32::from(values.length))
                {
                    pattern = term(position as u64, pattern.wrapping_add(value.into()));
                }
                match values.get().contains(&value) {
                    true => {}
                    false if may_be_steady && values.get().len() < STEADY_VALUES => values.push(value),
                    false => values.length = 0,
                }
            }
        }
        self.variables.retain(|&index| !line.tokens[index].is_hidden);
        self.variables.truncate(LISTED_POSITIONS);
        profile.lines = profile.lines.saturating_add(1);
        self.profile_bytes += profile.size_bytes();
        pattern
    }

    #[inline]
    fn rotate_if_full(&mut self) {
        if self.slots.young.len() >= self.slots.half {
            self.slots.rotate();
        }
        if self.profiles.young.len() >= self.profiles.half {
            self.rotate_profiles();
        }
    }

    fn rotate_profiles(&mut self) {
        self.profile_bytes -= self.profiles.rotate().values().map(Profile::size_bytes).sum::<usize>();
    }

    /// All that it has learned, in the format that `patterns.py` describes.
    pub fn dump(&self) -> Vec<u8> {
        let mut words = Vec::new();
        let mut put = |key: u64, lines: u32, lists: &[&[u32]]| {
            words.extend([key as u32, (key >> 32) as u32, lines, lists.len() as u32]);
            lists.iter().for_each(|values| words.extend([values.len() as u32].iter().chain(*values)));
        };
        self.slots.sorted().into_iter().for_each(|(key, slot)| put(*key, 0, &[slot.get()]));
        for (key, profile) in self.profiles.sorted() {
            put(*key, profile.lines, &profile.positions.iter().map(Values::get).collect::<Vec<_>>());
        }
        words.into_iter().flat_map(u32::to_le_bytes).collect()
    }

    pub fn load(&mut self, saved: &[u8]) {
        let mut words = saved.as_chunks().0.iter().map(|word| u32::from_le_bytes(*word));
        while let [Some(low), Some(high), Some(lines), Some(count)] = std::array::from_fn(|_| words.next()) {
            let read_list = |_| {
                let length = STEADY_VALUES.min(words.next().unwrap_or(0) as usize);
                Values::of((0..length).map(|_| words.next().unwrap_or(0)))
            };
            let positions: Vec<_> = (0..WATCHED_POSITIONS.min(count as usize)).map(read_list).collect();
            let key = u64::from(high) << 32 | u64::from(low);
            if lines == 0 {
                self.slots.old.insert(key, Slot::of(positions.iter().take(1).flat_map(Values::get).copied()));
            } else if self.profiles.peek(key).is_none() {
                self.profile_bytes += self.profiles.old.entry(key).or_insert(Profile { lines, positions }).size_bytes();
            }
        }
    }
}
