//! Remembers the tokens of recent lines by their shape, which is all of a line but its numbers, ids and times.
//!
//! Those are the shape's holes. A line with a known shape is not split: its own numbers go into the known tokens.
//! The result is exactly that of splitting it, so the Python kernel needs nothing of the kind. For that to hold,
//! whatever `judge.rs` asks about a piece with a digit must either be among a hole's facts, or set `depends_on`.

use foldhash::HashMap;
use xxhash_rust::xxh3::xxh3_64;

use super::holes::{Hole, Shape};
use super::line::{DependsOn, Line, Span, Token, Tokens};
use super::outline::{Outline, Reader};
use super::tokens::split;
use super::words::{Class, Vocabulary};
use crate::types::{Path, Record};

/// Of each of the two generations.
const MOST_BYTES: usize = 3 << 20;
const MOST_PINNED_SHAPES: usize = 4096;
const ENTRY_BYTES: usize = 2 * size_of::<(u64, Option<Box<Template>>)>();

/// Where a hole's text and quantity go.
struct Filling {
    hole: u8,
    token: u16,
    trace_id: Option<u16>,
    /// The length and the factor of a unit that follows.
    unit_bytes: u16,
    factor: f64,
}

struct Template {
    shape: Box<[u8]>,
    fillings: Box<[Filling]>,
    line: Tokens,
}

impl Template {
    fn size_bytes(&self) -> usize {
        size_of::<Self>() + self.shape.len() + size_of_val(&*self.fillings) + self.line.size_bytes()
    }

    #[inline]
    fn fill(&mut self, holes: &[Hole]) {
        let base = self.line.texts.len();
        for filling in &self.fillings {
            let (hole, token) = (&holes[usize::from(filling.hole)], &mut self.line.tokens[usize::from(filling.token)]);
            let (start, end) = (base + hole.text.start as usize, base + hole.text.end as usize);
            token.text = Span::new(start, end + usize::from(filling.unit_bytes));
            token.quantity = token.quantity.map(|_| hole.quantity * filling.factor);
            if let Some(index) = filling.trace_id {
                self.line.trace_ids[usize::from(index)].0 = Span::new(start, end);
            }
        }
    }
}

/// Whether the token's judgement may depend on what is in this later hole.
fn looks_into(token: &Token, hole: &Hole, texts: &[u8]) -> bool {
    let between = || texts.get(token.text.end as usize..hole.text.start as usize);
    match token.depends_on {
        DependsOn::Facts => false,
        DependsOn::Words => {
            hole.text.of(texts).iter().any(u8::is_ascii_alphabetic)
                && between().is_some_and(|text| text.iter().all(|&byte| byte == b' ' || byte.is_ascii_alphabetic()))
        }
        DependsOn::Quote => between().is_some_and(|text| !text.iter().any(|byte| matches!(byte, b'"' | 0))),
    }
}

/// Returns None if the hole is pinned, as a status is: only a line with the very same text there has these tokens.
fn filling(line: &Tokens, vocabulary: &Vocabulary, texts: &[u8], index: usize, hole: &Hole) -> Option<Filling> {
    let is_there = |span: Span| span.start == hole.text.start && !span.is_empty();
    let place = line.tokens.iter().position(|token| is_there(token.text))?;
    let token = &line.tokens[place];
    let is_pinned = token.piece.class == Class::Literal
        || token.is_code
        || token.depends_on != DependsOn::Facts
        || line.tokens[place..].iter().any(|later| is_there(later.label))
        || line.tokens[..place].iter().any(|earlier| looks_into(earlier, hole, texts));
    let unit = texts.get(hole.text.end as usize..token.text.end as usize).filter(|_| !is_pinned)?;
    Some(Filling {
        hole: index as u8,
        token: place as u16,
        trace_id: line.trace_ids.iter().position(|&(span, _)| is_there(span)).map(|at| at as u16),
        unit_bytes: unit.len() as u16,
        factor: if unit.is_empty() { 1.0 } else { vocabulary.unit(unit.trim_ascii_start())?.1 },
    })
}

/// Splits records into tokens. What it remembers changes no result, so all tenants can share one.
pub struct Tokenizer {
    vocabulary: Vocabulary,
    outline: Outline,
    shape: Shape,
    line: Tokens,
    /// For a shape, a bit for each pinned hole. The texts of those are added to the shape, which is then looked up.
    pins: HashMap<u64, u64>,
    /// A shape gets a template when it is seen again, since many never are.
    young: HashMap<u64, Option<Box<Template>>>,
    old: HashMap<u64, Option<Box<Template>>>,
    young_bytes: usize,
}

impl Tokenizer {
    pub fn new(vocabulary: Vocabulary) -> Self {
        Self {
            vocabulary,
            outline: Outline::default(),
            shape: Shape::default(),
            line: Tokens::default(),
            pins: HashMap::default(),
            young: HashMap::default(),
            old: HashMap::default(),
            young_bytes: 0,
        }
    }

    /// Returns None if the record is binary, huge or deeply nested, or is a summary already.
    pub fn read(&mut self, record: &Record, fields: &[Path], hidden: &[Vec<u8>]) -> Option<Line<'_>> {
        let Self { vocabulary, outline, shape, line, pins, young, old, young_bytes } = self;
        Reader { outline, vocabulary, hidden }.read(record, fields)?;
        if shape.read(outline, vocabulary).is_none() {
            split(line, vocabulary, outline)?;
            return Some(Line::new(line, outline));
        }
        if *young_bytes > MOST_BYTES {
            (*old, *young_bytes) = (std::mem::take(young), 0);
        }
        let unpinned = xxh3_64(&shape.bytes);
        let pinned = pins.get(&unpinned).copied().unwrap_or(0);
        let key = if pinned == 0 { unpinned } else { xxh3_64(shape.pin(pinned, &outline.texts)) };
        let mut is_new = false;
        let known = young.entry(key).or_insert_with(|| {
            let known = old.remove(&key);
            is_new = known.is_none();
            *young_bytes += ENTRY_BYTES + known.iter().flatten().map(|each| each.size_bytes()).sum::<usize>();
            known.flatten()
        });
        let has_template = known.is_some();
        if known.as_ref().is_some_and(|template| *template.shape == *shape.bytes) {
            let template = known.as_mut()?;
            template.fill(&shape.holes);
            return Some(Line::new(&template.line, outline));
        }
        split(line, vocabulary, outline)?;
        if !is_new && !has_template {
            let holes = shape.holes.iter().enumerate();
            let fillings: Box<[_]> =
                holes.filter_map(|(index, hole)| filling(line, vocabulary, &outline.texts, index, hole)).collect();
            let all = (1 << shape.holes.len()) - 1;
            let own_pins = fillings.iter().fold(all, |pins, filling| pins & !(1 << filling.hole));
            if own_pins & !pinned == 0 {
                let line = line.with_texts(&outline.texts);
                *young_bytes +=
                    known.insert(Box::new(Template { shape: shape.bytes[..].into(), fillings, line })).size_bytes();
            } else {
                if pins.len() >= MOST_PINNED_SHAPES {
                    pins.clear();
                }
                pins.insert(unpinned, pinned | own_pins);
            }
        }
        Some(Line::new(line, outline))
    }
}
