"""`join`: put the lines of a multi-line event together."""

import functools
import itertools
import secrets
from collections import OrderedDict, deque
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Literal, NamedTuple

import msgpack

from sidecar import kernel
from sidecar.chunk import EMPTY, Chunk, Record, both, either, inverted, pack, pack_text, selector, write_flat
from sidecar.kernel.types import DIGEST_BYTES, HELD, KEPT, RELEASED, KeySpec, Path
from sidecar.options.conditions import Condition
from sidecar.options.fields import BINARY, STRING, FieldUse, key_uses
from sidecar.options.paths import FieldPath, TargetPath
from sidecar.options.values import Duration, Size, doc
from sidecar.rules.base import PART_BYTES, PART_RECORDS, Outcome, Rule, RuleContext, RuleOptions

Preset = Literal["cri", "java", "python", "go"]

_EVENT_BYTES, _PENDING_BYTES = 1000, 500  # CPython's own overhead
_MAX_PENDING = 30  # lines that wait for a later one to show whether they are part of a trace
_MAX_PART_BYTES = len(pack_text(bytes(16 << 10)))  # containerd splits lines at 16 KiB; this is that text as msgpack
_KEPT = selector(KEPT)

_TEXT_FIELDS: tuple[Path, ...] = ((b"log",), (b"message",), (b"body",))
_SOURCE_FIELDS = tuple(
    FieldPath.parse(path).steps
    for paths in (
        "stream source container_id container_name docker.container_id file path filename host hostname tag",
        "kubernetes.namespace_name kubernetes.pod_namespace kubernetes.pod_name kubernetes.container_name",
        "kubernetes.container_id kubernetes.docker_id",
        'attributes."log.iostream" attributes."log.file.path" attributes."log.file.name" attributes.stream',
        'attributes."container.id" attributes."k8s.pod.name" attributes."k8s.container.name"',
    )
    for path in paths.split()
)

# How shippers mark a partial line: the field, its value, and its value on a whole line (None if it is absent there).
_PARTIAL_MARKS: tuple[tuple[Path, bytes, bytes | None], ...] = (
    ((b"_p",), pack("P"), pack("F")),
    ((b"logtag",), pack("P"), pack("F")),
    ((b"attributes", b"logtag"), pack("P"), pack("F")),
    ((b"_partial",), pack(True), None),
)

# What a line does to the open event of its source. It joins it, along with any pending lines; or joins it and ends it;
# or is pending until a later line joins; or closes it, and is not part of it.
_Action = Literal["join", "end", "pend", "close"]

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

_Steps = list[tuple[str, _Action, str]]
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


class Join(RuleOptions, frozen=True, kw_only=True, tag="join"):
    """Puts the lines of a multi-line event, such as a stack trace, together in its first record."""

    preset: Annotated[
        tuple[Preset, ...],
        doc("`cri` joins partial lines. `java`, `python` and `go`, or a list of them, join stack traces."),
    ] = ()
    starts_when: Annotated[Condition | None, doc("A record that meets this is the first line of an event.")] = None
    ends_when: Annotated[Condition | None, doc("A record that meets this is the last line of an event.")] = None
    field: Annotated[
        TargetPath | None, doc("The field with the text. By default, the first string of `log`, `message` and `body`.")
    ] = None
    by: Annotated[
        tuple[FieldPath, ...],
        doc("Never join across these fields, a tag or an OTLP resource. By default: host, container, file and stream."),
    ] = ()
    separator: Annotated[
        str | None,
        doc("The text between lines. By default a newline, unless the line ends with one or the preset is `cri`."),
    ] = None
    timeout: Annotated[Duration, doc("Send an event this long after its latest line arrived.")] = Duration.parse("3s")
    max_size: Annotated[Size, doc("The most text in a joined record. A longer event leaves in parts.")] = Size(10**6)

    def __post_init__(self) -> None:
        if bool(self.preset) == bool(self.starts_when or self.ends_when):
            raise ValueError('give either "preset", or one or both of "starts_when" and "ends_when"')
        if "cri" in self.preset and len(set(self.preset)) > 1:
            raise ValueError('the preset "cri" needs a join rule of its own, before the one for stack traces')
        if not self.max_size:
            raise ValueError('"max_size" must be more than zero')
        for path, text in itertools.product(self.by, self.text_paths):
            if path.overlaps(FieldPath(text)):
                raise ValueError(f'"by" has "{path}", which holds the text, so only equal lines would be joined')

    @property
    def is_lossy(self) -> bool:
        return False

    @property
    def holds(self) -> bool:
        return True

    @cached_property
    def text_paths(self) -> tuple[Path, ...]:
        return (self.field.steps,) if self.field else _TEXT_FIELDS

    @cached_property
    def keyer(self) -> kernel.Keyer:
        fields = tuple(path.steps for path in self.by) or _SOURCE_FIELDS
        return kernel.Keyer(KeySpec(fields, missing="null", origin=True))

    @cached_property
    def openings(self) -> list[tuple[str, str]]:
        return [opening for preset in self.preset for opening in _OPENINGS.get(preset, ())]

    @cached_property
    def opening(self) -> kernel.Pattern | None:
        """Matches every line that opens a trace. None if the rule does not join traces."""
        return _compiled("|".join(pattern for pattern, _ in self.openings)) if self.openings else None

    def uses(self) -> Iterator[FieldUse]:
        if self.field:
            yield FieldUse("field", self.field, kinds=frozenset([STRING, BINARY]))
        yield from key_uses("by", self.by)
        for option, condition in (("starts_when", self.starts_when), ("ends_when", self.ends_when)):
            for use in condition.uses(option) if condition else ():
                is_text = use.path.steps in self.text_paths and STRING in use.kinds  # binary text becomes a string
                yield use._replace(kinds=use.kinds | {BINARY}) if is_text else use

    def start(self, owner: str) -> Rule:
        return _Joiner(self)


class _Lines(NamedTuple):
    """What the kernel found out about a chunk, with one byte for each record."""

    fields: bytes  # 1 + the index in `text_paths` of the field with its text; 0 if it has none
    opens: bytes  # it opens an event, if it is not part of one
    starts: bytes  # it meets `starts_when`
    ends: bytes  # it is the last line of an event


def _is_binary(value: bytes) -> bool:
    return 0xC4 <= value[0] <= 0xC6


def _with_strings(chunk: Chunk, path: Path) -> Chunk:
    """Patterns match only strings, and Fluentd sends text of an unknown encoding as msgpack's `bin`."""
    values = chunk.read(path)
    strings = [pack_text(msgpack.unpackb(value)) if value and _is_binary(value) else None for value in values]
    return write_flat(chunk, path, strings, chunk) if any(strings) else chunk


def _partial(chunk: Chunk) -> bytes:
    """The mask of partial lines.

    Fluent Bit's own `cri` parser leaves `_p: P` on a line that it has put together. Such a line is longer than a part.
    """
    fluent_bit, *others = (chunk.among(path, [partial]) for path, partial, _ in _PARTIAL_MARKS)
    if 1 in fluent_bit:
        fluent_bit = both(fluent_bit, bytes(len(value or b"") <= _MAX_PART_BYTES for value in chunk.read((b"log",))))
    return functools.reduce(either, others, fluent_bit)


def _classify(options: Join, chunk: Chunk) -> _Lines:
    size = len(chunk)
    fields, opens = 0, bytes(size)
    starts = ends = opens
    textless = inverted(opens)
    for number, path in enumerate(options.text_paths, 1):
        if 1 in textless and 1 in (present := both(textless, chunk.present(path))):
            if (found := both(textless, chunk.matching(path, _compiled(_ANY)))) != present:
                chunk = _with_strings(chunk, path)
                found = both(textless, chunk.matching(path, _compiled(_ANY)))
            fields += number * int.from_bytes(found)
            textless = both(textless, inverted(found))
            if options.opening:
                opens = either(opens, both(found, chunk.matching(path, options.opening)))
    if "cri" in options.preset:
        opens = _partial(chunk)
        ends = inverted(opens)
    elif not options.preset:
        starts = options.starts_when.test(chunk) if options.starts_when else starts
        ends = options.ends_when.test(chunk) if options.ends_when else ends
        opens = both(starts, inverted(ends)) if options.starts_when else inverted(ends)
    return _Lines(fields.to_bytes(size), both(opens, inverted(textless)), starts, ends)


@dataclass(slots=True)
class _Event:
    first: Record
    field: int  # as in `_Lines`
    is_binary: bool  # its first line is msgpack's `bin`, not `str`
    state: str  # a key of `_STATES`, or empty if it is not a trace
    born_ns: int
    touched_ns: int  # when its latest line joined; pending lines do not make it wait longer
    text: bytearray  # its lines, and then the pending ones
    joined_bytes: int  # how much of `text` is not pending
    separator: bytes  # what comes before the next line
    pending: list[Record]
    memory_bytes: int  # apart from `text`
    lines: int = 1
    has_ended: bool = False


class _Joiner(Rule):
    def __init__(self, options: Join) -> None:
        self._options = options
        self._seed = secrets.randbits(64)
        self._is_cri = "cri" in options.preset
        self._separator = b"" if self._is_cri else None
        if options.separator is not None:
            self._separator = options.separator.encode()
        self._by_age: OrderedDict[bytes, _Event] = OrderedDict()  # the open event of each source
        self._by_last_line: OrderedDict[bytes, _Event] = OrderedDict()
        self._done: list[tuple[_Event, int]] = []  # closed, each with the index of the record that it leaves before
        self._size_bytes = self._held = self._evictions = 0

    @property
    def size_bytes(self) -> int:
        return self._size_bytes

    @property
    def keys(self) -> int:
        return len(self._by_age)

    @property
    def held(self) -> int:
        return self._held

    @property
    def evictions(self) -> int:
        return self._evictions

    def apply(self, chunk: Chunk, context: RuleContext) -> Outcome:
        options, events, size = self._options, self._by_age, len(chunk)
        lines = _classify(options, chunk)
        missing = lines.fields.count(0) if options.field else 0
        if not events and 1 not in lines.opens:
            return Outcome(chunk, missing=missing)
        digests, _ = options.keyer.digest(chunk, self._seed)
        values = {n: chunk.read(path) for n, path in enumerate(options.text_paths, 1) if n in lines.fields}
        before_start = both(lines.starts, lines.starts[1:] + b"\0")
        verdicts, index = bytearray([KEPT]) * size, 0
        while 0 <= (index := index if events else lines.opens.find(1, index)) < size:
            key = digests[index * DIGEST_BYTES : (index + 1) * DIGEST_BYTES]
            if before_start[index] and digests.startswith(key, (index + 1) * DIGEST_BYTES):
                # The next record starts an event of the same source, so nothing joins this one, and it need not wait.
                if key in events:
                    self._close(key, index)
            elif lines.opens[index] or key in events:
                value = values[field][index] if (field := lines.fields[index]) else None
                if self._take(key, chunk, lines, index, value, context.now_ns):
                    verdicts[index] = HELD
                    while self._size_bytes > context.max_bytes:
                        self._evict(index)
            index += 1
        return Outcome(self._output(chunk, bytes(verdicts)), bytes(verdicts), digests, missing)

    def _take(self, key: bytes, chunk: Chunk, lines: _Lines, index: int, value: bytes | None, now_ns: int) -> bool:
        """Give a record to the event of its source, or open one with it. False if the record passes."""
        if value is None:
            self._close(key, index)
            return False
        text: bytes = msgpack.unpackb(value, raw=True)
        state = None  # of the event that this line opens
        if event := self._by_age.get(key):
            action, following = self._step(event, lines, index, text)
            if action != "close" and len(event.text) + len(event.separator) + len(text) <= self._options.max_size:
                event.state = following
                self._append(event, text, chunk.record(index) if action == "pend" else None)
                if action == "end":
                    event.has_ended = True
                    self._close(key, index)
                elif action == "join":
                    event.touched_ns = now_ns
                    self._by_last_line.move_to_end(key)
                return True
            self._close(key, index)
            if action == "join":  # the event is too large, and this line starts its next part
                state = following
        if state is None:
            if not lines.opens[index]:
                return False
            state = next((state for pattern, state in self._options.openings if _compiled(pattern).found_in(text)), "")
        self._by_age[key] = self._by_last_line[key] = event = _Event(
            first := chunk.record(index),
            field=lines.fields[index],
            is_binary=_is_binary(value),
            state=state,
            born_ns=now_ns,
            touched_ns=now_ns,
            text=bytearray(text),
            joined_bytes=len(text),
            separator=self._after(text),
            pending=[],
            memory_bytes=_EVENT_BYTES + first.memory_bytes,
        )
        self._size_bytes += event.memory_bytes + len(text)
        self._held += 1
        return True

    def _step(self, event: _Event, lines: _Lines, index: int, text: bytes) -> tuple[_Action, str]:
        """What a line does to an event, and the event's state after it."""
        if lines.fields[index] != event.field or lines.starts[index]:
            return "close", ""
        if not event.state:
            return "end" if lines.ends[index] else "join", ""
        for pattern, action, following in _STATES[event.state]:
            if _compiled(pattern).found_in(text):
                if action == "pend" and (lines.opens[index] or len(event.pending) >= _MAX_PENDING):
                    break
                return action, following
        return "close", ""

    def _after(self, text: bytes) -> bytes:
        if self._separator is not None:
            return self._separator
        return b"" if text.endswith(b"\n") else b"\n"

    def _append(self, event: _Event, text: bytes, pending: Record | None) -> None:
        added = event.separator + text
        event.text += added
        event.separator = self._after(text)
        grown = len(added) >> 3  # a bytearray grows by an eighth to spare
        if pending:
            event.pending.append(pending)
            grown += _PENDING_BYTES + pending.memory_bytes
        else:
            event.lines += 1
            event.joined_bytes = len(event.text)
            while event.pending:
                event.lines += 1
                grown -= _PENDING_BYTES + event.pending.pop().memory_bytes
        event.memory_bytes += grown
        self._size_bytes += grown + len(added)
        self._held += 1

    def _close(self, key: bytes, index: int = 0) -> int:
        """Returns the number of records that will leave."""
        event = self._by_age.pop(key)
        del self._by_last_line[key]
        if not self._by_age:  # an emptied dict keeps its slots until it is cleared
            self._by_age.clear()
            self._by_last_line.clear()
        self._size_bytes -= event.memory_bytes + len(event.text)
        self._held -= event.lines + len(event.pending)
        self._done.append((event, index))
        return 1 + len(event.pending)

    def _evict(self, index: int = 0) -> None:
        self._evictions += 1
        self._close(next(iter(self._by_age)), index)

    def _output(self, chunk: Chunk, verdicts: bytes) -> Chunk:
        """The records that pass, with each closed event before the record that closed it.

        Positions alone cannot give that order, because the records that an earlier rule released share theirs.
        """
        done, kept = self._done, verdicts.translate(_KEPT)
        passed, released = chunk.take(kept), self._emit(chunk)
        parts: list[Chunk] = []
        seen = passed_at = released_from = released_to = 0
        for event, index in done:
            if count := kept.count(1, seen, index):
                parts += released.slice(released_from, released_to), passed.slice(passed_at, passed_at + count)
                passed_at, released_from = passed_at + count, released_to
            seen, released_to = index, released_to + 1 + len(event.pending)
        return Chunk.merge([*parts, released.slice(released_from, released_to), passed.slice(passed_at, len(passed))])

    def _emit(self, closers: Chunk = EMPTY) -> Chunk:
        """The closed events. A line that nothing joined keeps its bytes, and so does each line still pending."""
        done, self._done = self._done, []
        records: list[Record] = []
        joined: dict[int, _Event] = {}  # by index in `records`
        for event, index in done:
            position = closers.record(index).position if closers else 0
            if event.lines > 1:
                joined[len(records)] = event
            for body, time_ns, source, origin, _, flags in (event.first, *event.pending):
                records.append(Record(body, time_ns, source, origin, position, flags | RELEASED))
        if joined and self._is_cri:
            self._mark_whole(records, [at for at, event in joined.items() if event.has_ended])
        chunk = Chunk(records)
        for field in {event.field for event in joined.values()}:
            texts: list[bytes | None] = [None] * len(records)
            for at, event in joined.items():
                if event.field == field:
                    texts[at] = (pack if event.is_binary else pack_text)(bytes(event.text[: event.joined_bytes]))
            chunk = write_flat(chunk, self._options.text_paths[field - 1], texts, chunk)
        return chunk

    @staticmethod
    def _mark_whole(records: list[Record], indexes: list[int]) -> None:
        """Take the partial mark off these records, or a later stage would join the next line to them."""
        for path, partial, whole in _PARTIAL_MARKS:
            mask = (chunk := Chunk([records[at] for at in indexes])).among(path, [partial])
            marked = chunk.take(mask)
            marked = marked.remove(path) if whole is None else write_flat(marked, path, [whole] * len(marked), marked)
            for at, record in zip(itertools.compress(indexes, mask), marked.records(), strict=True):
                records[at] = record

    def next_due(self) -> int | None:
        return next((event.touched_ns + self._options.timeout + 1 for event in self._by_last_line.values()), None)

    def expire(self, now_ns: int) -> Chunk:
        level, records = self._size_bytes - PART_BYTES, 0
        while self._has_room(records, level) and (due_ns := self.next_due()) is not None and due_ns <= now_ns:
            records += self._close(next(iter(self._by_last_line)))
        return self._emit()

    def shrink(self, max_bytes: int) -> Chunk:
        while self._size_bytes > max_bytes:
            self._evict()
        return self._emit()

    def drain(self) -> Iterator[Chunk]:
        keys = deque(self._by_age)
        while keys:
            level, records = self._size_bytes - PART_BYTES, 0
            while keys and self._has_room(records, level):
                if (key := keys.popleft()) in self._by_age:
                    records += self._close(key)
            yield self._emit()

    def _has_room(self, records: int, level: int) -> bool:
        """Whether a part with this many records may grow. It is full once the rule's size is down to `level`."""
        return records < PART_RECORDS and self._size_bytes > level

    def held_since(self) -> int | None:
        return next((event.born_ns for event in self._by_age.values()), None)

    def still_held(self, chunk: Chunk, arrived_ns: int) -> bytes:
        digests, _ = self._options.keyer.digest(chunk, self._seed)
        events = (self._by_age.get(digests[at : at + DIGEST_BYTES]) for at in range(0, len(digests), DIGEST_BYTES))
        return bytes(event is not None and event.born_ns <= arrived_ns for event in events)
