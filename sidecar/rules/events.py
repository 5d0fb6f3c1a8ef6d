"""The formats of multi-line events, as a state machine. `join` and `condense` both read lines with it.

To add a format, give it some `_OPENINGS` and any `_STATES` that it needs, and put a real event in `tests/data/traces`.
Patterns are in RE2's syntax. They match from the start of a line, after any of the `_PREFIXES`.
"""

import functools
from collections.abc import Sequence

from sidecar import kernel
from sidecar.kernel.types import Action

CLOSE, OPEN, JOIN, FRAME, DUMP, PEND, GUESS, NEAR = Action
_Step = tuple[str, Action, str]  # a pattern, what a line that matches it does, and the state after that line
_Table = tuple[list[list[tuple[str, Action, int]]], Sequence[tuple[str, str, str]]]  # what a `Recognizer` takes

# What a transport or a server repeats on each line: a part that changes, a part that names the writer, and the rest.
_ISO_TIME = r"\d{4}-\d\d-\d\dT[\d:.]+(?:Z|[+-][\d:]+)"
_SYSLOG_TIME = rf"(?:<\d+>)?(?:[A-Z][a-z]{{2}} [ \d]\d \d\d:\d\d:[\d.]+|{_ISO_TIME}) "
_PREFIXES = (
    (rf"{_ISO_TIME} ", r"std(?:out|err)", r" [FP](?: |$)"),  # CRI
    (_SYSLOG_TIME, r"(?:[\w.-]+ )?[\w./@()-]+\[[\w.]+\]", r":(?: \[\d+-\d+\])?(?: |$)"),  # syslog, journalctl, Heroku
    (_SYSLOG_TIME, r"[a-z0-9][\w.-]* [\w./@-]+", r":(?: |$)"),  # syslog with no pid
    (r"<\d+>1 \S+ ", r"\S+ \S+ \S+", r" \S+ (?:-|(?:\[[^\]]*\])+)(?: |$)"),  # RFC 5424
    (r"(?:\x1b\[\d+m)?", r"[a-z][\w.-]*", r" +\|(?:\x1b\[0m)?(?: (?:\x1b\[0m)?|$)"),  # Compose, Foreman
    ("", r"\[pod/\S+\]", r"(?: |$)"),  # kubectl logs --prefix
    (r"\d{4}-\d\d-\d\dT[\d:]+\.\d{9}Z", "", r"(?: |$)"),  # docker logs --timestamps
    (r"\d{4}-\d\d-\d\d [\d:.]+ [\w+-]+ ", r"\[\d+", r"(?:-\d+)?\]:? (?:\[\d+-\d+\] )?(?:\S*@\S* )?"),  # Postgres
    (r"(?:[EF], \[[^\]]+\] +[A-Z]+ -- \w*: )?", r"\[[0-9a-f-]{32,36}\]", r"(?: |$)"),  # a request's tag in Rails
)

_ANY, _BLANK, _INDENTED = r"", r"\s*$", r"(?:[ \t]+|#011)\S"  # rsyslog writes a tab as #011
_IN = r"(?:\s|#011)+"
_ANYWHERE = r"(?s:.*)"  # only `join` looks for such a pattern in every line; `condense` does so in lines about trouble
_LOG_LINE = (
    r"\W{0,2}\d[\d:./-]{4}|(?:\S+ +){0,3}\S*\d\d:\d\d:\d\d|[IWEF]\d{4} |<\d+>|\{\"|[\w.]+=\S+ +[\w.]+="
    r"|\W?(?:TRACE|DEBUG|INFO|NOTICE|WARN|WARNING|ERROR|FATAL|CRITICAL)\b|(?:GET|POST|PUT|DELETE) /"
)
_CLOSING = r"[\]})]+[,;]?\s*$"

_THROWN = r"[\w$.]*(?:Exception|Error|Throwable)"
_EXCEPTION = rf"{_THROWN}(?: \[\w+\]| \(\w+\))?(?::|\s*$)"
_NAMES_EXCEPTION = rf"{_ANYWHERE}\s(?:[\w$]+\.{_THROWN}(?::|\s*$)|[A-Z]{_THROWN}: )"
_CAUSE = rf"(?:{_IN})?(?:(?:Caused by|Suppressed|Wrapped by):(?: |\s*$)|---> )"
_AT = rf"{_IN}(?:eval )?at (?:\S.*\(.*\).*|\S.*:\d+.*|\S+\s*$)"  # the JVM, .NET and JavaScript
_OMITTED = (
    rf"{_IN}(?:\.\.\. \d+ (?:more|common frames omitted|lines matching)|\[CIRCULAR REFERENCE)|\s*--- End of |\s*<---"
)
_NUMBERED = r"#\d+ +(?:\{main\}|\S.*?\(\d+\): [^(]*|\[internal function\]: [^(]*|\S.* \(\S+\))"  # PHP and Dart
_PHP_HEADING = r"(?:PHP )?Stack trace:\s*$|\[stacktrace\]\s*$"
_PYTHON_GROUP = r" *\+ Exception Group Traceback \(most recent call last\):\s*$"
_PYTHON_TRACEBACK = r"Traceback \(most recent call last\):\s*$"
_PYTHON_FRAME = r' +(?:\| +)?File ".*", line \d+'
_PYTHON_EXCEPTION = r"[A-Za-z_][\w.<>]*(?:: |:?\s*$)"
_PYTHON_CHAIN = r"During handling of the above exception|The above exception was the direct cause"
_GO_PANIC = r"(?:panic|fatal error|SIG[A-Z]+): "
_GO_ROUTINE = r"(?:goroutine \d+ .*\[.*\]|runtime stack):\s*$"
_GO_FRAME = r"(?:\t|#011).*:\d+\b"
_GO_FUNCTION = r"[a-z][\w/*()-]*\.[\w./*()\[\]-]*\s*$"  # as zap prints it above each frame
_RUBY_PLACE = r"\S+:\d+:in [`'][^']*'"
_RUBY_FRAME = rf"(?:{_IN}(?:\d+: )?(?:from )?)?(?:\S+ \(\S+\) )?{_RUBY_PLACE}\s*$|{_IN}from \S+:\d+"
_RUST_HEADING = r"[Ss]tack backtrace:\s*$"
_RUST_NOTE = r"note: (?:run with `RUST_BACKTRACE|Some details are omitted)"
_ELIXIR_FRAME = r" {4,}(?:\(\w+(?: \S+)?\) \S.*|\S+\.(?:exs?|erl):\d+: .*)"
_ERLANG_FRAME = r" +in (?:function|call from|operator) .*"
_POSTGRES_ENTRY = r"(?:ERROR|FATAL|PANIC|WARNING|NOTICE|LOG):  \S"
_POSTGRES_DETAIL = r"(?:\S+ +){0,6}?\S*(?:DETAIL|HINT|QUERY|CONTEXT|LOCATION|STATEMENT):  "

_AT_FRAMES: list[_Step] = [
    (rf"{_AT} \{{\s*$", FRAME, "properties"),
    (_AT, FRAME, "frames"),
    (_OMITTED, JOIN, "frames"),
    (_CAUSE, JOIN, "message"),
]
_NUMBERED_FRAMES: list[_Step] = [(_PHP_HEADING, JOIN, "numbered frames"), (_NUMBERED, FRAME, "numbered frames")]

# The lines with which each format may start. Those that do not OPEN are from the middle of an event, so `condense`
# takes them to continue whatever line came before.
_OPENINGS: dict[str, list[_Step]] = {
    "java": [
        *_AT_FRAMES,
        (rf'Exception in thread "|(?:[a-z_]\w*\.)+[A-Z][\w$]*(?:: |\s*$)|{_EXCEPTION}', OPEN, "message"),
        (_NAMES_EXCEPTION, OPEN, "message"),
    ],
    "dotnet": [
        *_AT_FRAMES,
        (rf"Unhandled [Ee]xception[.:] +\S|{_EXCEPTION}|Stack overflow\.\s*$|Process terminated\.", OPEN, "message"),
        (r"(?:fail|crit|warn): \S+\[\d+\]\s*$", OPEN, "indented"),
        (_NAMES_EXCEPTION, OPEN, "message"),
    ],
    "node": [
        *_AT_FRAMES,
        (rf"\[{_THROWN}\b.*\] \{{\s*$", OPEN, "properties"),
        (rf"(?:Uncaught |\[)?{_EXCEPTION}", OPEN, "message"),
        (r"(?:node:\S+|\S+\.[cm]?[jt]s|\[eval\]):\d+\s*$", OPEN, "node source"),
        (_NAMES_EXCEPTION, OPEN, "message"),
    ],
    "python": [
        (_PYTHON_GROUP, OPEN, "python group"),
        (_PYTHON_TRACEBACK, OPEN, "python frames"),
        (r'  File ".*", line \d+', FRAME, "python frames"),  # a syntax error in the main script has no heading
        (_PYTHON_CHAIN, JOIN, "python chain"),
        (r"Exception (?:in thread [^\"].*:\s*$|ignored )", OPEN, "python chain"),
        (_ANYWHERE + _PYTHON_TRACEBACK, OPEN, "python frames"),
    ],
    "go": [
        (_GO_PANIC, OPEN, "go message"),
        (r"runtime: goroutine stack exceeds", OPEN, "go overflow"),
        (_GO_ROUTINE, OPEN, "go frames"),
        (rf"{_ANYWHERE}http2?: panic serving ", OPEN, "go message"),
    ],
    "ruby": [
        (_RUBY_FRAME, FRAME, "ruby frames"),
        (rf"{_RUBY_PLACE}: | ?[A-Z][\w:]*(?:Error|Exception|::\w+) \(.*(?:\):|[^)])\s*$", OPEN, "message"),
        (r"#<Thread:.* terminated with exception", OPEN, "heading"),
    ],
    "php": [
        *_NUMBERED_FRAMES,
        (r"(?:PHP )?(?:Fatal|Parse) error: |PHP (?:Warning|Notice): |exception '\S+' with message ", OPEN, "message"),
        (rf"{_ANYWHERE}(?:PHP Fatal error: |\"exception\":\"\[object\] )", OPEN, "message"),
        (_NAMES_EXCEPTION, OPEN, "message"),
    ],
    "rust": [
        (r"thread '.*' (?:\(\d+\) )?panicked at .*:\d+:\s*$", OPEN, "heading"),
        (r"thread '.*' (?:\(\d+\) )?(?:panicked at|has overflowed)", OPEN, "message"),
        (_RUST_HEADING, JOIN, "rust frames"),
    ],
    "elixir": [
        (r"\*\* \([\w. #<>]+\) ", OPEN, "elixir"),
        (_ELIXIR_FRAME, FRAME, "elixir"),
        (rf"{_ANYWHERE}\[error\] (?:GenServer|Task|Process|#PID)\b.*(?:terminat|raised an exception)", OPEN, "elixir"),
        (rf"{_ANYWHERE}\[error\] \*\* \(", OPEN, "elixir"),
    ],
    "erlang": [
        (r"=[A-Z]+ REPORT====", OPEN, "erlang heading"),
        (r"(?:\*\*|escript:) exception \w+: |\*\* Generic server |Error in process <", OPEN, "erlang"),
    ],
    "dart": [(r"Unhandled exception:\s*$", OPEN, "heading"), *_NUMBERED_FRAMES],
    "postgres": [
        (_POSTGRES_ENTRY, OPEN, "postgres"),
        (_POSTGRES_DETAIL, JOIN, "postgres"),
        (rf"{_ANYWHERE}\b{_POSTGRES_ENTRY}", OPEN, "postgres"),
    ],
    "mysql": [
        (r"# Time: \d", OPEN, "mysql time"),
        (r"# User@Host: ", OPEN, "mysql query"),
        (r"LATEST DETECTED DEADLOCK|\*\*\* \(1\) TRANSACTION:", OPEN, "mysql deadlock"),
    ],
    "json": [(r"[\[{]\s*$", OPEN, "json"), (rf"{_ANYWHERE}[ :=][\[{{]\s*$", OPEN, "json")],
}

_OTHER_EVENT: _Step = ("another event", CLOSE, "")  # stands for the openings of the formats in use


def _prose(state: str) -> list[_Step]:
    """The rest of a message, which may be any text."""
    return [_OTHER_EVENT, (f"{_BLANK}|{_INDENTED}", PEND, state), (_LOG_LINE, CLOSE, ""), (_ANY, GUESS, state)]


_PYTHON_AFTER: list[_Step] = [(_PYTHON_CHAIN, JOIN, "python chain"), *_prose("python after")]
_PYTHON_MEMBERS: list[_Step] = [
    (r" +\+-+\s*$", JOIN, "python group end"),
    (_PYTHON_FRAME, FRAME, "python group"),
    (r" +(?:\||\+-)", JOIN, "python group"),
]
_NODE_END: _Step = (r"Node\.js v\d", JOIN, "")

# In each state, the first pattern that a line matches counts, and any other line closes. The state "" ends the event.
# No state depends on a blank line, because some shippers drop those.
_STATES: dict[str, list[_Step]] = {
    "heading": [(_ANY, JOIN, "message")],
    "message": [
        *_AT_FRAMES,
        *_NUMBERED_FRAMES,
        (_RUBY_FRAME, FRAME, "ruby frames"),
        (_RUST_HEADING, JOIN, "rust frames"),
        (f"{_RUST_NOTE}|fatal runtime error: ", JOIN, ""),
        (r" +nested exception is:\s*$", JOIN, "heading"),
        _NODE_END,
        *_prose("message"),
    ],
    "frames": [*_AT_FRAMES, _NODE_END, (_BLANK, PEND, "frames")],
    "properties": [(_INDENTED, JOIN, "properties"), (_CLOSING, JOIN, "frames")],
    "node source": [(r"\s*\^+\s*$", JOIN, "node thrown"), (_LOG_LINE, CLOSE, ""), (_ANY, GUESS, "node source")],
    "node thrown": [(_BLANK, PEND, "node thrown"), (_LOG_LINE, CLOSE, ""), (_ANY, JOIN, "message")],
    "numbered frames": [
        *_NUMBERED_FRAMES,
        (
            r"#\d+ |PHP +\d+\. |<asynchronous suspension>|\.\.\.\s*$|  thrown in |\"\} *(?:\[\])?\s*$",
            DUMP,
            "numbered frames",
        ),
        (r"Next [\w\\]+: |\[previous exception\] ", JOIN, "message"),
        (_BLANK, PEND, "numbered frames"),
    ],
    "python frames": [
        (_PYTHON_GROUP, CLOSE, ""),
        (_PYTHON_FRAME, FRAME, "python frames"),
        (_INDENTED, JOIN, "python frames"),
        (_PYTHON_EXCEPTION, JOIN, "python message"),
        (_BLANK, PEND, "python frames"),
    ],
    "python message": [(_PYTHON_GROUP, CLOSE, ""), (_INDENTED, JOIN, "python message"), *_PYTHON_AFTER],
    "python group": [*_PYTHON_MEMBERS, *_prose("python group")],
    "python group end": [*_PYTHON_MEMBERS, *_PYTHON_AFTER],
    "python after": _PYTHON_AFTER,
    "python chain": [
        (_BLANK, JOIN, "python chain"),
        (_PYTHON_GROUP, JOIN, "python group"),
        (_PYTHON_TRACEBACK, JOIN, "python frames"),
        (_PYTHON_EXCEPTION, JOIN, "python message"),
    ],
    "go overflow": [(r"runtime: ", DUMP, "go overflow"), (_GO_PANIC, JOIN, "go message")],
    "go message": [
        (_GO_ROUTINE, DUMP, "go frames"),
        (r"\t|#011|\[signal |PC=0x", JOIN, "go message"),
        *_prose("go message"),
    ],
    "go frames": [
        (_GO_FRAME, FRAME, "go frames"),
        (_EXCEPTION, CLOSE, ""),
        (rf"{_GO_ROUTINE}|\t(?:/|goroutine running on other thread)|\.\.\..* elided\.\.\.", DUMP, "go frames"),
        (
            rf"created by \S|[^\s(]\S*\(.*\)\s*$|\[originating from goroutine |{_GO_FUNCTION}|{_BLANK}",
            PEND,
            "go frames",
        ),
        (r"(?:\w{2,6} +0x[0-9a-f]+|-----)\s*$", DUMP, "go frames"),  # registers
        (r"exit status \d+\s*$", JOIN, ""),
    ],
    "ruby frames": [
        (_RUBY_FRAME, FRAME, "ruby frames"),
        (rf"{_IN}\.\.\. \d+ levels\.\.\.", DUMP, "ruby frames"),
        (r"Caused by:|Information for cause: ", JOIN, "message"),
        (rf"{_RUBY_PLACE}: ", GUESS, "message"),  # a cause looks like a new exception
    ],
    "rust frames": [
        (r" +\d+: +0x", DUMP, "rust frames"),
        (r" +(?:\d+: |at )\S.*", FRAME, "rust frames"),
        (_RUST_NOTE, JOIN, ""),
    ],
    "elixir": [
        (_ELIXIR_FRAME, FRAME, "elixir"),
        (r"(?:Last message|State|Function|Server|Request|Process Label)(?: \(.*\))?: |Client \S+ is ", JOIN, "elixir"),
        (r"\*\* \(", GUESS, "elixir"),
        (_INDENTED, JOIN, "elixir"),
        *_prose("elixir"),
    ],
    "erlang heading": [(_ANY, JOIN, "erlang")],
    "erlang": [(_ERLANG_FRAME, FRAME, "erlang"), (rf"\*\* |\{{+[a-z']|{_INDENTED}", JOIN, "erlang"), *_prose("erlang")],
    "postgres": [(rf"{_POSTGRES_DETAIL}|\t|#011|  ", JOIN, "postgres")],
    "mysql time": [(r"# User@Host: ", JOIN, "mysql query")],
    "mysql query": [
        (r"# (?:Time|User@Host): ", CLOSE, ""),
        (r"#|use \S+;|SET timestamp=", JOIN, "mysql query"),
        (r".*;\s*$", JOIN, ""),
        (_ANY, PEND, "mysql query"),
    ],
    "mysql deadlock": [
        (r"\*\*\* WE ROLL BACK ", JOIN, ""),
        (r"\*\*\* ", JOIN, "mysql deadlock"),
        (_ANY, PEND, "mysql deadlock"),
    ],
    "json": [(_INDENTED, JOIN, "json"), (r"[\]}], *[\[{]\s*$", JOIN, "json"), (_CLOSING, JOIN, "")],
    "indented": [(_AT, FRAME, "indented"), (_INDENTED, JOIN, "indented"), (_BLANK, PEND, "indented")],
}


def _table(states: dict[str, list[_Step]]) -> _Table:
    numbers = {name: number for number, name in enumerate(states)}
    table = [[(pattern, action, numbers[state]) for pattern, action, state in steps] for steps in states.values()]
    return table, _PREFIXES


def _openings(formats: Sequence[str]) -> list[_Step]:
    """Those that match anywhere in a line come last, because they are the least sure."""
    steps = dict.fromkeys(step for name, own in _OPENINGS.items() if name in formats for step in own)
    return sorted(steps, key=lambda step: step[0].startswith(_ANYWHERE))


def _replacing_other_event(steps: list[_Step], others: list[_Step]) -> list[_Step]:
    return [each for step in steps for each in (others if step == _OTHER_EVENT else [step])]


def _closing(openings: list[_Step]) -> list[_Step]:
    """JSON may be part of a message."""
    return [(pattern, CLOSE, "") for pattern, _, state in openings if state != "json"]


@functools.lru_cache(maxsize=16)
def any_opening(formats: tuple[str, ...]) -> kernel.Pattern:
    """Matches every line that opens an event in one of these formats."""
    prefixes = "|".join("".join(parts) for parts in _PREFIXES)
    openings = "|".join(pattern for pattern, _, _ in _openings(formats))
    return kernel.Pattern(f"^(?:{prefixes})*(?:{openings})")


@functools.lru_cache(maxsize=16)
def for_join(formats: tuple[str, ...]) -> kernel.Recognizer:
    """An event starts only at an opening of one of these formats."""
    openings = _openings(formats)
    states = {name: _replacing_other_event(steps, _closing(openings)) for name, steps in _STATES.items()}
    return kernel.Recognizer(*_table({"": [(pattern, OPEN, state) for pattern, _, state in openings], **states}))


@functools.cache
def for_condense() -> kernel.Recognizer:
    return kernel.Recognizer(*condense_table())


def condense_table() -> _Table:
    """Any line starts an event. An indented line continues it, and so does a trace after a line about trouble."""
    every = _openings(list(_OPENINGS))
    quick = [step for step in every if not step[0].startswith(_ANYWHERE)]
    thrown = [step for step in quick if step[1] == OPEN and not step[2].startswith(("postgres", "mysql", "indented"))]
    middles = [step for step in quick if step[1] != OPEN]
    states = {name: _replacing_other_event(steps, _closing(quick)) for name, steps in _STATES.items()}
    guesses: list[_Step] = [(pattern, GUESS, state) for pattern, _, state in thrown if state != "json"]
    states["message"] = _replacing_other_event(_STATES["message"], [*guesses, *_closing(quick)])
    states["indented"] = [
        *middles,
        *_STATES["indented"],
        (_EXCEPTION, CLOSE, ""),
        (_GO_ROUTINE, DUMP, "go frames"),
        (_GO_FUNCTION, PEND, "go frames"),
    ]
    states["trouble"] = [
        *middles,
        (_GO_ROUTINE, DUMP, "go frames"),
        *((pattern, JOIN, state) for pattern, _, state in thrown),
        (f"{_BLANK}|\t|  ", JOIN, "trouble"),
        (_LOG_LINE, CLOSE, ""),
        (_GO_FUNCTION, PEND, "go frames"),
        *_closing(quick),
        (_ANY, NEAR, "trouble"),
    ]
    states["java.util.logging"] = [(r"(?:SEVERE|WARNING): ", JOIN, "trouble")]
    between: list[_Step] = [
        *quick,
        (rf"(?:\t|#011|  )\s*\S|{_CLOSING}", JOIN, "indented"),
        (r"[A-Z][a-z]{2} \d\d, \d{4} [\d:]+ [AP]M ", OPEN, "java.util.logging"),
        (r"(?:\S+ +){0,4}\[?(?:WARN|warn)", OPEN, "trouble"),
    ]
    return _table({"": between, "about trouble": [*every, (_ANY, OPEN, "trouble")], **states})
