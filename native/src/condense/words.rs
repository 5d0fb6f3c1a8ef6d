//! What a piece of text is, whatever stands around it. The flags are those of `Word` in `sidecar/kernel/types.py`.

use foldhash::HashMap;
use xxhash_rust::xxh3::xxh3_64;

use super::hashes::GOLDEN;
use super::scan::{Counts, is_digits};

pub const PROTECTED: u32 = 1;
pub const TROUBLE: u32 = 1 << 1;
pub const CODE_KEY: u32 = 1 << 2;
pub const LEVEL_KEY: u32 = 1 << 3;
pub const PRIORITY_KEY: u32 = 1 << 4;
pub const OTLP_LEVEL_KEY: u32 = 1 << 5;
pub const TEXT_KEY: u32 = 1 << 6;
pub const SIZE_KEY: u32 = 1 << 7;
pub const IGNORED: u32 = 1 << 8;
pub const SOURCE: u32 = 1 << 9;
pub const MESSAGE: u32 = 1 << 10;
pub const SUMMARY: u32 = 1 << 11;
pub const DATE: u32 = 1 << 12;
pub const UNIT: u32 = 1 << 13;
pub const HTTP: u32 = 1 << 14;
pub const OUTER_SOURCE: u32 = 1 << 15;
pub const SEVERE: u32 = 1 << 16;
pub const MILD: u32 = 1 << 17;
pub const STATUS_KEY: u32 = 1 << 18;
pub const EXIT_KEY: u32 = 1 << 19;
pub const DURATION_KEY: u32 = 1 << 20;
pub const PERCENTAGE_KEY: u32 = 1 << 21;
pub const ID_KEY: u32 = 1 << 22;
pub const TIME_KEY: u32 = 1 << 23;
pub const TRACE_KEY: u32 = 1 << 24;
pub const OWN_LEVEL: u32 = 1 << 25;
pub const LEVEL_KEYS: u32 = LEVEL_KEY | PRIORITY_KEY | OTLP_LEVEL_KEY;
pub const OUTCOME: u32 = PROTECTED | TROUBLE;
const MEASURE_KEYS: u32 = SIZE_KEY | DURATION_KEY | PERCENTAGE_KEY;
const KEYS: u32 = LEVEL_KEYS | MEASURE_KEYS | CODE_KEY | STATUS_KEY | EXIT_KEY | TEXT_KEY | ID_KEY | TIME_KEY;
const ROLES: u32 = TRACE_KEY | IGNORED | SOURCE | OUTER_SOURCE | MESSAGE | SUMMARY | SEVERE | MILD | OWN_LEVEL;
const LONGEST_IDEOGRAPHIC_NAME: usize = 12;
pub const MOST_DIGITS: usize = 15;
pub const SHORTEST_EPOCH: usize = 10;
const CACHED: usize = 8192;
/// From this length on, a `prefix` is not the whole text.
const LONG: usize = 16;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Class {
    #[default]
    Literal,
    Word,
    Name,
    Number,
    Time,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Measure {
    #[default]
    Plain,
    Size,
    Duration,
    Percentage,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Piece {
    /// The hash of what counts of it in a pattern.
    pub spelling: u64,
    pub flags: u32,
    pub class: Class,
    /// Its spelling is not its whole text.
    pub is_respelled: bool,
    pub is_alphabetic: bool,
    /// It has no dot and no slash.
    pub is_plain: bool,
}

pub struct Vocabulary {
    words: HashMap<Vec<u8>, u32>,
    /// By their first three letters.
    stems: HashMap<[u8; 3], Vec<(Vec<u8>, u32)>>,
    units: HashMap<Vec<u8>, (Measure, f64)>,
    /// Recent pieces, by their bytes if they are short, or else by their hash.
    cache: Box<[(u128, Piece); CACHED]>,
    /// A piece's words in lower case, end to end.
    letters: Vec<u8>,
    spelling: Vec<u8>,
}

pub fn is_alphabetic(piece: &[u8]) -> bool {
    !piece.is_empty() && piece.iter().all(|byte| byte.is_ascii_alphabetic() || !byte.is_ascii())
}

fn whole_number(digits: &[u8]) -> i32 {
    digits.iter().fold(0, |sum, digit| sum * 10 + i32::from(digit - b'0'))
}

fn is_time(piece: &[u8]) -> bool {
    let (mut colons, mut separators, mut others) = (0, 0, 0);
    for byte in piece {
        colons += usize::from(*byte == b':');
        separators += usize::from(matches!(byte, b'-' | b'/'));
        others += usize::from(!matches!(byte, b'-' | b'/' | b'0'..=b'9'));
    }
    is_time_with(piece, colons, separators, others > 0)
}

#[inline(always)]
fn is_time_with(piece: &[u8], colons: usize, separators: usize, has_others: bool) -> bool {
    if colons >= 2 {
        return piece[0].is_ascii_digit() && matches!(piece[piece.len() - 1], b'0'..=b'9' | b'Z');
    }
    !has_others && (separators >= 2 || (piece.len() >= SHORTEST_EPOCH && piece[0].is_ascii_digit()))
}

/// It is too long to inline in the loop over a text's pieces.
#[inline(never)]
pub fn hash(text: &[u8]) -> u64 {
    xxh3_64(text)
}

/// The first `length` bytes of `text` as a number, which sorts as they do. It holds fifteen at most, and the length.
#[inline(always)]
pub fn prefix(text: &[u8], length: usize) -> u128 {
    const KEPT: [u128; LONG + 1] = {
        let (mut table, mut length) = ([!0xff; LONG + 1], 0);
        while length < LONG {
            table[length] = !(u128::MAX >> (8 * length));
            length += 1;
        }
        table
    };
    #[cold]
    fn padded(text: &[u8]) -> u128 {
        let mut bytes = [0; LONG];
        bytes[..text.len()].copy_from_slice(text);
        u128::from_be_bytes(bytes)
    }
    let length = length.min(LONG);
    text.first_chunk().map_or_else(|| padded(text), |&bytes| u128::from_be_bytes(bytes)) & KEPT[length] | length as u128
}

fn ratio(piece: &[u8]) -> Option<&'static [u8]> {
    let (part, whole) = piece.split_at(piece.iter().take(6).position(|&byte| byte == b'/')?);
    (is_digits(part, 5) && is_digits(&whole[1..], 5)).then(|| match whole_number(part) {
        0 => &b"0/n"[..],
        part if part == whole_number(&whole[1..]) => b"n/n",
        _ => b"m/n",
    })
}

impl Vocabulary {
    pub fn new(words: Vec<(Vec<u8>, u32)>, all_stems: Vec<(Vec<u8>, u32)>, units: Vec<(Vec<u8>, u8, f64)>) -> Self {
        let mut stems = HashMap::<_, Vec<_>>::default();
        for (stem, flags) in all_stems {
            if let Some(&start) = stem.first_chunk() {
                stems.entry(start).or_default().push((stem, flags));
            }
        }
        let cache = vec![(u128::MAX, Piece::default()); CACHED].try_into().expect("the lengths are equal");
        let measures = [Measure::Plain, Measure::Size, Measure::Duration, Measure::Percentage];
        let units =
            units.into_iter().map(|(name, measure, factor)| (name, (measures[usize::from(measure & 3)], factor)));
        Self {
            words: words.into_iter().collect(),
            stems,
            units: units.collect(),
            cache,
            letters: Vec::new(),
            spelling: Vec::new(),
        }
    }

    /// The class of the first `length` bytes of `text`, if they are a number, an id or a time.
    ///
    /// Those are mostly new, so they are judged by their counts and by their words, which are not.
    #[inline(always)]
    pub fn number_class(&mut self, text: &[u8], length: usize, counts: Counts) -> Option<Class> {
        let [digits, letters, colons, dashes, special, rest] = counts.get();
        if digits == 0
            || special != 0
            || length >= 256
            || text.starts_with(b"k8s")
            || (letters >= 4 && self.has_protected_word(text, length))
        {
            return None;
        }
        let is_time = is_time_with(&text[..length], colons.into(), dashes.into(), letters | colons | rest != 0);
        Some(if is_time { Class::Time } else { Class::Number })
    }

    /// Whether a piece with digits may be more than an id, as `eth3_down` is.
    #[inline(never)]
    fn has_protected_word(&mut self, text: &[u8], length: usize) -> bool {
        let mut start = 0;
        // It looks at the fourth byte first, so it passes over most of an id.
        while start + 4 <= length {
            if let Some(other) = text[start..start + 4].iter().rposition(|byte| !byte.is_ascii_alphabetic()) {
                start += other + 1;
                continue;
            }
            let letters = 4 + text[start + 4..length].iter().take_while(|byte| byte.is_ascii_alphabetic()).count();
            if self.classify(&text[start..], letters).flags & OUTCOME != 0 {
                return true;
            }
            start += letters + 1;
        }
        false
    }

    /// What the first `length` bytes of `text` are.
    #[inline(always)]
    pub fn classify(&mut self, text: &[u8], length: usize) -> &Piece {
        let key = if length < LONG { prefix(text, length) } else { u128::from(hash(&text[..length])) << 8 | 0xff };
        let place = (key as u64 ^ (key >> 64) as u64).swap_bytes().wrapping_mul(GOLDEN) >> (64 - CACHED.ilog2());
        if self.cache[place as usize].0 != key {
            self.cache[place as usize] = (key, self.judge(&text[..length]));
        }
        &self.cache[place as usize].1
    }

    pub fn unit(&self, name: &[u8]) -> Option<(Measure, f64)> {
        self.units.get(name).copied()
    }

    /// The value and the measure of `-3`, `0.25`, `30ms` or `1m30s`.
    #[inline]
    pub fn quantity(&self, piece: &[u8]) -> Option<(f64, Measure)> {
        if is_digits(piece, MOST_DIGITS) && (piece[0] != b'0' || piece.len() == 1) {
            let whole = piece.iter().fold(0, |sum, digit| sum * 10 + i64::from(digit - b'0'));
            return Some((whole as f64, Measure::Plain));
        }
        let (sign, mut rest) = piece.strip_prefix(b"-").map_or((1.0, piece), |rest| (-1.0, rest));
        let (mut total, mut is_first) = (0.0, true);
        loop {
            let digits = |text: &[u8]| text.iter().take_while(|byte| byte.is_ascii_digit()).count();
            let whole = if rest.first() == Some(&b'0') { 1 } else { digits(rest) };
            let fraction = if rest.get(whole) == Some(&b'.') { digits(&rest[whole + 1..]) } else { 0 };
            if whole == 0 || whole > MOST_DIGITS {
                return None;
            }
            let (number, after) = rest.split_at(whole + fraction + usize::from(fraction > 0));
            let (unit, after) = after.split_at(after.iter().take_while(|byte| !byte.is_ascii_digit()).count());
            let (measure, factor) = match unit {
                [] => (Measure::Plain, 1.0),
                [b'.' | b'-'] => return None,
                _ => self.unit(unit)?,
            };
            if measure != Measure::Duration && !(is_first && after.is_empty()) {
                return None;
            }
            let fraction = fraction.min(MOST_DIGITS - whole);
            let digits = number.iter().filter(|&&byte| byte != b'.').take(whole + fraction);
            let amount = digits.fold(0, |sum, digit| sum * 10 + u64::from(digit - b'0'));
            total += amount as f64 / 10_u64.pow(fraction as u32) as f64 * factor;
            if after.is_empty() {
                return Some((sign * total, measure));
            }
            (rest, is_first) = (after, false);
        }
    }

    fn flags_of(&self, word: &[u8]) -> u32 {
        self.words.get(word).copied().unwrap_or(0)
    }

    /// The flags of the words in a piece, and where the last of them starts in `letters`.
    fn read_words(&mut self, piece: &[u8], has_digit: bool) -> (u32, usize) {
        let (mut flags, mut last, mut at) = (0, 0, 0);
        let run = |from: usize, test: fn(&u8) -> bool| piece[from..].iter().take_while(|byte| test(byte)).count();
        self.letters.clear();
        while at < piece.len() {
            let capitals = run(at, u8::is_ascii_uppercase);
            let small = run(at + capitals, u8::is_ascii_lowercase);
            let length = if capitals > 1 && small > 0 { capitals - 1 } else { capitals + small };
            if length > 0 {
                last = self.letters.len();
                self.letters.extend(piece[at..at + length].iter().map(u8::to_ascii_lowercase));
            }
            if length >= if has_digit { 4 } else { 1 } {
                let word = &self.letters[last..];
                flags |= self.flags_of(word) & OUTCOME;
                let stems = word.first_chunk().and_then(|start| self.stems.get(start)).into_iter().flatten();
                flags |= stems.filter(|(stem, _)| word.starts_with(stem)).fold(0, |all, (_, flags)| all | flags);
            }
            at += length.max(1);
        }
        (flags, last)
    }

    fn spell_without_ids(&mut self, path: &[u8]) {
        for (index, part) in path.split(|&byte| byte == b'/').enumerate() {
            self.spelling.extend((index > 0).then_some(b'/'));
            self.spelling.extend_from_slice(if part.iter().any(u8::is_ascii_digit) { b"0" } else { part });
        }
    }

    #[inline(never)]
    fn judge(&mut self, whole: &[u8]) -> Piece {
        self.spelling.clear();
        let is_path = whole.starts_with(b"/");
        let piece = if is_path { whole.split(|&byte| byte == b'?').next().unwrap_or(whole) } else { whole };
        let has_digit = piece.iter().any(u8::is_ascii_digit);
        let (flags, last) = self.read_words(piece, has_digit);
        let is_foreign = piece.iter().any(|&byte| byte > 0xc2);
        let (class, flags) = if is_path && flags & TROUBLE == 0 {
            self.spell_without_ids(piece);
            (Class::Name, 0)
        } else if has_digit {
            self.judge_with_digits(piece, if piece.contains(&b'/') { flags & TROUBLE } else { flags }, is_foreign)
        } else {
            self.spelling.extend_from_slice(piece);
            self.judge_without_digits(piece, flags, last)
        };
        Piece {
            spelling: xxh3_64(&self.spelling),
            flags,
            class,
            is_respelled: self.spelling != whole,
            is_alphabetic: is_alphabetic(whole),
            is_plain: !whole.iter().any(|byte| matches!(byte, b'.' | b'/')),
        }
    }

    fn judge_with_digits(&mut self, piece: &[u8], flags: u32, is_foreign: bool) -> (Class, u32) {
        if piece.starts_with(b"k8s.") || piece.starts_with(b"k8s_") {
            (Class::Number, SOURCE)
        } else if matches!(piece, [b'%', b'A'..=b'Z', ..]) && piece.iter().filter(|&&byte| byte == b'-').count() > 1 {
            self.spelling.extend_from_slice(piece);
            (Class::Literal, flags)
        } else if piece.starts_with(b"HTTP/") {
            self.spelling.extend_from_slice(piece);
            (Class::Literal, CODE_KEY | STATUS_KEY | HTTP)
        } else if let [name @ .., b'/', b'1'..=b'5', b'0'..=b'9', b'0'..=b'9'] = piece
            && !name.is_empty()
            && name.iter().all(|byte| matches!(byte, b'A'..=b'Z' | b'_'))
        {
            self.spelling.extend_from_slice(piece);
            (Class::Literal, flags | HTTP | STATUS_KEY)
        } else if flags != 0 || is_foreign {
            self.spelling.extend(piece.iter().filter(|byte| !byte.is_ascii_digit()));
            (Class::Literal, flags)
        } else if let Some(spelling) = ratio(piece) {
            self.spelling.extend_from_slice(spelling);
            (Class::Literal, 0)
        } else if is_time(piece) {
            (Class::Time, 0)
        } else if !self.letters.is_empty() && piece.contains(&b'/') {
            self.spell_without_ids(piece);
            (Class::Name, 0)
        } else {
            (Class::Number, 0)
        }
    }

    fn judge_without_digits(&self, piece: &[u8], mut flags: u32, last: usize) -> (Class, u32) {
        let highest = piece.iter().copied().max().unwrap_or(0);
        flags |= self.flags_of(piece) & (DATE | UNIT | HTTP);
        if highest.is_ascii() {
            flags |= self.flags_of(&self.letters[last..]) & KEYS | self.flags_of(&self.letters) & (KEYS | ROLES);
        }
        let is_phrase = highest >= 0xe3 && piece.len() > LONGEST_IDEOGRAPHIC_NAME;
        let is_capitals = highest <= 0xc2 && !piece.iter().any(u8::is_ascii_lowercase);
        let class = match piece {
            _ if flags & DATE != 0 => Class::Time,
            _ if flags & OUTCOME != 0 || is_phrase || is_capitals => Class::Literal,
            [.., b'e', b'd'] | [.., b'i', b'n', b'g'] | [b'A'..=b'Z', b'/', ..] => Class::Literal,
            _ if is_alphabetic(piece) => Class::Word,
            _ => Class::Name,
        };
        (class, flags)
    }
}
