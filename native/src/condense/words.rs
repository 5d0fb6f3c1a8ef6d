//! What a piece of text is, whatever stands around it. The flags are those of `Word` in `sidecar/kernel/types.py`.

use foldhash::HashMap;
use xxhash_rust::xxh3::xxh3_64;

use super::scan::{Counts, is_digits};

pub const ODD: u64 = 0x9e37_79b9_7f4a_7c15;

pub const PROTECTED: u16 = 1;
pub const ERROR: u16 = 1 << 1;
pub const CODE_KEY: u16 = 1 << 2;
pub const LEVEL_KEY: u16 = 1 << 3;
pub const PRIORITY_KEY: u16 = 1 << 4;
pub const OTLP_LEVEL_KEY: u16 = 1 << 5;
pub const TEXT_KEY: u16 = 1 << 6;
pub const MEASURE_KEY: u16 = 1 << 7;
pub const IGNORED: u16 = 1 << 8;
pub const SOURCE: u16 = 1 << 9;
pub const MESSAGE: u16 = 1 << 10;
pub const SUMMARY: u16 = 1 << 11;
pub const DATE: u16 = 1 << 12;
pub const UNIT: u16 = 1 << 13;
pub const HTTP: u16 = 1 << 14;
pub const OUTER_SOURCE: u16 = 1 << 15;
pub const LEVELS: u16 = LEVEL_KEY | PRIORITY_KEY | OTLP_LEVEL_KEY;
const KEYS: u16 = CODE_KEY | LEVELS | TEXT_KEY | MEASURE_KEY;
const ROLES: u16 = IGNORED | SOURCE | OUTER_SOURCE | MESSAGE | SUMMARY;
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

#[derive(Clone, Copy, Debug, Default)]
pub struct Piece {
    /// The hash of what counts of it in a pattern.
    pub spelling: u64,
    pub flags: u16,
    pub class: Class,
    /// Its spelling is not its whole text.
    pub is_respelled: bool,
    pub is_alphabetic: bool,
    /// It has no dot and no slash.
    pub is_plain: bool,
}

pub struct Vocabulary {
    words: HashMap<Vec<u8>, u16>,
    /// By their first three letters.
    stems: HashMap<[u8; 3], Vec<(Vec<u8>, u16)>>,
    /// Recent pieces, by their bytes if they are short, or else by their hash.
    cache: Box<[(u128, Piece); CACHED]>,
    /// A piece's words in lower case, end to end.
    letters: Vec<u8>,
    spelling: Vec<u8>,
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
    !has_others && (separators >= 2 || (piece.len() >= 10 && piece[0].is_ascii_digit()))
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
    pub fn new(words: Vec<(Vec<u8>, u16)>, all_stems: Vec<(Vec<u8>, u16)>) -> Self {
        let mut stems = HashMap::<_, Vec<_>>::default();
        for (stem, flags) in all_stems {
            if let Some(&start) = stem.first_chunk() {
                stems.entry(start).or_default().push((stem, flags));
            }
        }
        let cache = vec![(u128::MAX, Piece::default()); CACHED].try_into().expect("the lengths are equal");
        Self { words: words.into_iter().collect(), stems, cache, letters: Vec::new(), spelling: Vec::new() }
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
        let mut letters = 0;
        for (at, byte) in text[..=length].iter().enumerate() {
            let is_letter = byte.is_ascii_alphabetic();
            if letters >= 4
                && !is_letter
                && self.classify(&text[at - letters..], letters).flags & (PROTECTED | ERROR) != 0
            {
                return true;
            }
            letters = (letters + 1) * usize::from(is_letter);
        }
        false
    }

    /// What the first `length` bytes of `text` are.
    #[inline(always)]
    pub fn classify(&mut self, text: &[u8], length: usize) -> &Piece {
        let key = if length < LONG { prefix(text, length) } else { u128::from(hash(&text[..length])) << 8 | 0xff };
        let place = (key as u64 ^ (key >> 64) as u64).swap_bytes().wrapping_mul(ODD) >> (64 - CACHED.ilog2());
        if self.cache[place as usize].0 != key {
            self.cache[place as usize] = (key, self.judge(&text[..length]));
        }
        &self.cache[place as usize].1
    }

    fn flags_of(&self, word: &[u8]) -> u16 {
        self.words.get(word).copied().unwrap_or(0)
    }

    /// The flags of the words in a piece, and where the last of them starts in `letters`.
    fn read_words(&mut self, piece: &[u8], has_digit: bool) -> (u16, usize) {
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
                flags |= self.flags_of(word) & (PROTECTED | ERROR);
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
        let (class, flags) = if is_path && flags & ERROR == 0 {
            self.spell_without_ids(piece);
            (Class::Name, 0)
        } else if has_digit {
            self.judge_with_digits(piece, if piece.contains(&b'/') { flags & ERROR } else { flags }, is_foreign)
        } else {
            self.spelling.extend_from_slice(piece);
            self.judge_without_digits(piece, flags, last, is_foreign)
        };
        Piece {
            spelling: xxh3_64(&self.spelling),
            flags,
            class,
            is_respelled: self.spelling != whole,
            is_alphabetic: !whole.is_empty() && whole.iter().all(u8::is_ascii_alphabetic),
            is_plain: !whole.iter().any(|byte| matches!(byte, b'.' | b'/')),
        }
    }

    fn judge_with_digits(&mut self, piece: &[u8], flags: u16, is_foreign: bool) -> (Class, u16) {
        if piece.starts_with(b"k8s.") || piece.starts_with(b"k8s_") {
            (Class::Number, SOURCE)
        } else if matches!(piece, [b'%', b'A'..=b'Z', ..]) && piece.iter().filter(|&&byte| byte == b'-').count() > 1 {
            self.spelling.extend_from_slice(piece);
            (Class::Literal, flags)
        } else if piece.starts_with(b"HTTP/") {
            self.spelling.extend_from_slice(piece);
            (Class::Literal, CODE_KEY | HTTP)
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

    fn judge_without_digits(&self, piece: &[u8], mut flags: u16, last: usize, is_foreign: bool) -> (Class, u16) {
        flags |= self.flags_of(piece) & (DATE | UNIT | HTTP);
        flags |= self.flags_of(&self.letters[last..]) & KEYS | self.flags_of(&self.letters) & (KEYS | ROLES);
        let is_fixed = flags & (PROTECTED | ERROR) != 0 || is_foreign || !piece.iter().any(u8::is_ascii_lowercase);
        let class = match piece {
            _ if flags & DATE != 0 => Class::Time,
            _ if is_fixed => Class::Literal,
            [.., b'e', b'd'] | [.., b'i', b'n', b'g'] | [b'A'..=b'Z', b'/', ..] => Class::Literal,
            _ if piece.iter().all(u8::is_ascii_alphabetic) => Class::Word,
            _ => Class::Name,
        };
        (class, flags)
    }
}
