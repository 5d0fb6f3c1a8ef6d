//! A record as `condense` sees it: a list of tokens. `line.py` describes the fields.

use std::cell::RefCell;
use std::ops::Deref;

use super::hashes::term;
use super::outline::Outline;
use super::profiles::Variable;
use super::scan::is_address;
use super::trace_ids::{TraceId, trace_id_of};
use super::words::{Class, HTTP, Measure, OUTCOME, Piece, hash, is_alphabetic};

pub const HEAD_WORDS: u8 = 24;
/// What a wildcard has for a spelling.
pub const ANY: u64 = 1;

/// Where some text is in a line's.
#[derive(Clone, Copy, Default)]
pub struct Span {
    pub start: u32,
    pub end: u32,
}

impl Span {
    pub const EMPTY: Self = Self { start: 0, end: 0 };

    #[inline(always)]
    pub fn new(start: usize, end: usize) -> Self {
        Self { start: start as u32, end: end as u32 }
    }

    #[inline(always)]
    pub fn of(self, texts: &[u8]) -> &[u8] {
        &texts[self.start as usize..self.end as usize]
    }

    pub fn len(self) -> usize {
        (self.end - self.start) as usize
    }

    pub fn is_empty(self) -> bool {
        self.start == self.end
    }
}

/// Add the first `length` bytes of `ahead` to `texts`. Copying a fixed number and cutting is quicker for a short text.
#[inline(always)]
pub fn append(texts: &mut Vec<u8>, ahead: &[u8], length: usize) -> Span {
    let start = texts.len();
    match ahead.first_chunk::<32>() {
        Some(block) if length <= block.len() => texts.extend_from_slice(block),
        _ => texts.extend_from_slice(&ahead[..length]),
    }
    texts.truncate(start + length);
    Span::new(start, start + length)
}

/// What a token's judgement depends on, besides the shape of its line. See `shapes.rs`.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum DependsOn {
    #[default]
    Facts,
    /// Its own text, and the words straight after it.
    Words,
    /// Everything up to the next quote.
    Quote,
}

#[derive(Clone, Copy, Default)]
pub struct Token {
    pub piece: Piece,
    pub text: Span,
    pub label: Span,
    pub quantity: Option<f64>,
    /// Its place in the pattern, and how many numbers come straight before it. Those share one place.
    pub place: u16,
    pub run: u16,
    pub status: i16,
    pub measure: Measure,
    pub before: u8,
    pub is_key: bool,
    pub has_key: bool,
    pub is_id: bool,
    pub is_code: bool,
    pub is_loose: bool,
    pub is_hidden: bool,
    pub in_tail: bool,
    pub depends_on: DependsOn,
}

impl Token {
    pub fn make_code(&mut self, spelling: u64) {
        (self.piece.class, self.piece.spelling) = (Class::Literal, spelling);
        (self.is_code, self.quantity) = (true, None);
    }

    pub fn make_time(&mut self) {
        (self.piece.class, self.piece.flags) = (Class::Time, 0);
        self.quantity = None;
    }

    /// In a stack frame, all but an address is literal. Returns whether it is.
    #[inline(never)]
    pub fn keep_as_frame(&mut self, piece: &[u8]) -> bool {
        let is_literal = !is_address(piece);
        if is_literal {
            self.piece = Piece { spelling: hash(piece), is_alphabetic: is_alphabetic(piece), ..Piece::default() };
        }
        is_literal
    }

    /// The hash of something at its place.
    #[inline(always)]
    pub fn term(&self, spelling: u64) -> u64 {
        term(u64::from(self.place) << 8 | u64::from(self.before), spelling)
    }

    pub fn is_outcome(&self) -> bool {
        self.is_code || (self.piece.class == Class::Literal && self.piece.flags & OUTCOME != 0)
    }
}

/// What a learner last made of some tokens. It holds while that learner has the same version.
#[derive(Default)]
pub struct Learned {
    pub version: u64,
    pub may_learn: bool,
    pub pattern: u64,
    pub variables: Vec<Variable>,
}

/// What all the lines of one shape have in common.
#[derive(Default)]
pub struct Tokens {
    pub tokens: Vec<Token>,
    /// In a template, the texts of the line that it was made from.
    pub texts: Box<[u8]>,
    /// How many of the tokens are no numbers.
    pub words: usize,
    /// The hash of the line with only its numbers masked.
    pub literal: u64,
    pub is_trouble: bool,
    pub is_severe: Option<bool>,
    pub severity_rank: u8,
    pub is_in_data: bool,
    pub is_http: bool,
    pub has_failed: bool,
    pub has_frames: bool,
    /// The pieces that may be a trace id, and whether each has such a key.
    pub trace_ids: Vec<(Span, bool)>,
    pub learned: RefCell<Learned>,
}

pub struct Line<'a> {
    tokens_of_shape: &'a Tokens,
    /// In a span, these count on from the texts of the tokens.
    own_texts: &'a [u8],
    pub source: u64,
    pub message: Option<&'a [u8]>,
    field_trace_id: Option<TraceId>,
}

impl Deref for Line<'_> {
    type Target = Tokens;

    fn deref(&self) -> &Tokens {
        self.tokens_of_shape
    }
}

impl<'a> Line<'a> {
    #[inline]
    pub fn new(tokens: &'a Tokens, outline: &'a Outline) -> Self {
        Self {
            tokens_of_shape: tokens,
            own_texts: &outline.texts,
            source: outline.source,
            message: outline.message().filter(|text| !(tokens.is_http && text.is_empty())),
            field_trace_id: outline.trace_id,
        }
    }

    /// The texts from the start of this span on.
    #[inline(always)]
    pub fn ahead(&self, span: Span) -> &[u8] {
        match (span.start as usize).checked_sub(self.texts.len()) {
            Some(start) => &self.own_texts[start..],
            None => &self.texts[span.start as usize..],
        }
    }

    #[inline(always)]
    pub fn text(&self, span: Span) -> &[u8] {
        &self.ahead(span)[..span.len()]
    }

    /// An id under one of these keys outranks the others. Then the first that is sure counts, or else the first guess.
    #[inline]
    pub fn trace_id_by(&self, names: &[Vec<u8>]) -> Option<TraceId> {
        let is_named = |token: &&Token| token.has_key && names.iter().any(|name| name == self.text(token.label));
        let tokens = if names.is_empty() { &[] } else { &self.tokens[..] };
        let named = tokens.iter().filter(is_named).filter_map(|token| trace_id_of(self.text(token.text), true));
        let found = self.trace_ids.iter().filter_map(|&(span, has_key)| trace_id_of(self.text(span), has_key));
        let mut guess = None;
        for id in named.chain(found) {
            if id.is_sure {
                return Some(id);
            }
            guess = guess.or(Some(id));
        }
        self.field_trace_id.or(guess)
    }
}

impl Tokens {
    pub fn clear(&mut self) {
        let Self { mut tokens, mut trace_ids, mut learned, .. } = std::mem::take(self);
        tokens.clear();
        trace_ids.clear();
        learned.get_mut().version = 0;
        *self = Self { tokens, trace_ids, learned, ..Self::default() };
    }

    /// A copy that outlives the texts that it was split from.
    pub fn with_texts(&self, texts: &[u8]) -> Self {
        let (tokens, trace_ids) = (self.tokens.clone(), self.trace_ids.clone());
        Self { tokens, trace_ids, texts: texts.into(), learned: RefCell::default(), ..*self }
    }

    /// It allows for what a learner adds.
    pub fn size_bytes(&self) -> usize {
        self.tokens.len() * (size_of::<Token>() + size_of::<Variable>() / 2) + self.texts.len()
    }

    pub fn is_error(&self) -> bool {
        self.is_severe == Some(true) || self.has_failed
    }

    pub fn note_severity(&mut self, is_severe: bool, is_field: bool) {
        let rank = 2 * u8::from(!self.is_in_data) + u8::from(is_field);
        if self.is_severe.is_none() || rank + u8::from(is_field) > self.severity_rank {
            (self.is_severe, self.severity_rank) = (Some(is_severe), rank);
        }
        self.is_trouble |= is_severe;
    }

    #[inline]
    pub fn mark_tail(&mut self, first: usize, head_words: usize) {
        if self.tokens.len() - first > head_words && !self.has_frames {
            let mut words = 0;
            for token in &mut self.tokens[first..] {
                token.in_tail |= words >= head_words;
                words += usize::from(token.piece.class < Class::Number);
            }
        }
    }

    pub fn read_as_http(&mut self, texts: &[u8]) {
        self.is_http = self.tokens.iter().any(|token| token.piece.flags & HTTP != 0);
        if !self.is_http {
            return;
        }
        let mut has_status = self.tokens.iter().any(|token| token.status < 0);
        let mut is_after_time = false;
        for token in &mut self.tokens {
            let is_time = token.quantity.is_some()
                && token.measure == Measure::Plain
                && !token.has_key
                && token.text.of(texts).contains(&b'.');
            if token.status > 0 && (!has_status || (is_after_time && (500..=504).contains(&token.status))) {
                token.make_code(hash(token.text.of(texts)));
                self.is_trouble |= token.status >= 400;
                self.has_failed |= token.status >= 500 && !has_status;
                has_status = true;
            } else if is_time {
                token.measure = Measure::Duration;
            }
            is_after_time = is_time;
        }
    }

    pub fn number_places(&mut self) {
        let (mut count, mut run) = (0, 0);
        let mut after_number = false;
        for token in &mut self.tokens {
            let is_number = token.piece.class >= Class::Number;
            run = if is_number && after_number { run + 1 } else { 0 };
            count += u16::from(run == 0 && !token.in_tail);
            (token.place, token.run) = (count, run);
            self.words += usize::from(!is_number && !token.text.is_empty());
            after_number = is_number;
        }
    }

    pub fn hash_literally(&mut self, texts: &[u8]) {
        let (mut pattern, mut outcomes) = (0_u64, Vec::new());
        for token in &self.tokens {
            if token.in_tail {
                if token.is_outcome() {
                    let key = if token.has_key { hash(token.label.of(texts)) } else { 0 };
                    outcomes.push(term(0, key.wrapping_add(token.piece.spelling)));
                }
            } else if token.run == 0 {
                pattern = pattern.wrapping_add(token.term(if token.piece.class >= Class::Number {
                    ANY
                } else {
                    token.piece.spelling
                }));
            }
        }
        outcomes.sort_unstable();
        outcomes.dedup();
        self.literal = outcomes.into_iter().fold(pattern, u64::wrapping_add);
    }
}
