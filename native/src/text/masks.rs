//! Masks remove the parts of a string that should not count in a key, such as numbers and ids.

use std::sync::{Arc, Mutex, PoisonError};

use regex_automata::Anchored;
use regex_automata::dfa::{Automaton, StartKind, dense};
use regex_automata::meta::Regex;
use regex_automata::nfa::thompson;
use regex_automata::util::primitives::StateID;
use regex_automata::util::{start, syntax};

use crate::text::pattern::{Pattern, Piece};
use crate::text::prose::Prose;
use crate::types::{MaskSpec, Token};

const NUMBER_MARK: u8 = 0xf8;
const PATTERN_MARK: u8 = 0xf9;

const SEVERITY_DIGITS: usize = 5;

type BuildError = Box<dyn std::error::Error>;

fn of_bytes() -> syntax::Config {
    syntax::Config::new().unicode(false).utf8(false)
}

fn regex(pattern: &str) -> Result<Regex, BuildError> {
    Ok(Regex::builder().configure(Regex::config().utf8_empty(false)).syntax(of_bytes()).build(pattern)?)
}

/// Finds the first of some tokens that matches.
struct Tokens {
    spec: Vec<Token>,
    tails: Vec<Option<Regex>>,
    dfa: dense::DFA<Vec<u32>>,
    /// The state after each byte that may come before a token.
    starts: [StateID; 256],
}

/// A token at the start of some text. Its first `kept` bytes stay, and the mark replaces the rest.
struct Found<'t> {
    length: usize,
    kept: usize,
    mark: &'t [u8],
}

impl Tokens {
    /// Rules with the same token list share one automaton, because it is large and slow to build.
    fn shared(spec: &[Token]) -> Result<Arc<Self>, String> {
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

    fn new(spec: &[Token]) -> Result<Self, BuildError> {
        // An automaton cannot look around, so a match takes in the byte on each side of its token.
        let patterns: Vec<_> = spec.iter().map(|t| format!("{}(?:{}){}", t.after, t.pattern, t.before)).collect();
        let limit = Some(64 << 20);
        let config = dense::Config::new().start_kind(StartKind::Anchored).accelerate(false);
        let dfa = dense::Builder::new()
            .configure(config.dfa_size_limit(limit).determinize_size_limit(limit))
            .syntax(of_bytes())
            .thompson(thompson::Config::new().utf8(false))
            .build_many(&patterns)?;
        let start = dfa.start_state(&start::Config::new().anchored(Anchored::Yes))?;
        let starts = std::array::from_fn(|byte| dfa.next_state(start, byte as u8));
        let tails =
            spec.iter().map(|token| token.tail.as_ref().map(|tail| regex(&format!(r"(?:{tail})\z"))).transpose());
        Ok(Self { spec: spec.to_vec(), tails: tails.collect::<Result<_, _>>()?, dfa, starts })
    }

    /// The token that `text` starts with, if it comes after the byte `previous`.
    #[inline]
    fn find(&self, previous: u8, text: &[u8]) -> Option<Found<'_>> {
        // The automaton reports a match one byte late, and so two bytes after the token.
        let (dfa, mut state, mut found) = (&self.dfa, self.starts[usize::from(previous)], None);
        'search: {
            for (at, &byte) in text.iter().enumerate() {
                state = dfa.next_state(state, byte);
                if dfa.is_special_state(state) {
                    if dfa.is_dead_state(state) {
                        break 'search;
                    }
                    found = Some((at, state));
                }
            }
            state = dfa.next_state(state, b'\n');
            for (at, state) in [(text.len(), state), (text.len() + 1, dfa.next_eoi_state(state))] {
                if dfa.is_match_state(state) {
                    found = Some((at, state));
                }
            }
        }
        let (end, state) = found.filter(|&(end, _)| end > 1)?;
        let (length, index) = (end - 1, dfa.match_pattern(state, 0).as_usize());
        let kept = self.tails[index].as_ref().map_or(Some(0), |tail| Some(tail.find(&text[..length])?.start()))?;
        Some(Found { length, kept, mark: &self.spec[index].mark })
    }
}

/// The buffers between the stages.
#[derive(Default)]
pub struct Scratch {
    cleaned: Vec<u8>,
    patterned: Vec<u8>,
    tokenized: Vec<u8>,
    folded: Vec<u8>,
    out: Vec<u8>,
}

pub struct Masks {
    severity_fields: Vec<String>,
    remove: Option<Regex>,
    keep: Option<Pattern>,
    pattern: Option<Pattern>,
    tokens: Option<Arc<Tokens>>,
    numbers: bool,
    prose: Option<Prose>,
}

impl Masks {
    /// `keep_bytes` and `pattern_bytes` are the sizes of those two patterns, as for `Pattern::new`.
    pub fn new(spec: &MaskSpec, keep_bytes: usize, pattern_bytes: usize) -> Result<Self, String> {
        Ok(Self {
            severity_fields: spec.severity_fields.clone(),
            remove: spec.remove.as_deref().map(regex).transpose().map_err(|error| error.to_string())?,
            keep: spec.keep.as_deref().map(|keep| Pattern::new(keep, keep_bytes)).transpose()?,
            pattern: spec.pattern.as_deref().map(|pattern| Pattern::new(pattern, pattern_bytes)).transpose()?,
            tokens: (!spec.tokens.is_empty()).then(|| Tokens::shared(&spec.tokens)).transpose()?,
            numbers: spec.numbers,
            prose: Prose::new(spec),
        })
    }

    pub fn apply<'a>(&self, text: &[u8], scratch: &'a mut Scratch) -> &'a [u8] {
        scratch.out.clear();
        match self.remove.as_ref().filter(|remove| remove.is_match(text)) {
            None => self.mask_unkept(text, scratch),
            Some(remove) => {
                let mut cleaned = std::mem::take(&mut scratch.cleaned);
                cleaned.clear();
                remove.split(text).for_each(|gap| cleaned.extend_from_slice(&text[gap]));
                self.mask_unkept(&cleaned, scratch);
                scratch.cleaned = cleaned;
            }
        }
        &scratch.out
    }

    /// Whether this field holds a severity as digits. Of a flat key such as `log.level`, the last part counts.
    #[inline]
    pub fn is_severity(&self, name: &[u8], text: &[u8]) -> bool {
        (1..=SEVERITY_DIGITS).contains(&text.len()) && text.iter().all(u8::is_ascii_digit) && {
            let last = name.rsplit(|&byte| byte == b'.').next().unwrap_or(name);
            self.severity_fields.iter().any(|field| field.as_bytes().eq_ignore_ascii_case(last))
        }
    }

    fn mask_unkept(&self, text: &[u8], scratch: &mut Scratch) {
        match &self.keep {
            None => self.mask(text, scratch),
            Some(keep) => keep.cut(text, |piece| match piece {
                Piece::Gap(gap) => self.mask(gap, scratch),
                Piece::Match(kept) | Piece::Unsearched(kept) => scratch.out.extend_from_slice(kept),
            }),
        }
    }

    fn mask<'a>(&self, mut text: &'a [u8], scratch: &'a mut Scratch) {
        let Scratch { patterned, tokenized, folded, out, .. } = scratch;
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

    /// Unlike a token, a number may touch a letter.
    fn mask_tokens(&self, text: &[u8], out: &mut Vec<u8>) {
        let (mut at, mut copied, mut previous) = (0, 0, b'\n');
        while let Some(&byte) = text.get(at) {
            let rest = &text[at..];
            let run = |is_part: fn(&u8) -> bool| rest.iter().take_while(|byte| is_part(byte)).count();
            let token = self.tokens.as_ref().and_then(|tokens| tokens.find(previous, rest));
            let found = match byte {
                _ if token.is_some() => token,
                _ if !self.numbers => None,
                b'0'..=b'9' => Some(Found { length: run(u8::is_ascii_digit), kept: 0, mark: &[NUMBER_MARK] }),
                NUMBER_MARK => Some(Found { length: 1, kept: 0, mark: &[NUMBER_MARK] }),
                b'-' | b'+' if !previous.is_ascii_alphanumeric() => {
                    rest.get(1).is_some_and(u8::is_ascii_digit).then_some(Found { length: 1, kept: 0, mark: &[] })
                }
                _ => None,
            };
            if let Some(Found { length, kept, mark }) = found {
                out.extend_from_slice(&text[copied..at + kept]);
                mark.iter().for_each(|&byte| self.push(byte, out));
                (at, copied) = (at + length, at + length);
            } else {
                at += run(u8::is_ascii_alphabetic).max(1);
            }
            previous = text[at - 1];
        }
        out.extend_from_slice(&text[copied..]);
    }

    #[inline]
    fn push(&self, byte: u8, out: &mut Vec<u8>) {
        match out[..] {
            [.., NUMBER_MARK, b'.' | b','] if byte == NUMBER_MARK && self.numbers => {
                out.pop(); // these digits belong to the number before them
            }
            _ => out.push(byte),
        }
    }
}
