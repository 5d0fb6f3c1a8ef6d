//! Searches all the values of a record for a pattern.

use std::io::Write;

use crate::text::pattern::{Pattern, Screen};
use crate::types::BIG_INTEGER;
use crate::values::json_text::put_float;
use crate::values::walk::{self, Kind, Number};

/// Searches records, reusing its buffers.
pub struct Searcher<'a> {
    pattern: &'a Pattern,
    screen: &'a Screen,
    /// Whether the pattern is found in `false`, and in `true`.
    in_bools: [bool; 2],
    /// How many values are left in each enclosing container, and whether it is a map.
    outer: Vec<(usize, bool)>,
    digits: Vec<u8>,
}

impl<'a> Searcher<'a> {
    pub fn new(pattern: &'a Pattern) -> Self {
        let in_bools = ["false", "true"].map(|word| pattern.found_in(word.as_bytes()));
        Self { pattern, screen: pattern.screen(), in_bools, outer: Vec::new(), digits: Vec::new() }
    }

    /// Whether the pattern is found in any one value, up to the first that cannot be read.
    pub fn contains(&mut self, body: &[u8]) -> bool {
        // One search of the whole body rules out all its strings, and is much quicker than a search of each.
        let in_texts = self.screen.may_be_within(body);
        (in_texts || self.screen.may_match_numbers || self.in_bools.contains(&true))
            && self.find(body, in_texts).is_some()
    }

    fn find(&mut self, body: &[u8], in_texts: bool) -> Option<()> {
        let (mut at, mut left, mut is_map) = (0, 1, false);
        self.outer.clear();
        loop {
            while left == 0 {
                (left, is_map) = self.outer.pop()?;
            }
            left -= 1;
            if is_map {
                at = walk::skip(body, at).ok()?;
            }
            let head = walk::head(body, at).ok()?;
            let is_found = match (head.kind, &body[head.start..head.next()]) {
                (Kind::Str | Kind::Bin, text) | (Kind::Ext, [BIG_INTEGER, text @ ..]) => {
                    in_texts && self.pattern.found_in(text)
                }
                (Kind::Int | Kind::Float, _) => self.screen.may_match_numbers && self.in_number(&body[at..]),
                (Kind::Bool, _) => self.in_bools[usize::from(body[at] == 0xc3)],
                (Kind::Array | Kind::Map, _) => {
                    self.outer.push((left, is_map));
                    (left, is_map) = (head.length, head.kind == Kind::Map);
                    false
                }
                (Kind::Nil | Kind::Ext, _) => false,
            };
            if is_found {
                return Some(());
            }
            at = head.next();
        }
    }

    fn in_number(&mut self, value: &[u8]) -> bool {
        self.digits.clear();
        match walk::number(value) {
            Some(Number::Int(whole)) => drop(write!(self.digits, "{whole}")),
            Some(Number::Float(amount)) if amount.is_finite() => put_float(&mut self.digits, amount),
            _ => return false,
        }
        self.pattern.found_in(&self.digits)
    }
}
