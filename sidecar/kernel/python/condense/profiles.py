"""What one pattern's lines have had at each position that varies, and so which values are frequent, rare or unusual."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field

from xxhash import xxh3_64_intdigest

from sidecar.kernel.python.condense.hashes import term
from sidecar.kernel.python.condense.line import Token
from sidecar.kernel.python.condense.scale import ENOUGH_VALUES, Scale, is_new_minute
from sidecar.kernel.python.condense.words import NUMBER
from sidecar.kernel.types import DURATION, PERCENTAGE, PLAIN

STEADY_AFTER, LINES_PER_VALUE = 50, 10  # a new value is rare after this many lines, and this many for each known one
MOST_VALUES, MOST_NUMBERS = 512, 16  # a position with more has ids or amounts, of which none is rare
FEW_VALUES = 4  # a position with so few numbers is an enumeration
COMMON_VALUES = 32  # a position of ids keeps track of this many
HALVED_AT = 1024  # lines, so that a value which has just become frequent is soon seen to be
SPLIT_LINES, SECOND_SPLIT_LINES = 12, 60  # a minute, for a frequent value, and a combination, to be counted apart
MOST_POSITIONS = 48
_USUAL, _FREQUENT, _APART = range(3)


@dataclass(slots=True)
class Variable:
    position: int
    token: Token
    is_wildcard: bool = False
    value: int = 0  # the hash of its text
    share: float = 0  # of its pattern's lines, if it is frequent
    is_among_many: bool = False
    is_open: bool = False  # its position's values seldom repeat


@dataclass(slots=True)
class Finding:
    pattern: int
    variables: list[Variable]
    is_familiar: bool = False
    is_rare: bool = False
    is_unusual: bool = False
    duration: float | None = None  # its first
    is_duration_judged: bool = False  # its pattern has had enough of them


@dataclass(slots=True)
class _Position:
    values: dict[int, list[int]] = field(default_factory=dict)  # each with its recent count and its state
    recent: int = 0  # lines
    first: int = 0
    is_open: bool = False
    scale: Scale | None = None

    def count(self, variable: Variable, lines: int) -> tuple[bool, bool]:
        """Returns whether the value is rare, and whether it makes a pattern of its own."""
        values, value = self.values, variable.value
        token = variable.token
        is_amount, is_number = token.quantity is not None, token.kind == NUMBER
        if self.is_open and is_amount:
            return False, False
        is_steady = not self.is_open and lines >= max(STEADY_AFTER, LINES_PER_VALUE * len(values))
        is_new = value not in values
        if is_new and not self._make_room(is_amount, lines):
            return False, False
        self.first = self.first if values else value
        entry = values.setdefault(value, [0, _APART if is_steady else _USUAL])
        entry[0] += 1
        self.recent += 1
        if is_steady and is_number and len(values) <= FEW_VALUES and value != self.first:
            entry[1] = _APART
        is_among_many = self.is_open or len(values) > 20
        if not (is_amount or token.is_id) and entry[1] != _APART and (len(values) > 1 or self.is_open):
            if entry[0] >= (10 if is_among_many or is_number else 3) and 25 * entry[0] >= self.recent:
                entry[1] = _FREQUENT
            elif 40 * entry[0] < self.recent:
                entry[1] = _USUAL
        variable.share = entry[0] / self.recent if entry[1] == _FREQUENT else 0
        variable.is_among_many = is_among_many and entry[0] >= 20
        is_apart = entry[1] == _APART
        if self.recent >= HALVED_AT:
            self._halve()
        return is_new and is_steady, is_apart

    def _make_room(self, is_amount: bool, lines: int) -> bool:
        """For a new value. Among ids it is the algorithm of Misra and Gries, which keeps the frequent ones."""
        count = len(self.values)
        are_all_new = count >= 64 and count >= lines - 1
        if not self.is_open and (count >= (MOST_NUMBERS if is_amount else MOST_VALUES) or are_all_new):
            self.is_open = True
            common = [value for value, entry in self.values.items() if entry[1] == _FREQUENT]
            self.values = {value: self.values[value] for value in common}
            return False
        if self.is_open and count >= COMMON_VALUES:
            self.values = {value: [entry[0] - 1, entry[1]] for value, entry in self.values.items() if entry[0] > 1}
            self.recent += 1
            return False
        return True

    def _halve(self) -> None:
        self.recent //= 2
        for entry in self.values.values():
            entry[0] //= 2
            if entry[1] == _APART and len(self.values) > MOST_NUMBERS:
                entry[1] = _USUAL


class Profile:
    __slots__ = ("_last_minute_lines", "_minute", "_minute_lines", "lines", "positions", "size_bytes")

    def __init__(self) -> None:
        self.lines = 0
        self.positions: dict[int, _Position] = {}
        self._minute = self._minute_lines = self._last_minute_lines = 0
        self.size_bytes = 0  # what CPython takes, as of the last `resize`

    def resize(self) -> int:
        """Returns how much it has grown."""
        before, total = self.size_bytes, 400
        for each in self.positions.values():
            total += 400 + 200 * len(each.values) + (each.scale.size_bytes if each.scale else 0)
        self.size_bytes = total
        return total - before

    @property
    def lines_a_minute(self) -> int:
        return max(self._minute_lines, self._last_minute_lines)

    def count_line(self, minute: int) -> None:
        if is_new_minute(minute, self._minute):
            self._last_minute_lines = self._minute_lines if minute == self._minute + 1 else 0
            self._minute, self._minute_lines = minute, 0
        self._minute_lines += 1
        self.lines = min(self.lines + 1, 2**32 - 1)

    def _position(self, variable: Variable) -> _Position | None:
        position = self.positions.get(variable.position)
        if position is None and len(self.positions) < MOST_POSITIONS:
            position = self.positions[variable.position] = _Position()
        return position

    def count_values(self, finding: Finding) -> None:
        for variable in finding.variables:
            token = variable.token
            if token.quantity is not None and (token.measure not in (PLAIN, PERCENTAGE) or token.in_tail):
                continue
            if position := self._position(variable):
                variable.value = xxh3_64_intdigest(token.spelling if variable.is_wildcard else token.text) >> 32
                is_rare, is_apart = position.count(variable, self.lines - 1)
                variable.is_open = position.is_open
                finding.is_rare |= is_rare
                if is_apart:
                    finding.pattern = term(variable.position, finding.pattern + variable.value)

    def measure(self, finding: Finding, minute: int) -> None:
        """If a second profile has had enough lines, its verdict replaces that of the first."""
        is_unusual = False
        for variable in finding.variables:
            token = variable.token
            if token.quantity is None or token.is_id or not (position := self._position(variable)):
                continue
            position.scale = position.scale or Scale()
            if token.measure == DURATION:
                finding.duration = token.quantity if finding.duration is None else finding.duration
                finding.is_duration_judged |= position.scale.total >= ENOUGH_VALUES
            is_unusual |= position.scale.is_unusual(token.quantity, token.measure, minute)
        finding.is_unusual = is_unusual or (finding.is_unusual and self.lines <= ENOUGH_VALUES)

    def dump(self) -> list[int]:
        words = [self.lines]
        for number, each in sorted(self.positions.items()):
            words += [number, each.recent, each.first, each.is_open, len(each.values)]
            words += [
                word for value, (count, state) in sorted(each.values.items()) for word in (value, 4 * count + state)
            ]
            words += each.scale.dump() if each.scale else [0, 0, 0]
        return words

    @classmethod
    def load(cls, words: Iterator[int]) -> "Profile":
        def pairs() -> list[tuple[int, int]]:
            count = next(words, 0)
            return list(itertools.islice(zip(words, words, strict=False), count))

        profile = cls()
        profile.lines = next(words, 0)
        for number, recent, first, is_open in zip(words, words, words, words, strict=False):
            values = {value: [word // 4, word % 4] for value, word in pairs()}
            position = profile.positions[number] = _Position(values, recent % HALVED_AT, first, bool(is_open))
            zeros, negatives = next(words, 0), next(words, 0)
            if counts := pairs():
                position.scale = Scale()
                position.scale.load(zeros, negatives, counts)
        return profile


def add_frequent_values(finding: Finding, lines_a_minute: int) -> bool:
    """Give a frequent value a pattern of its own: a path before a word, and a word before an address.

    A second one would multiply the patterns, so it must stand out among many, or its combination must be busy.
    """
    if lines_a_minute < SPLIT_LINES:
        return False
    frequent = [variable for variable in finding.variables if variable.share]
    frequent.sort(key=lambda variable: (not variable.token.text.startswith(b"/"), variable.token.kind == NUMBER))
    lines = float(lines_a_minute)
    for index, variable in enumerate(frequent):
        if not index or variable.is_among_many or lines * variable.share >= SECOND_SPLIT_LINES:
            finding.pattern = term(variable.position, finding.pattern + variable.value)
            lines *= variable.share
    return bool(frequent)
