//! Learns which words and names vary, and gives each line the hash of its pattern.

use std::sync::atomic::{AtomicU64, Ordering};

use foldhash::HashMap;

use super::line::{ANY, Learned, Line, Token};
use super::profiles::{Finding, Profile, Variable};
use super::words::{Class, hash};
use crate::records::memory::table_bytes;

const LITERAL_VALUES: usize = 3;
const LOOSE_LITERAL_VALUES: usize = 7;
const LEAST_WORDS: usize = 3;
const ESTABLISHED_LINES: u32 = 10;
const LONGEST_RUN: u32 = 8;
const MOST_VARIABLES: usize = 32;

/// The first distinct values at one position of one skeleton.
#[derive(Clone, Copy, Default)]
struct Slot {
    length: u8,
    values: [u32; LOOSE_LITERAL_VALUES + 1],
}

impl Slot {
    fn get(&self) -> &[u32] {
        &self.values[..self.length.into()]
    }

    fn push(&mut self, value: u32) {
        if let Some(free) = self.values.get_mut(usize::from(self.length)) {
            (*free, self.length) = (value, self.length + 1);
        }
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

/// What making the token a wildcard adds to its pattern's hash.
#[inline(always)]
fn swap(token: &Token) -> u64 {
    token.term(ANY).wrapping_sub(token.term(token.piece.spelling))
}

fn is_learnable(token: &Token) -> bool {
    matches!(token.piece.class, Class::Word | Class::Name) && !token.in_tail
}

/// No two are the same, in any learner.
fn new_version() -> u64 {
    static LAST: AtomicU64 = AtomicU64::new(0);
    LAST.fetch_add(1, Ordering::Relaxed) + 1
}

pub struct Learner {
    slots: Generations<Slot>,
    profiles: Generations<Profile>,
    profile_bytes: usize,
    /// It changes when a slot starts to vary or may be forgotten. Until then, a line that comes again teaches nothing.
    version: u64,
}

impl Learner {
    pub fn new(most_slots: usize) -> Self {
        Self {
            slots: Generations::new(most_slots),
            profiles: Generations::new(most_slots / 4),
            profile_bytes: 0,
            version: new_version(),
        }
    }

    #[inline]
    pub fn size_bytes(&self) -> usize {
        self.slots.size_bytes() + self.profiles.size_bytes() + self.profile_bytes
    }

    /// Learn from a line, and say in `finding` what its pattern is and what is odd about it.
    pub fn read(&mut self, line: &Line, minute: i64, words_may_vary: bool, finding: &mut Finding) {
        let may_learn = words_may_vary
            && line.words >= LEAST_WORDS
            && self.profiles.peek(line.literal).is_none_or(|known| known.lines < ESTABLISHED_LINES);
        let learned = &mut *line.learned.borrow_mut();
        if (learned.version, learned.may_learn) != (self.version, may_learn) {
            self.find_variables(line, may_learn, learned);
        }
        finding.clear(learned.pattern);
        finding.variables.extend_from_slice(&learned.variables);
        let mut lines_a_minute = 0;
        self.with_profile(finding.pattern, minute, |profile| {
            finding.is_familiar = profile.lines > ESTABLISHED_LINES;
            profile.count_values(line, finding);
            profile.measure(line, finding, minute);
            lines_a_minute = profile.lines_a_minute();
        });
        if words_may_vary && finding.add_frequent_values(line, lines_a_minute) {
            self.with_profile(finding.pattern, minute, |profile| profile.measure(line, finding, minute));
        }
        self.rotate_if_full();
    }

    #[inline]
    fn with_profile(&mut self, pattern: u64, minute: i64, change: impl FnOnce(&mut Profile)) {
        let profile = self.profiles.get(pattern, Profile::default);
        profile.count_line(minute);
        change(profile);
        let size_bytes = profile.size_bytes();
        self.profile_bytes =
            self.profile_bytes + size_bytes - std::mem::replace(&mut profile.counted_bytes, size_bytes);
    }

    /// Remember a hash, such as that of the start of a stack trace, and say whether it was known.
    pub fn has_seen(&mut self, key: u64) -> bool {
        let was_known = self.slots.peek(key).is_some();
        self.slots.get(key, Slot::default);
        self.rotate_if_full();
        was_known
    }

    pub fn forget_older_half(&mut self) {
        self.rotate_slots();
        self.rotate_profiles();
    }

    /// A name's slot is the line with all its names left out. A word's slot has that word left out too.
    fn find_variables(&mut self, line: &Line, may_learn: bool, learned: &mut Learned) {
        learned.pattern = line.literal;
        learned.variables.clear();
        let names = line.tokens.iter().filter(|token| may_learn && token.piece.class == Class::Name && !token.in_tail);
        let skeleton = names.map(swap).fold(line.literal, u64::wrapping_add);
        for (index, token) in line.tokens.iter().enumerate() {
            let is_wildcard = may_learn && is_learnable(token) && self.varies(token, skeleton);
            if is_wildcard {
                learned.pattern = learned.pattern.wrapping_add(swap(token));
            }
            let (place, run) = (u32::from(token.place) * LONGEST_RUN, u32::from(token.run));
            let position = match token.piece.class {
                _ if token.in_tail && token.quantity.is_some() && token.has_key => {
                    (hash(line.text(token.label)) >> 32) as u32 | 1 << 31
                }
                _ if token.in_tail => continue,
                class if is_wildcard || (class == Class::Name && token.piece.is_respelled) => place,
                Class::Number if run < LONGEST_RUN => place + run,
                _ => continue,
            };
            if learned.variables.len() < MOST_VARIABLES {
                learned.variables.push(Variable { position, token: index, is_wildcard, ..Variable::default() });
            }
        }
        (learned.version, learned.may_learn) = (self.version, may_learn);
    }

    #[inline]
    fn varies(&mut self, token: &Token, skeleton: u64) -> bool {
        let skeleton = if token.piece.class == Class::Word { skeleton.wrapping_add(swap(token)) } else { skeleton };
        let slot = self.slots.get(token.term(skeleton), Slot::default);
        let most = if token.is_loose { LOOSE_LITERAL_VALUES } else { LITERAL_VALUES };
        let value = (token.piece.spelling >> 32) as u32;
        if slot.get().len() <= most && !slot.get().contains(&value) {
            slot.push(value);
            if matches!(slot.get().len() - 1, LITERAL_VALUES | LOOSE_LITERAL_VALUES) {
                self.version = new_version();
            }
        }
        slot.get().len() > most
    }

    #[inline]
    fn rotate_if_full(&mut self) {
        if self.slots.young.len() >= self.slots.half {
            self.rotate_slots();
        }
        if self.profiles.young.len() >= self.profiles.half {
            self.rotate_profiles();
        }
    }

    fn rotate_slots(&mut self) {
        self.slots.rotate();
        self.version = new_version();
    }

    fn rotate_profiles(&mut self) {
        self.profile_bytes -= self.profiles.rotate().values().map(|profile| profile.counted_bytes).sum::<usize>();
    }

    pub fn dump(&self) -> Vec<u8> {
        let slots = self.slots.sorted().into_iter().map(|(key, slot)| (key, 0, slot.get().to_vec()));
        let profiles = self.profiles.sorted().into_iter().map(|(key, profile)| (key, 1, profile.dump()));
        let mut out = Vec::new();
        for (key, kind, words) in slots.chain(profiles) {
            out.extend(key.to_le_bytes());
            out.extend([kind, words.len() as u32].into_iter().chain(words).flat_map(u32::to_le_bytes));
        }
        out
    }

    /// Take what `dump` gave, as the older half of an empty learner.
    pub fn load(&mut self, saved: &[u8]) {
        let words: Vec<u32> = saved.as_chunks().0.iter().map(|&bytes| u32::from_le_bytes(bytes)).collect();
        let mut rest = &words[..];
        self.version = new_version();
        while let [low, high, is_profile, length, after @ ..] = rest {
            let own;
            let key = u64::from(*high) << 32 | u64::from(*low);
            (own, rest) = after.split_at((*length as usize).min(after.len()));
            if *is_profile == 0 {
                let mut slot = Slot::default();
                own.iter().for_each(|&value| slot.push(value));
                self.slots.old.insert(key, slot);
            } else if self.profiles.peek(key).is_none() {
                let mut profile = Profile::load(&mut own.iter().copied());
                profile.counted_bytes = profile.size_bytes();
                self.profile_bytes += profile.counted_bytes;
                self.profiles.old.insert(key, profile);
            }
        }
    }
}
