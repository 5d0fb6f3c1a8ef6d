//! Tells whether a line continues the stack trace, or other multi-line event, that the line before it belongs to.

/// What the lines so far have been.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum State {
    #[default]
    Plain,
    Error,
    Trace,
    Python,
    PythonEnded,
    PythonChained,
    Go,
}

#[inline(always)]
fn starts(message: &[u8], starts: &[&[u8]]) -> bool {
    starts.iter().any(|start| message.starts_with(start))
}

fn is_exception(message: &[u8]) -> bool {
    let length =
        message.iter().take_while(|byte| byte.is_ascii_alphanumeric() || matches!(byte, b'_' | b'.' | b'$')).count();
    let (name, rest) = message.split_at(length);
    let is_named = name.ends_with(b"Exception") || name.ends_with(b"Error") || name.ends_with(b"Throwable");
    (is_named && matches!(rest, [] | [b':', ..])) || message.starts_with(b"Exception in thread ")
}

fn is_go_frame(message: &[u8]) -> bool {
    let (word, rest) = message.split_at(message.iter().take_while(|&&byte| byte != b' ').count());
    let is_call = word.iter().skip(1).any(|&byte| byte == b'(') && message.ends_with(b")");
    let is_register =
        !word.is_empty() && rest[rest.iter().take_while(|&&byte| byte == b' ').count()..].starts_with(b"0x");
    is_call || is_register || starts(message, &[b"created by ", b"exit status ", b"..."])
}

/// As zap prints it above each frame.
fn is_function(message: &[u8]) -> bool {
    let is_name = message.iter().all(|byte| byte.is_ascii_alphanumeric() || b"_./*()-".contains(byte));
    is_name && message.contains(&b'.') && message[0].is_ascii_lowercase()
}

/// Whether the line continues an event in this state, and the state after it.
#[inline]
pub fn follow(state: State, message: Option<&[u8]>, is_error: bool) -> (bool, State) {
    let alone = (false, if is_error { State::Error } else { State::Plain });
    let Some(mut message) = message else { return alone };
    while let [rest @ .., b'\r' | b'\n'] = message {
        message = rest;
    }
    if message.is_empty() && state == State::Plain {
        alone
    } else if message.is_empty()
        || starts(message, &[b"\t", b"  ", b" at ", b"Caused by: ", b"[signal ", b"PC=0x", b" ---> ", b"--- End of "])
    {
        (true, state.max(State::Trace))
    } else if message.starts_with(b"Traceback (most recent call last)") {
        (matches!(state, State::Error | State::PythonChained), State::Python)
    } else if state == State::Python {
        (true, State::PythonEnded)
    } else if state == State::PythonEnded
        && starts(message, &[b"During handling of the above", b"The above exception was"])
    {
        (true, State::PythonChained)
    } else if starts(message, &[b"goroutine ", b"runtime stack"]) && message.ends_with(b":") {
        (matches!(state, State::Error | State::Trace | State::Go), State::Go)
    } else if state == State::Go && is_go_frame(message) {
        (true, State::Go)
    } else if matches!(state, State::Error | State::Trace) && is_function(message) {
        (true, State::Trace)
    } else if is_exception(message) {
        (state == State::Error, State::Trace)
    } else {
        alone
    }
}
