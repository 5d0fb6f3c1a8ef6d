//! Masks remove the parts of a string that should not count in a key, such as numbers and ids.

use std::sync::{Arc, Mutex, PoisonError};

use regex_automata::Anchored;
use regex_automata::dfa::{Automaton, StartKind, dense};
use regex_automata::nfa::thompson;
use regex_automata::util::primitives::StateID;
use regex_automata::util::{start, syntax};

use crate::pattern::{Pattern, Piece};
use crate::prose::Prose;
use crate::types::MaskSpec;

const NUMBER_MARK: u8 = 0xf8;
const PATTERN_MARK: u8 = 0xf9;

/// Finds the first of some patterns that matches a whole token.
struct Tokens {
    spec: Vec<(String, u8)>,
    dfa: dense::DFA<Vec<u32>>,
    start: StateID,
}

impl Tokens {
    /// Rules with the same token list share one automaton, because it is large and slow to build.
    fn shared(spec: &[(String, u8)]) -> Result<Arc<Self>, String> {
        const MOST: usize = 32;
        static BUILT: Mutex<Vec<Arc<Tokens>>> = Mutex::new(Vec::new());
        let mut built = BUILT.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(tokens) = built.iter().find(|tokens| tokens.spec == spec) {
            return Ok(tokens.clone());
        }
        let tokens = Arc::new(Self::new(spec).map_err(|error| format!("bad token pattern: {error}"))?);
        built.insert(0, tokens.clone());
        built.truncate(MOST);
        Ok(tokens)
    }

    fn new(spec: &[(String, u8)]) -> Result<Self, Box<dyn std::error::Error>> {
        // An automaton cannot look ahead, so a match takes in the byte that ends its token.
        let patterns: Vec<_> = spec.iter().map(|(pattern, _)| format!(r"(?:{pattern})(?:[^0-9A-Za-z]|\z)")).collect();
        let limit = Some(64 << 20);
        let config = dense::Config::new().start_kind(StartKind::Anchored).accelerate(false);
        let dfa = dense::Builder::new()
            .configure(config.dfa_size_limit(limit).determinize_size_limit(limit))
            .syntax(syntax::Config::new().unicode(false).utf8(false))
            .thompson(thompson::Config::new().utf8(false))
            .build_many(&patterns)?;
        let start = dfa.start_state(&start::Config::new().anchored(Anchored::Yes))?;
        Ok(Self { spec: spec.to_vec(), dfa, start })
    }

    /// The length and the mark of the token that `text` starts with.
    #[inline]
    fn find(&self, text: &[u8]) -> Option<(usize, u8)> {
        let (dfa, mut state, mut found) = (&self.dfa, self.start, None);
        'search: {
            for (at, &byte) in text.iter().enumerate() {
                state = dfa.next_state(state, byte);
                if dfa.is_special_state(state) {
                    if dfa.is_dead_state(state) {
                        break 'search;
                    }
                    found = Some((at, state)); // the automaton reports a match one byte late
                }
            }
            state = dfa.next_eoi_state(state);
            if dfa.is_match_state(state) {
                found = Some((text.len(), state));
            }
        }
        let (end, state) = found?;
        let length = end - usize::from(!text[..end].last()?.is_ascii_alphanumeric());
        (length > 0).then(|| (length, self.spec[dfa.match_pattern(state, 0)].1))
    }
}

/// The buffers between the stages.
#[derive(Default)]
pub struct Scratch {
    patterned: Vec<u8>,
    tokenized: Vec<u8>,
    folded: Vec<u8>,
    out: Vec<u8>,
}

pub struct Masks {
    keep: Option<Pattern>,
    pattern: Option<Pattern>,
    tokens: Option<Arc<Tokens>>,
    numbers: bool,
    prose: Option<Prose>,
}

impl Masks {
    pub fn new(spec: &MaskSpec) -> Result<Self, String> {
        Ok(Self {
            keep: spec.keep.as_deref().map(Pattern::new).transpose()?,
            pattern: spec.pattern.as_deref().map(Pattern::new).transpose()?,
            tokens: (!spec.tokens.is_empty()).then(|| Tokens::shared(&spec.tokens)).transpose()?,
            numbers: spec.numbers,
            prose: Prose::new(spec),
        })
    }

    pub fn apply<'a>(&self, text: &[u8], scratch: &'a mut Scratch) -> &'a [u8] {
        scratch.out.clear();
        match &self.keep {
            None => self.mask(text, scratch),
            Some(keep) => keep.cut(text, |piece| match piece {
                Piece::Gap(gap) => self.mask(gap, scratch),
                Piece::Match(kept) | Piece::Unsearched(kept) => scratch.out.extend_from_slice(kept),
            }),
        }
        &scratch.out
    }

    fn mask<'a>(&self, mut text: &'a [u8], scratch: &'a mut Scratch) {
        let Scratch { patterned, tokenized, folded, out } = scratch;
        if let Some(pattern) = &self.pattern {
            patterned.clear();
            pattern.cut(text, |piece| match piece {
                Piece::Match(_) => patterned.push(PATTERN_MARK),
                Piece::Gap(rest) | Piece::Unsearched(rest) => patterned.extend_from_slice(rest),
            });
            text = patterned;
        }
        if self.tokens.is_some() || self.numbers {
            tokenized.clear();
            self.mask_tokens(text, tokenized);
            text = tokenized;
        }
        match &self.prose {
            Some(prose) => prose.rewrite(text, folded, out),
            None => out.extend_from_slice(text),
        }
    }

    /// A token must not touch an ASCII letter or digit. A number may, and its minus sign is removed with it.
    fn mask_tokens(&self, text: &[u8], out: &mut Vec<u8>) {
        let (mut at, mut in_word) = (0, false);
        while let Some(&byte) = text.get(at) {
            let rest = &text[at..];
            let token = self.tokens.as_ref().filter(|_| !in_word && byte.is_ascii_alphanumeric());
            let (length, mark) = match token.and_then(|tokens| tokens.find(rest)) {
                Some(token) => token,
                None if byte.is_ascii_alphabetic() => {
                    let letters = rest.iter().take_while(|byte| byte.is_ascii_alphabetic()).count();
                    out.extend_from_slice(&rest[..letters]);
                    (at, in_word) = (at + letters, true);
                    continue;
                }
                None if self.numbers && byte.is_ascii_digit() => {
                    (rest.iter().take_while(|byte| byte.is_ascii_digit()).count(), NUMBER_MARK)
                }
                None if self.numbers && !in_word && matches!(rest, [b'-', b'0'..=b'9', ..]) => {
                    at += 1;
                    continue;
                }
                None => (1, byte),
            };
            if self.numbers && mark == NUMBER_MARK && out.ends_with(&[NUMBER_MARK, b'.']) {
                out.pop(); // the decimals belong to the number before them
            } else {
                out.push(mark);
            }
            (at, in_word) = (at + length, byte.is_ascii_alphanumeric());
        }
    }
}
