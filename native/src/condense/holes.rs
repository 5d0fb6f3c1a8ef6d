//! Writes down a line's shape: its parts and its text, with a few facts in place of each number, id and time.

use super::judge::{LONGEST_NAME, SHORTEST_TRACE_ID, is_klog_header, is_status};
use super::line::{Span, append};
use super::outline::{Outline, Part};
use super::scan::{self, Counts, LONGEST_INTEGER, PADDING};
use super::words::{Class, MOST_DIGITS, Piece, SHORTEST_EPOCH, Vocabulary};

const MOST_TEXT_BYTES: usize = 4096;
const MOST_PARTS: usize = 512;
const MOST_HOLES: usize = 63;

pub struct Hole {
    pub text: Span,
    /// It means nothing unless the hole's token has one.
    pub quantity: f64,
}

#[derive(Default)]
pub struct Shape {
    pub bytes: Vec<u8>,
    pub holes: Vec<Hole>,
    /// A word for each part and each hole, which has a letter for its kind. They go at the end of `bytes`.
    marks: Vec<u8>,
    /// How much of the texts is in `bytes` or in a hole.
    done: usize,
}

#[inline(always)]
fn bits<const N: usize>(flags: [bool; N]) -> u32 {
    flags.into_iter().fold(0, |bits, flag| bits << 1 | u32::from(flag))
}

/// What matters of any piece with a digit.
#[inline(always)]
fn common_facts(piece: &[u8], class: Class, has_letters: bool, has_colon: bool) -> u32 {
    let starts_with_digit = !has_letters && piece[0].is_ascii_digit();
    let is_long = piece.len() >= SHORTEST_TRACE_ID;
    (class as u32) << 5
        | bits([has_letters, has_colon, starts_with_digit, is_long, has_letters && scan::is_address(piece)])
}

/// All that matters of a short run of digits, and its value. Most holes are one.
#[inline(always)]
fn whole_facts(digits: &[u8]) -> (u32, f64) {
    let (value, length) = (digits.iter().fold(0, |sum, digit| sum * 10 + i64::from(digit - b'0')), digits.len());
    let is_padded = digits[0] == b'0' && length > 1;
    let may_be_status = length == 3 && is_status(value as i32);
    let sizes = bits([length > LONGEST_INTEGER, length > LONGEST_NAME, length >= SHORTEST_EPOCH]);
    (sizes << 4 | bits([is_padded, digits == b"0", may_be_status, matches!(value, 500..=504)]), value as f64)
}

/// What else matters of any other number, and its quantity.
#[inline(always)]
fn number_facts(vocabulary: &Vocabulary, piece: &[u8]) -> (u32, f64) {
    let has_dot = || piece.contains(&b'.');
    let is_integer = piece[0] == b'-' && scan::integer(piece).is_some();
    match vocabulary.quantity(piece) {
        Some((quantity, measure)) => {
            let has_unit = !piece[piece.len() - 1].is_ascii_digit();
            ((measure as u32) << 5 | bits([true, quantity < 1e9, has_unit, has_dot(), is_integer]), quantity)
        }
        None => (bits([is_klog_header(piece), piece.len() > LONGEST_NAME && !has_dot(), is_integer]), 0.0),
    }
}

impl Shape {
    /// Returns None if the line is too large to remember.
    pub fn read(&mut self, outline: &Outline, vocabulary: &mut Vocabulary) -> Option<()> {
        let texts = &outline.texts[..];
        if texts.len() > MOST_TEXT_BYTES || outline.parts.len() > MOST_PARTS {
            return None;
        }
        self.bytes.clear();
        self.holes.clear();
        self.marks.clear();
        self.done = 0;
        for part in &outline.parts {
            match *part {
                Part::Key { name, flags, is_message } => {
                    self.mark(if is_message { b'M' } else { b'K' }, name.len(), flags)
                }
                Part::Field { name } => self.mark(b'F', name.len(), 0),
                Part::Text { text, key, has_key, is_in_data } => {
                    self.read_text(vocabulary, &texts[..text.end as usize + PADDING], text.start as usize);
                    let end = self.bytes.len() + text.end as usize - self.done;
                    self.mark(b'T', end, key << 2 | bits([has_key, is_in_data]));
                }
                Part::Hide { since } => self.mark(b'H', 0, since),
                Part::Tail { since, head_words } => self.mark(b'L', head_words.into(), since),
                Part::TraceId => self.mark(b'I', 0, 0),
            }
        }
        self.bytes.extend_from_slice(&texts[self.done..]);
        self.mark(b'E', self.bytes.len(), outline.is_trouble.into());
        self.bytes.extend_from_slice(&self.marks);
        (self.holes.len() <= MOST_HOLES).then_some(())
    }

    /// Add the texts of the holes that have a bit here.
    pub fn pin(&mut self, pinned: u64, texts: &[u8]) -> &[u8] {
        self.marks.clear();
        for index in (0..self.holes.len()).filter(|index| pinned >> index & 1 != 0) {
            let text = self.holes[index].text;
            self.bytes.extend_from_slice(text.of(texts));
            self.mark(b'P', text.len(), index as u32);
        }
        self.bytes.extend_from_slice(&self.marks);
        &self.bytes
    }

    #[inline(always)]
    fn mark(&mut self, kind: u8, size: usize, more: u32) {
        self.marks.extend_from_slice(&(u64::from(more) << 32 | (size as u64) << 8 | u64::from(kind)).to_le_bytes());
    }

    /// The text is from `base` on, and is followed by the padding.
    #[inline(always)]
    fn read_text(&mut self, vocabulary: &mut Vocabulary, texts: &[u8], base: usize) {
        let (text, mut at) = (&texts[base..], 0);
        while let Some(digit) = scan::next_digit(text, at) {
            // No piece has a space, so the words before the last one need no look.
            at = text[at..digit].iter().rposition(|&byte| byte == b' ').map_or(at, |space| at + space + 1);
            while at <= digit {
                let (end, counts) = scan::piece_end(text, at);
                if end > digit {
                    self.read_piece(vocabulary, texts, Span::new(base + at, base + end), counts);
                }
                at = if end > at { end } else { scan::delimiter_end(text, at) };
            }
        }
    }

    #[inline(always)]
    fn read_piece(&mut self, vocabulary: &mut Vocabulary, texts: &[u8], span: Span, counts: Counts) {
        let is_whole = usize::from(counts.get()[0]) == span.len() && span.len() <= MOST_DIGITS;
        let found =
            if is_whole { Some(whole_facts(span.of(texts))) } else { self.facts(vocabulary, texts, span, counts) };
        let Some((facts, quantity)) = found else { return };
        append(&mut self.bytes, &texts[self.done..], span.start as usize - self.done);
        self.done = span.end as usize;
        self.mark(if is_whole { b'W' } else { b'N' }, self.bytes.len(), facts);
        self.holes.push(Hole { text: span, quantity });
    }

    /// A piece that is literal, or that means something by itself, makes no hole.
    #[inline(always)]
    fn facts(&mut self, vocabulary: &mut Vocabulary, texts: &[u8], span: Span, counts: Counts) -> Option<(u32, f64)> {
        let (ahead, piece) = (&texts[span.start as usize..], span.of(texts));
        let [digits, letters, colons, ..] = counts.get();
        let (class, facts) = match vocabulary.number_class(ahead, piece.len(), counts) {
            Some(class) => (class, common_facts(piece, class, letters > 0, colons > 0)),
            None => {
                let &Piece { spelling, flags, class, is_respelled, is_plain, .. } =
                    vocabulary.classify(ahead, piece.len());
                let may_be_timers = class == Class::Time && piece.iter().filter(|&&byte| byte == b'/').count() > 2;
                if flags != 0
                    || class == Class::Literal
                    || may_be_timers
                    || piece.len() > 255
                    || scan::is_user_agent(piece)
                {
                    return None;
                }
                self.mark(b'S', 0, spelling as u32);
                self.mark(b'S', bits([is_respelled, is_plain]) as usize, (spelling >> 32) as u32);
                (class, common_facts(piece, class, piece.iter().any(u8::is_ascii_alphabetic), piece.contains(&b':')))
            }
        };
        let (more, quantity) = match class {
            Class::Number => number_facts(vocabulary, piece),
            _ => (u32::from(usize::from(digits) == piece.len()), 0.0),
        };
        Some((more << 8 | facts, quantity))
    }
}
