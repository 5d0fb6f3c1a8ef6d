"""Learns which words and names vary, and gives each line the hash of its pattern."""

import struct
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, TypeVar

from xxhash import xxh3_64_intdigest

from sidecar.kernel.python.condense.tokens import LITERAL, NAME, NUMBER, TIME, WORD, Line

LITERAL_VALUES = 3  # a slot becomes a wildcard at its next distinct value
LEAST_WORDS = 3  # a line with fewer learns nothing
ESTABLISHED_LINES = 10  # a pattern with so many lines is never folded into a wildcard
STEADY_AFTER, STEADY_VALUES, LINES_PER_VALUE = 20, 16, 10
WATCHED_POSITIONS, LISTED_POSITIONS = 32, 16
_ODD, _MASK = 0x9E3779B97F4A7C15, 2**64 - 1
_ANY = 1  # in place of the hash of the spelling of a number or a wildcard
_SLOT_BYTES, _PROFILE_BYTES, _POSITION_BYTES, _VALUE_BYTES = 330, 300, 100, 44  # what CPython takes
V = TypeVar("V")


def mix(value: int) -> int:
    value = value * _ODD & _MASK
    return (value ^ value >> 32) * _ODD & _MASK


def _term(place: int, spelling: int) -> int:
    """A pattern's hash is the sum of its tokens' terms, so that one token can be swapped without hashing the rest."""
    return mix(spelling + place * _ODD)


class Generations(Generic[V]):
    """A cheap LRU table: when the young half is full, it becomes the old half, and the old half is forgotten."""

    def __init__(self, most: int) -> None:
        self._half = most // 2
        self.young: dict[int, V] = {}
        self.old: dict[int, V] = {}

    def __len__(self) -> int:
        return len(self.young) + len(self.old)

    def peek(self, key: int) -> V | None:
        return self.young.get(key, self.old.get(key))

    def get(self, key: int, new: V) -> V:
        if key not in self.young:
            self.young[key] = self.old.pop(key, new)
        return self.young[key]

    @property
    def is_full(self) -> bool:
        return len(self.young) >= self._half

    def rotate(self) -> dict[int, V]:
        forgotten, self.old, self.young = self.old, self.young, {}
        return forgotten


@dataclass(slots=True)
class _Profile:
    """How many lines a pattern has had, and the distinct values at each variable position. An id has none."""

    lines: int = 0
    positions: list[list[int]] = field(default_factory=list)

    @property
    def size_bytes(self) -> int:
        return _PROFILE_BYTES + sum(_POSITION_BYTES + _VALUE_BYTES * len(values) for values in self.positions)


class Pattern(NamedTuple):
    hash: int
    variables: list[tuple[bytes, bytes]]  # each with the word before it


def _places(line: Line) -> Iterator[int | None]:
    """Each token's place in the pattern. Adjacent numbers count as one, so the later ones have none."""
    count, after_number = 0, False
    for token in line.tokens:
        is_number = token.kind >= NUMBER
        count += not (is_number and after_number)
        yield None if is_number and after_number else count << 8 | token.before
        after_number = is_number


def literal_hash(line: Line) -> int:
    """The hash of a line with only its numbers masked."""
    terms = (
        _term(place, _ANY if token.kind >= NUMBER else xxh3_64_intdigest(token.spelling))
        for token, place in zip(line.tokens, _places(line), strict=True)
        if place is not None
    )
    return sum(terms) & _MASK


class Learner:
    def __init__(self, most_slots: int) -> None:
        self._slots = Generations[list[int]](most_slots)  # the first distinct values at one position of one skeleton
        self._profiles = Generations[_Profile](most_slots // 4)
        self._profile_bytes = 0

    @property
    def size_bytes(self) -> int:
        return len(self._slots) * _SLOT_BYTES + self._profile_bytes

    def pattern_of(self, line: Line, words_may_vary: bool) -> Pattern:
        pattern, wildcards = literal_hash(line), set[int]()
        known = self._profiles.peek(pattern)
        words = sum(token.kind < NUMBER and bool(token.text) for token in line.tokens)
        if words_may_vary and words >= LEAST_WORDS and not (known and known.lines >= ESTABLISHED_LINES):
            pattern = self._generalize(line, pattern, wildcards)
        watched, variables, label = [], [], b""
        for index, token in enumerate(line.tokens):
            if token.kind == NUMBER or index in wildcards:
                watched.append((xxh3_64_intdigest(token.text) >> 32, token.steady or index in wildcards))
            if token.is_hidden:
                label = b""
            elif token.kind == NUMBER or index in wildcards or (token.kind == NAME and token.text != token.spelling):
                variables.append((label[:32], token.text))
            elif token.kind != TIME:
                label = token.text
        pattern = self._add_steady_values(pattern, watched[:WATCHED_POSITIONS])
        self._rotate_if_full()
        return Pattern(pattern, variables[:LISTED_POSITIONS])

    def has_seen(self, key: int) -> bool:
        """Remember a hash, such as that of the start of a stack trace, and say whether it was known."""
        was_known = self._slots.peek(key) is not None
        self._slots.get(key, [])
        self._rotate_if_full()
        return was_known

    def forget_older_half(self) -> None:
        self._slots.rotate()
        self._rotate_profiles()

    def _generalize(self, line: Line, pattern: int, wildcards: set[int]) -> int:
        """A name's slot is the line with all its names left out. A word's slot has that word left out too."""
        learnable = [
            (index, token.kind, place, xxh3_64_intdigest(token.spelling))
            for index, (token, place) in enumerate(zip(line.tokens, _places(line), strict=True))
            if LITERAL < token.kind < NUMBER and place
        ]
        swaps = [_term(place, _ANY) - _term(place, value) for _, _, place, value in learnable]
        skeleton = pattern + sum(swap for swap, (_, kind, _, _) in zip(swaps, learnable, strict=True) if kind == NAME)
        for swap, (index, kind, place, value) in zip(swaps, learnable, strict=True):
            values = self._slots.get(_term(place, skeleton + swap * (kind == WORD)), [])
            if len(values) <= LITERAL_VALUES and value >> 32 not in values:
                values.append(value >> 32)
            if len(values) > LITERAL_VALUES:
                pattern += swap
                wildcards.add(index)
        return pattern & _MASK

    def _add_steady_values(self, pattern: int, watched: list[tuple[int, bool]]) -> int:
        """A position with few values is an enumeration. Any value but its first makes a pattern of its own."""
        is_new = self._profiles.peek(pattern) is None
        profile = self._profiles.get(pattern, _Profile())
        self._profile_bytes -= 0 if is_new else profile.size_bytes
        for index, (value, may_be_steady) in enumerate(watched):
            if index == len(profile.positions):
                profile.positions.append([value] if may_be_steady else [])
            if not (values := profile.positions[index]):
                continue
            if value != values[0] and profile.lines >= max(STEADY_AFTER, LINES_PER_VALUE * len(values)):
                pattern = _term(index, pattern + value)
            if value not in values:
                values.append(value) if may_be_steady and len(values) < STEADY_VALUES else values.clear()
        profile.lines = min(profile.lines + 1, 2**32 - 1)
        self._profile_bytes += profile.size_bytes
        return pattern

    def _rotate_if_full(self) -> None:
        if self._slots.is_full:
            self._slots.rotate()
        if self._profiles.is_full:
            self._rotate_profiles()

    def _rotate_profiles(self) -> None:
        self._profile_bytes -= sum(profile.size_bytes for profile in self._profiles.rotate().values())

    def dump(self) -> bytes:
        """All that it has learned, as little-endian words. The state folder stores this, so it must not change.

        Each entry is its key, its number of lines (0 for a slot), and its lists of values, each led by its length.
        """
        slots = sorted((self._slots.old | self._slots.young).items())
        entries = [(key, 0, [values]) for key, values in slots]
        entries += [
            (key, p.lines, p.positions) for key, p in sorted((self._profiles.old | self._profiles.young).items())
        ]
        return b"".join(
            struct.pack("<QII", key, lines, len(lists))
            + b"".join(struct.pack(f"<I{len(values)}I", len(values), *values) for values in lists)
            for key, lines, lists in entries
        )

    def load(self, saved: bytes) -> None:
        """Take what `dump` gave, as the older half of an empty learner."""
        words = iter(struct.unpack(f"<{len(saved) // 4}I", saved[: len(saved) // 4 * 4]))
        for low, high, lines, count in zip(words, words, words, words, strict=False):
            lists = [
                [next(words, 0) for _ in range(min(next(words, 0), STEADY_VALUES))]
                for _ in range(min(count, WATCHED_POSITIONS))
            ]
            if not lines:
                self._slots.old[high << 32 | low] = lists[0][: LITERAL_VALUES + 1] if lists else []
            elif self._profiles.peek(high << 32 | low) is None:
                self._profile_bytes += self._profiles.old.setdefault(
                    high << 32 | low, _Profile(lines, lists)
                ).size_bytes
