"""`join`: put the lines of a multi-line event together."""

import itertools
import secrets
from collections import OrderedDict, deque
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Literal, NamedTuple

from sidecar import kernel
from sidecar.chunk import EMPTY, Chunk, Record, both, either, inverted, pack, pack_text, selector, write_flat
from sidecar.kernel import conventions
from sidecar.kernel.types import BETWEEN_EVENTS, DIGEST_BYTES, EXEMPT, HELD, KEPT, KINDS, Action, KeySpec, Path
from sidecar.options.conditions import Condition
from sidecar.options.fields import BINARY, STRING, FieldUse, key_uses
from sidecar.options.paths import FieldPath, TargetPath
from sidecar.options.values import Duration, Size, doc
from sidecar.rules import events
from sidecar.rules.base import Outcome, RuleContext
from sidecar.rules.join.partial import mark_whole, partial_lines
from sidecar.rules.stateful import PART_BYTES, PART_RECORDS, Holder, Rule, Stateful

Preset = Literal[
    "cri",
    "java",
    "python",
    "go",
    "dotnet",
    "node",
    "ruby",
    "php",
    "rust",
    "elixir",
    "erlang",
    "dart",
    "postgres",
    "mysql",
    "json",
]

_EVENT_BYTES, _PENDING_BYTES = 1300, 500  # CPython's own overhead
_MAX_PENDING = 30  # lines that wait for a later one to show whether they are part of a trace
_KEPT, _AS_HELD = selector(KEPT), bytes.maketrans(b"\0\1", bytes([KEPT, HELD]))
_NEWLINE = ord("\n")
_STRING, _BINARY = KINDS.index("a string"), KINDS.index("binary")
_IS_TEXT, _IS_BINARY = selector(_STRING, _BINARY), selector(_BINARY)

_TEXT_FIELDS = tuple(map(conventions.path_of, conventions.TEXT))
_SOURCE_FIELDS = tuple(map(conventions.path_of, conventions.STREAM))


class Join(Stateful, frozen=True, kw_only=True, tag="join"):
    """Puts the lines of a multi-line event, such as a stack trace, together in its first record."""

    preset: Annotated[
        tuple[Preset, ...],
        doc("`cri` joins partial lines. The others, or a list of them, join stack traces and other events."),
    ] = ()
    starts_when: Annotated[Condition | None, doc("A record that meets this is the first line of an event.")] = None
    ends_when: Annotated[Condition | None, doc("A record that meets this is the last line of an event.")] = None
    field: Annotated[
        TargetPath | None, doc("The field with the text. By default, a usual one such as `log` or `message`.")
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

    @property
    def keeps_counts(self) -> bool:
        return False

    @cached_property
    def text_paths(self) -> tuple[Path, ...]:
        return (self.field.steps,) if self.field else _TEXT_FIELDS

    @cached_property
    def keyer(self) -> kernel.Keyer:
        fields = tuple(path.steps for path in self.by) or _SOURCE_FIELDS
        return kernel.Keyer(KeySpec(fields, missing="null", origin=True))

    @cached_property
    def formats(self) -> tuple[str, ...]:
        return tuple(sorted(set(self.preset) - {"cri"}))

    @cached_property
    def opening(self) -> kernel.Pattern | None:
        return events.any_opening(self.formats) if self.formats else None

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
    binary: bytes  # that text is msgpack's `bin`, not `str`
    opens: bytes  # it opens an event, if it is not part of one
    starts: bytes  # it meets `starts_when`
    ends: bytes  # it is the last line of an event


def _with_strings(chunk: Chunk, path: Path) -> Chunk:
    """Patterns match only strings, and Fluentd sends text of an unknown encoding as msgpack's `bin`."""
    kinds = enumerate(chunk.kinds(path))
    strings = [pack_text(chunk.text(index, path) or b"") if kind == _BINARY else None for index, kind in kinds]
    return write_flat(chunk, path, strings, chunk)


def _classify(options: Join, chunk: Chunk) -> _Lines:
    size = len(chunk)
    fields, opens = 0, bytes(size)
    binary = starts = ends = opens
    textless = inverted(opens)
    for number, path in enumerate(options.text_paths, 1):
        if 1 in textless and 1 in (found := both(textless, (kinds := chunk.kinds(path)).translate(_IS_TEXT))):
            if _BINARY in kinds:
                binary = either(binary, both(found, kinds.translate(_IS_BINARY)))
                chunk = _with_strings(chunk, path)
            fields += number * int.from_bytes(found)
            textless = both(textless, inverted(found))
            if options.opening:
                opens = either(opens, both(found, chunk.matching(path, options.opening)))
    if "cri" in options.preset:
        opens = partial_lines(chunk)
        ends = inverted(opens)
    elif not options.preset:
        starts = options.starts_when.test(chunk) if options.starts_when else starts
        ends = options.ends_when.test(chunk) if options.ends_when else ends
        opens = both(starts, inverted(ends)) if options.starts_when else inverted(ends)
    return _Lines(fields.to_bytes(size), binary, both(opens, inverted(textless)), starts, ends)


@dataclass(slots=True)
class _Event:
    first: Record
    field: int  # as in `_Lines`
    is_binary: bool  # as in `_Lines`, for its first line
    state: int  # of the recognizer, if the rule has one
    born_ns: int
    touched_ns: int  # when its latest line joined; pending lines do not make it wait longer
    text: bytearray  # its lines, and then the pending ones
    joined_bytes: int  # how much of `text` is not pending
    separator: bytes  # what comes before the next line
    pending: list[Record]
    memory_bytes: int  # apart from `text`
    lines: int = 1
    has_ended: bool = False


@dataclass(slots=True)
class _Source:
    """A source that has open events. Their keys are its digest, and then the name of their writer."""

    latest: bytes  # the key of its latest line
    events: dict[bytes, _Event]  # oldest first


class _Joiner(Holder):
    exempt_flags = EXEMPT  # a blank line may be part of a stack trace

    def __init__(self, options: Join) -> None:
        self._options = options
        self._seed = secrets.randbits(64)
        self._paths, self._max_size = options.text_paths, int(options.max_size)
        self._is_cri = "cri" in options.preset
        self._separator = b"" if self._is_cri else None
        if options.separator is not None:
            self._separator = options.separator.encode()
        self._recognizer = events.for_join(options.formats) if options.formats else None
        self._sources: dict[bytes, _Source] = {}
        self._by_age: OrderedDict[bytes, _Event] = OrderedDict()  # the open event of each writer of each source
        self._by_last_line: OrderedDict[bytes, _Event] = OrderedDict()
        self._done: list[tuple[_Event, int]] = []  # closed, each with the index of the record that it leaves before
        self._size_bytes = self._held = self._evictions = 0
        # For the chunk at hand: the indexes of the lines of each event that it opened, and the mask of those that left.
        self._opened: dict[bytes, list[int]] = {}
        self._finished = bytearray()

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
        options, sources, size = self._options, self._sources, len(chunk)
        lines = _classify(options, chunk)
        missing = lines.fields.count(0) if options.field else 0
        if not sources and 1 not in lines.opens:
            return Outcome(chunk, missing=missing)
        digests, _ = options.keyer.digest(chunk, self._seed)
        groups = kernel.Groups(chunk, digests)
        following = groups.following()
        alone, waiting = self._alone(chunk, lines, groups, context.max_bytes)
        verdicts, self._finished = bytearray(waiting.translate(_AS_HELD)), bytearray(waiting)
        self._opened.clear()
        # Only a record that may open an event, or whose source has an open one, can change anything.
        todo = bytearray(either(both(lines.opens, inverted(alone)), groups.firsts()) + b"\0")
        index, now_ns, max_bytes = -1, context.now_ns, context.max_bytes
        while 0 <= (index := todo.find(1, index + 1)) < size:
            digest = digests[index * DIGEST_BYTES : (index + 1) * DIGEST_BYTES]
            if alone[index] or not lines.fields[index]:
                for key in list(sources[digest].events) if digest in sources else ():
                    self._close(key, index)
            elif (digest in sources or lines.opens[index]) and self._take(digest, chunk, lines, index, now_ns):
                verdicts[index] = HELD
                while self._size_bytes > max_bytes:
                    self._evict(index)
            if digest in sources:
                todo[following[index]] = 1
        released = [self._closed()] if self._done else []
        if 1 in waiting:
            released.append((chunk.take(waiting), list(itertools.compress(following, waiting))))
        self._opened.clear()
        out = chunk.take_with(bytes(verdicts).translate(_KEPT), released)
        finished, self._finished = bytes(self._finished), bytearray()
        return Outcome(out, bytes(verdicts), digests, missing, finished=finished)

    def _alone(self, chunk: Chunk, lines: _Lines, groups: kernel.Groups, max_bytes: int) -> tuple[bytes, bytes]:
        """The mask of lines that need no `_Event`, and the mask of those among them that are held.

        Nothing joins a line if the next one from its source starts an event. If that is the very next record, the line
        passes. Otherwise it is held until that one, unless the budget might end its wait sooner.
        """
        passing = both(lines.starts, groups.ahead(lines.starts, 1))
        if (alone := either(passing, both(lines.opens, groups.ahead(lines.starts, len(chunk))))) != passing:
            _, memory_bytes = chunk.largest()
            most_growth = _EVENT_BYTES + 3 * memory_bytes + 2 * len(self._separator or b"\n")  # for any one record
            if self._size_bytes + len(chunk) * most_growth <= max_bytes:
                return alone, both(alone, inverted(passing))
        return passing, bytes(len(chunk))

    def _take(self, digest: bytes, chunk: Chunk, lines: _Lines, index: int, now_ns: int) -> bool:
        """Give a record to the event of its writer, or open one with it. False if the record passes."""
        text = chunk.text(index, self._paths[lines.fields[index] - 1]) or b""
        writer, bare = self._recognizer.split(text) if self._recognizer else (b"", text)
        key = digest + writer
        if source := self._sources.get(digest):  # a line that names no writer is from the latest
            key = source.latest = source.latest if source.latest.startswith(key) else key
        event = self._by_age.get(key)
        action, state, is_last = self._step(event, lines, index, bare)
        is_pending = action >= Action.PEND
        if event:
            if action != Action.OPEN and len(event.text) + len(event.separator) + len(text) <= self._max_size:
                event.state = state
                if key in self._opened:
                    self._opened[key].append(index)
                self._append(event, text, chunk.record(index) if is_pending else None)
                if is_last:
                    event.has_ended = True
                    self._close(key, index)
                elif not is_pending:
                    event.touched_ns = now_ns
                    self._by_last_line.move_to_end(key)
                return True
            self._close(key, index)
        if is_last or is_pending:  # any other line opens an event, or the next part of one that is too large
            return False
        if action == Action.OPEN and (key := digest + writer) in self._by_age:
            self._close(key, index)
        self._by_age[key] = self._by_last_line[key] = event = _Event(
            first := chunk.record(index),
            field=lines.fields[index],
            is_binary=bool(lines.binary[index]),
            state=state,
            born_ns=now_ns,
            touched_ns=now_ns,
            text=bytearray(text),
            joined_bytes=len(text),
            separator=self._after(text),
            pending=[],
            memory_bytes=_EVENT_BYTES + first.memory_bytes + len(writer),
        )
        self._opened[key] = [index]
        source = self._sources.setdefault(digest, _Source(key, {}))
        source.latest, source.events[key] = key, event
        self._size_bytes += event.memory_bytes + len(text)
        self._held += 1
        return True

    def _step(self, event: _Event | None, lines: _Lines, index: int, text: bytes) -> tuple[int, int, bool]:
        """What a line does to an event, the state after it, and whether no later line can join it."""
        if event and (lines.fields[index] != event.field or lines.starts[index]):
            event = None
        if not self._recognizer:
            return (Action.JOIN, 0, bool(lines.ends[index])) if event else (Action.OPEN, 0, not lines.opens[index])
        action, state, _ = self._recognizer.step(event.state if event else BETWEEN_EVENTS, text)
        if event and action >= Action.PEND and len(event.pending) >= _MAX_PENDING:
            action, state, _ = self._recognizer.step(BETWEEN_EVENTS, text)
        return action, state, state == BETWEEN_EVENTS

    def _after(self, text: bytes) -> bytes:
        if self._separator is not None:
            return self._separator
        return b"" if text and text[-1] == _NEWLINE else b"\n"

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
        for line in self._opened.pop(key, ()):
            self._finished[line] = 1
        others = self._sources[key[:DIGEST_BYTES]].events
        del others[key]
        if not others:
            del self._sources[key[:DIGEST_BYTES]]
        if not self._by_age:  # an emptied dict keeps its slots until it is cleared
            self._by_age.clear()
            self._by_last_line.clear()
            self._sources.clear()
        self._size_bytes -= event.memory_bytes + len(event.text)
        self._held -= event.lines + len(event.pending)
        self._done.append((event, index))
        return 1 + len(event.pending)

    def _evict(self, index: int = 0) -> None:
        self._evictions += 1
        self._close(next(iter(self._by_age)), index)

    def _emit(self) -> Chunk:
        return EMPTY.take_with(b"", [self._closed()])

    def _closed(self) -> tuple[Chunk, list[int]]:
        """The records of the closed events, each with the index of the record that it leaves before.

        A line that nothing joined keeps its bytes, and so does each line still pending.
        """
        done, self._done = self._done, []
        records: list[Record] = []
        indexes: list[int] = []
        joined: dict[int, _Event] = {}  # by index in `records`
        for event, index in done:
            if event.lines > 1:
                joined[len(records)] = event
            records += event.first, *event.pending
            indexes += [index] * (1 + len(event.pending))
        if joined and self._is_cri:
            mark_whole(records, [at for at, event in joined.items() if event.has_ended])
        chunk = Chunk(records)
        for field in {event.field for event in joined.values()}:
            texts: list[bytes | None] = [None] * len(records)
            for at, event in joined.items():
                if event.field == field:
                    texts[at] = (pack if event.is_binary else pack_text)(bytes(event.text[: event.joined_bytes]))
            chunk = write_flat(chunk, self._paths[field - 1], texts, chunk)
        return chunk, indexes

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
        sources = (self._sources.get(digests[at : at + DIGEST_BYTES]) for at in range(0, len(digests), DIGEST_BYTES))
        oldest = (next(iter(source.events.values())) if source else None for source in sources)
        return bytes(event is not None and event.born_ns <= arrived_ns for event in oldest)
