//! Steps through a table of the formats of multi-line events. `recognizer.py` describes the methods.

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
    choice: Choice,
    steps: Vec<(Action, usize)>,
}

pub struct Recognizer {
    states: Vec<State>,
    any_prefix: Choice,
    /// For each prefix, what comes before the writer's name, and that name.
    prefixes: Vec<[Choice; 2]>,
}

impl Recognizer {
    /// Returns None if the table is invalid.
    pub fn new(states: &[Vec<(String, usize, usize)>], prefixes: &[[String; 3]]) -> Option<Self> {
        let step = |&(_, action, next): &(String, usize, usize)| Some((*ACTIONS.get(action)?, next));
        let state = |steps: &Vec<(String, usize, usize)>| {
            let choice = Choice::new(steps.iter().map(|(pattern, ..)| pattern))?;
            Some(State { choice, steps: steps.iter().map(step).collect::<Option<_>>()? })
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
        let found = self.states.get(state).and_then(|own| own.choice.first(text).map(|(at, end)| (own.steps[at], end)));
        match found {
            Some(((action, next), end)) if action != Action::Close => (action, next, end),
            _ if state == BETWEEN_EVENTS => (Action::Open, BETWEEN_EVENTS, 0),
            _ => self.step(BETWEEN_EVENTS, text),
        }
    }
}
