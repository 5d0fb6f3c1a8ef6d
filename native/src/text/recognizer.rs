//! Steps through a table of the formats of multi-line events. `recognizer.py` describes the methods.

use std::sync::OnceLock;

use super::pattern::Choice;

const MOST_PREFIXES: usize = 3;
pub const BETWEEN_EVENTS: usize = 0;
pub const ABOUT_TROUBLE: usize = 1;

/// `Action` in `sidecar/kernel/types.py`.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub enum Action {
    Close,
    Open,
    Join,
    Frame,
    Dump,
    Pend,
    Guess,
    Near,
}

const ACTIONS: [Action; 8] =
    [Action::Close, Action::Open, Action::Join, Action::Frame, Action::Dump, Action::Pend, Action::Guess, Action::Near];

struct State {
    patterns: Vec<String>,
    /// It is built on first use, because that takes milliseconds and most logs reach few states.
    choice: OnceLock<Choice>,
    steps: Vec<(Action, usize)>,
}

impl State {
    #[inline]
    fn first(&self, text: &[u8]) -> Option<((Action, usize), usize)> {
        let choice = self.choice.get_or_init(|| Choice::new(&self.patterns).expect("the table's patterns are valid"));
        choice.first(text).map(|(at, end)| (self.steps[at], end))
    }
}

pub struct Recognizer {
    states: Vec<State>,
    any_prefix: Choice,
    /// For each prefix, what comes before the writer's name, and that name.
    prefixes: Vec<[Choice; 2]>,
}

impl Recognizer {
    /// Returns None if an action or a prefix is invalid.
    pub fn new(states: &[Vec<(String, usize, usize)>], prefixes: &[[String; 3]]) -> Option<Self> {
        let step = |&(_, action, next): &(String, usize, usize)| Some((*ACTIONS.get(action)?, next));
        let state = |steps: &Vec<(String, usize, usize)>| {
            let patterns = steps.iter().map(|(pattern, ..)| pattern.clone()).collect();
            Some(State { patterns, choice: OnceLock::new(), steps: steps.iter().map(step).collect::<Option<_>>()? })
        };
        let parts = |[before, name, _]: &[String; 3]| Some([Choice::new([before])?, Choice::new([name])?]);
        Some(Self {
            states: states.iter().map(state).collect::<Option<_>>()?,
            any_prefix: Choice::new(prefixes.iter().map(|parts| parts.concat()))?,
            prefixes: prefixes.iter().map(parts).collect::<Option<_>>()?,
        })
    }

    #[inline]
    pub fn split<'a>(&self, mut text: &'a [u8], writer: &mut Vec<u8>) -> &'a [u8] {
        writer.clear();
        while let [rest @ .., b'\r' | b'\n'] = text {
            text = rest;
        }
        for _ in 0..MOST_PREFIXES {
            let Some((index, end)) = self.any_prefix.first(text) else { break };
            let [before, name] = &self.prefixes[index];
            let named = &text[before.first(text).map_or(0, |(_, start)| start.min(end))..end];
            writer.extend_from_slice(&named[..name.first(named).map_or(0, |(_, length)| length)]);
            writer.push(0);
            text = &text[end..];
        }
        text
    }

    pub fn step(&self, state: usize, text: &[u8]) -> (Action, usize, usize) {
        match self.states.get(state).and_then(|own| own.first(text)) {
            Some(((action, next), end)) if action != Action::Close => (action, next, end),
            _ if state == BETWEEN_EVENTS => (Action::Open, BETWEEN_EVENTS, 0),
            _ => self.step(BETWEEN_EVENTS, text),
        }
    }
}
