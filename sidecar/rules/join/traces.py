"""The lines of which stack traces are made, as a state machine."""

import functools
from collections.abc import Sequence
from typing import Literal

from sidecar import kernel

# What a line does to the open event of its source. It joins it, along with any pending lines; or joins it and ends it;
# or is pending until a later line joins; or closes it, and is not part of it.
Action = Literal["join", "end", "pend", "close"]

_ANY, _BLANK, _INDENTED = r"", r"^\s*$", r"^[ \t]+\S"
_LOG_LINE = r"^\[?(?:\d{4}[-/]\d\d[-/]\d\d|\d\d:\d\d:\d\d|[IWEF]\d{4} |(?:TRACE|DEBUG|INFO|WARN|WARNING|ERROR)\b)"
_JAVA_EXCEPTION = (
    r'^Exception in thread "|^(?:[a-z_]\w*\.)+[A-Z][\w$]*(?:: |\s*$)'
    r"|(?:^|\s[\w$]+\.)[\w$.]*(?:Exception|Error|Throwable)(?::|\s*$)"
)
_JAVA_CAUSE = r"^\s*(?:Caused by|Suppressed|Wrapped by): "
_JAVA_FRAME = r"^\s+(?:at \S.*\(.*\)|\.\.\. \d+ (?:more|common frames omitted)|\[CIRCULAR REFERENCE)"
_PYTHON_GROUP = r"^ *\+ Exception Group Traceback \(most recent call last\):\s*$"
_PYTHON_TRACEBACK = r"Traceback \(most recent call last\):\s*$"
_PYTHON_EXCEPTION = r"^[A-Za-z_][\w.<>]*(?:: |:?\s*$)"
_PYTHON_CHAIN = r"^(?:During handling of the above exception|The above exception was the direct cause)"
_GO_PANIC = r"^(?:panic|fatal error|SIG[A-Z]+): |http2?: panic serving "
_GO_ROUTINE = r"^(?:goroutine \d+ .*\[.*\]|runtime stack):\s*$"

# For each language, the lines that open a trace, each with the state that the trace is then in.
_OPENINGS = {
    "java": [(_JAVA_FRAME, "java frames"), (_JAVA_CAUSE, "java message"), (_JAVA_EXCEPTION, "java message")],
    "python": [
        (_PYTHON_GROUP, "python group"),
        (_PYTHON_TRACEBACK, "python frames"),
        (r'^  File ".*", line \d', "python frames"),  # a syntax error in the main script has no heading
        (_PYTHON_CHAIN, "python chain"),
    ],
    "go": [
        (_GO_PANIC, "go message"),
        (r"^runtime: goroutine stack exceeds", "go overflow"),
        (_GO_ROUTINE, "go frames"),
    ],
}

_Steps = list[tuple[str, Action, str]]
_JAVA: _Steps = [(_JAVA_FRAME, "join", "java frames"), (_JAVA_CAUSE, "join", "java message")]
_PYTHON_AFTER: _Steps = [
    (_PYTHON_CHAIN, "join", "python chain"),
    (_LOG_LINE, "close", ""),
    (_ANY, "pend", "python after"),  # it is part of a message only if a chained exception follows
]
_PYTHON_MEMBERS: _Steps = [(r"^ +\+-+\s*$", "join", "python group end"), (r"^ +(?:\||\+-)", "join", "python group")]

# For each state, the first pattern that a line matches gives its action and the next state. Any other line closes.
# No state depends on a blank line, because some shippers drop those.
_STATES: dict[str, _Steps] = {
    "java message": [*_JAVA, (_LOG_LINE, "close", ""), (_ANY, "pend", "java message")],
    "java frames": _JAVA,
    "python frames": [
        (_PYTHON_GROUP, "close", ""),
        (_INDENTED, "join", "python frames"),
        (_PYTHON_EXCEPTION, "join", "python message"),
        (_BLANK, "pend", "python frames"),
    ],
    "python message": [(_PYTHON_GROUP, "close", ""), (_INDENTED, "join", "python message"), *_PYTHON_AFTER],
    "python group": [*_PYTHON_MEMBERS, (_LOG_LINE, "close", ""), (_ANY, "pend", "python group")],
    "python group end": [*_PYTHON_MEMBERS, *_PYTHON_AFTER],
    "python after": _PYTHON_AFTER,
    "python chain": [
        (_BLANK, "join", "python chain"),
        (_PYTHON_GROUP, "join", "python group"),
        (_PYTHON_TRACEBACK, "join", "python frames"),
        (_PYTHON_EXCEPTION, "join", "python message"),
    ],
    "go overflow": [(r"^runtime: ", "join", "go overflow"), (_GO_PANIC, "join", "go message")],
    "go message": [
        (_GO_ROUTINE, "join", "go frames"),
        (r"^(?:\t|\[signal |PC=0x)", "join", "go message"),
        (_LOG_LINE, "close", ""),
        (_ANY, "pend", "go message"),
    ],
    "go frames": [
        (r"^\t(?:.*:\d+(?:\s|$)|goroutine running on other thread)|^\.\.\..* elided\.\.\.", "join", "go frames"),
        (r"^(?:created by \S|[^\s(]\S*\(.*\)\s*$|\[originating from goroutine )", "pend", "go frames"),
        (_GO_ROUTINE, "join", "go frames"),
        (r"^(?:\w{2,6} +0x[0-9a-f]+|-----)\s*$", "join", "go frames"),  # registers
        (r"^exit status \d+\s*$", "end", ""),
        (_BLANK, "pend", "go frames"),
    ],
}

_compiled = functools.cache(kernel.Pattern)


def opening(languages: Sequence[str]) -> kernel.Pattern | None:
    """Matches every line that opens a trace in one of these languages. None if no trace has such a language."""
    patterns = [pattern for language in languages for pattern, _ in _OPENINGS.get(language, ())]
    return _compiled("|".join(patterns)) if patterns else None


def first_state(languages: Sequence[str], line: bytes) -> str:
    """The state of the trace that this line opens. It is empty if the line opens none."""
    for language in languages:
        for pattern, state in _OPENINGS.get(language, ()):
            if _compiled(pattern).found_in(line):
                return state
    return ""


def step(state: str, line: bytes) -> tuple[Action, str]:
    """What a line does to a trace, and the trace's state after it."""
    for pattern, action, following in _STATES[state]:
        if _compiled(pattern).found_in(line):
            return action, following
    return "close", ""
