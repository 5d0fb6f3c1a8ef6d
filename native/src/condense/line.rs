//! A record as `condense` sees it: a list of tokens. `line.py` describes the fields.

use super::trace_ids::{TraceId, trace_id_of};
use super::words::{Class, HTTP, Measure, OUTCOME, Piece, hash, is_alphabetic};

pub const HEAD_WORDS: usize = 24;

/// Where some text is in a line's.
#[derive(Clone, Copy, Default)]
pub struct Span {
    start: u32,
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

    pub fn is_empty(self) -> bool {
        self.start == self.end
    }
}

#[derive(Clone, Copy, Default)]
pub struct Token {
    pub piece: Piece,
    pub text: Span,
    pub label: Span,
    pub quantity: Option<f64>,
    /// Its place in the pattern, and how many numbers come straight before it. Those share one place.
    pub place: u32,
    pub run: u32,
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
        let is_literal = !piece.starts_with(b"0x") && !piece.starts_with(b"+0x");
        if is_literal {
            self.piece = Piece { spelling: hash(piece), is_alphabetic: is_alphabetic(piece), ..Piece::default() };
        }
        is_literal
    }

    pub fn is_outcome(&self) -> bool {
        self.is_code || (self.piece.class == Class::Literal && self.piece.flags & OUTCOME != 0)
    }
}

#[derive(Default)]
pub struct Line {
    pub tokens: Vec<Token>,
    /// The keys and strings that the tokens are parts of, end to end.
    pub texts: Vec<u8>,
    /// How many of the tokens are no numbers.
    pub words: usize,
    pub source: u64,
    pub message: Option<Span>,
    pub is_trouble: bool,
    pub is_severe: Option<bool>,
    pub severity_rank: u8,
    pub is_in_data: bool,
    pub has_failed: bool,
    pub has_frames: bool,
    pub trace_id: Option<TraceId>,
    pub hidden: Vec<Vec<u8>>,
}

impl Line {
    pub fn clear(&mut self, source: u64) {
        let Self { mut tokens, mut texts, hidden, .. } = std::mem::take(self);
        tokens.clear();
        texts.clear();
        *self = Self { tokens, texts, hidden, source, ..Self::default() };
    }

    #[inline(always)]
    pub fn text(&self, span: Span) -> &[u8] {
        span.of(&self.texts)
    }

    pub fn message(&self) -> Option<&[u8]> {
        self.message.map(|span| self.text(span))
    }

    pub fn keep(&mut self, text: &[u8]) -> Span {
        self.texts.extend_from_slice(text);
        Span::new(self.texts.len() - text.len(), self.texts.len())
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

    /// The first that is sure counts, or else the first guess.
    #[inline(never)]
    pub fn note_trace_id(&mut self, text: &[u8], has_key: bool) {
        if !self.trace_id.is_some_and(|id| id.is_sure)
            && let Some(found) = trace_id_of(text, has_key)
            && (found.is_sure || self.trace_id.is_none())
        {
            self.trace_id = Some(found);
        }
    }

    /// An id under one of these keys outranks the others.
    pub fn trace_id_by(&self, names: &[Vec<u8>]) -> Option<TraceId> {
        let is_named = |token: &&Token| token.has_key && names.iter().any(|name| name == self.text(token.label));
        let tokens = if names.is_empty() { &[] } else { &self.tokens[..] };
        tokens.iter().filter(is_named).find_map(|token| trace_id_of(self.text(token.text), true)).or(self.trace_id)
    }

    #[inline]
    pub fn hide_since(&mut self, first: usize, name: &[u8]) {
        let is_hidden = |part: &[u8]| self.hidden.iter().any(|each| each == part);
        if !self.hidden.is_empty() && name.split(|&byte| byte == b'.').any(is_hidden) {
            self.tokens[first..].iter_mut().for_each(|token| token.is_hidden = true);
        }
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

    pub fn read_as_http(&mut self) {
        if self.tokens.iter().fold(0, |flags, token| flags | token.piece.flags) & HTTP == 0 {
            return;
        }
        self.message = self.message.filter(|span| !span.is_empty());
        let mut has_status = self.tokens.iter().any(|token| token.status < 0);
        let mut is_after_time = false;
        for token in &mut self.tokens {
            let is_time = token.quantity.is_some()
                && token.measure == Measure::Plain
                && !token.has_key
                && token.text.of(&self.texts).contains(&b'.');
            if token.status > 0 && (!has_status || (is_after_time && (500..=504).contains(&token.status))) {
                token.make_code(hash(token.text.of(&self.texts)));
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
            count += u32::from(run == 0 && !token.in_tail);
            (token.place, token.run) = (count, run);
            self.words += usize::from(!is_number && !token.text.is_empty());
            after_number = is_number;
        }
    }
}
