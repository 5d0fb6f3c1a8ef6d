"""Learns which words and names vary, and gives each line the hash of its pattern."""

import functools
import struct
from typing import Generic, TypeVar

from xxhash import xxh3_64_intdigest

from sidecar.kernel.python.condense.hashes import MASK, term
from sidecar.kernel.python.condense.line import Line, Token
from sidecar.kernel.python.condense.profiles import Finding, Profile, Variable, add_frequent_values
from sidecar.kernel.python.condense.words import LITERAL, NAME, NUMBER, WORD

LITERAL_VALUES, LOOSE_LITERAL_VALUES = 3, 7  # a slot becomes a wildcard at its next distinct value
LEAST_WORDS = 3  # a line with fewer learns nothing
ESTABLISHED_LINES = 10  # a pattern with so many lines is never folded into a wildcard
LONGEST_RUN = 8  # of adjacent numbers, of which each is watched
MOST_VARIABLES = 32
_ANY = 1  # in place of the hash of the spelling of a number or a wildcard
_SLOT_BYTES = 400  # what CPython takes
V = TypeVar("V")
_Places = list[tuple[Token, int, int]]
_cached_term = functools.lru_cache(maxsize=2048)(term)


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


def _places(line: Line) -> _Places:
    """Each token, its place in the pattern, and how many numbers come straight before it. Those share one place."""
    places, count, run, after_number = [], 0, 0, False
    for token in line.tokens:
        is_number = token.kind >= NUMBER
        run = run + 1 if is_number and after_number else 0
        if not (run or token.in_tail):
            count += 1
        places.append((token, count, run))
        after_number = is_number
    return places


def literal_hash(line: Line) -> int:
    """The hash of a line with only its numbers masked."""
    return _hash_of(_places(line))


def _hash_of(places: _Places) -> int:
    pattern, outcomes = 0, set()
    for token, place, run in places:
        if token.in_tail:
            if token.is_outcome:
                key = xxh3_64_intdigest(token.label) if token.has_key else 0
                outcomes.add(term(0, key + xxh3_64_intdigest(token.spelling)))
        elif not run:
            spelling = _ANY if token.kind >= NUMBER else xxh3_64_intdigest(token.spelling)
            pattern += _cached_term(place << 8 | token.before, spelling)
    return (pattern + sum(outcomes)) & MASK


def _variables(places: _Places, wildcards: set[int]) -> list[Variable]:
    """In the tail of a field, only a quantity with a key is watched, and it is known by that key."""
    found = []
    for index, (token, place, run) in enumerate(places):
        if token.in_tail:
            if token.quantity is not None and token.has_key:
                found.append(Variable(xxh3_64_intdigest(token.label) >> 32 | 1 << 31, token))
        elif index in wildcards or (token.kind == NAME and token.text != token.spelling):
            found.append(Variable(place * LONGEST_RUN, token, index in wildcards))
        elif token.kind == NUMBER and run < LONGEST_RUN:
            found.append(Variable(place * LONGEST_RUN + run, token))
    return found[:MOST_VARIABLES]


class Learner:
    def __init__(self, most_slots: int) -> None:
        self._slots = Generations[list[int]](most_slots)  # the first distinct values at one position of one skeleton
        self._profiles = Generations[Profile](most_slots // 4)
        self._profile_bytes = 0

    @property
    def size_bytes(self) -> int:
        return len(self._slots) * _SLOT_BYTES + self._profile_bytes

    def read(self, line: Line, minute: int, words_may_vary: bool = True) -> Finding:
        """Learn from a line, and say what its pattern is and what is odd about it."""
        places = _places(line)
        pattern, wildcards = _hash_of(places), set[int]()
        known = self._profiles.peek(pattern)
        may_learn = words_may_vary and not (known and known.lines >= ESTABLISHED_LINES)
        if may_learn and sum(token.kind < NUMBER and bool(token.text) for token in line.tokens) >= LEAST_WORDS:
            pattern = self._generalize(places, pattern, wildcards)
        finding = Finding(pattern, _variables(places, wildcards))
        profile = self._take_profile(pattern, minute)
        finding.is_familiar = profile.lines > ESTABLISHED_LINES
        profile.count_values(finding)
        profile.measure(finding, minute)
        self._profile_bytes += profile.resize()
        if words_may_vary and add_frequent_values(finding, profile.lines_a_minute):
            profile = self._take_profile(finding.pattern, minute)  # a route has its own usual latency
            profile.measure(finding, minute)
            self._profile_bytes += profile.resize()
        self._rotate_if_full()
        return finding

    def _take_profile(self, pattern: int, minute: int) -> Profile:
        """The caller resizes it when it has changed it."""
        profile = self._profiles.get(pattern, self._profiles.peek(pattern) or Profile())
        profile.count_line(minute)
        return profile

    def has_seen(self, key: int) -> bool:
        """Remember a hash, such as that of the start of a stack trace, and say whether it was known."""
        was_known = self._slots.peek(key) is not None
        self._slots.get(key, [])
        self._rotate_if_full()
        return was_known

    def forget_older_half(self) -> None:
        self._slots.rotate()
        self._rotate_profiles()

    def _generalize(self, places: _Places, pattern: int, wildcards: set[int]) -> int:
        """A name's slot is the line with all its names left out. A word's slot has that word left out too."""
        learnable = []
        skeleton = pattern
        for index, (token, count, _) in enumerate(places):
            if LITERAL < token.kind < NUMBER and not token.in_tail:
                place, value = count << 8 | token.before, xxh3_64_intdigest(token.spelling)
                swap = _cached_term(place, _ANY) - _cached_term(place, value)
                learnable.append((index, token, place, value >> 32, swap))
                skeleton += swap if token.kind == NAME else 0
        for index, token, place, value, swap in learnable:
            values = self._slots.get(term(place, skeleton + swap if token.kind == WORD else skeleton), [])
            most = LOOSE_LITERAL_VALUES if token.is_loose else LITERAL_VALUES
            if len(values) <= most and value not in values:
                values.append(value)
            if len(values) > most:
                pattern += swap
                wildcards.add(index)
        return pattern & MASK

    def _rotate_if_full(self) -> None:
        if self._slots.is_full:
            self._slots.rotate()
        if self._profiles.is_full:
            self._rotate_profiles()

    def _rotate_profiles(self) -> None:
        self._profile_bytes -= sum(profile.size_bytes for profile in self._profiles.rotate().values())

    def dump(self) -> bytes:
        """What it has learned, as little-endian words: for each entry its key, 1 for a profile, and its length."""
        entries = [(key, 0, values) for key, values in sorted((self._slots.old | self._slots.young).items())]
        profiles = self._profiles.old | self._profiles.young
        entries += [(key, 1, profiles[key].dump()) for key in sorted(profiles)]
        return b"".join(
            struct.pack(f"<QII{len(words)}I", key, kind, len(words), *words) for key, kind, words in entries
        )

    def load(self, saved: bytes) -> None:
        """Take what `dump` gave, as the older half of an empty learner."""
        words = struct.unpack(f"<{len(saved) // 4}I", saved[: len(saved) // 4 * 4])
        at = 0
        while at + 4 <= len(words):
            low, high, is_profile, length = words[at : at + 4]
            key, own = high << 32 | low, list(words[at + 4 : at + 4 + length])
            at += 4 + length
            if not is_profile:
                self._slots.old[key] = own[: LOOSE_LITERAL_VALUES + 1]
            elif self._profiles.peek(key) is None:
                self._profiles.old[key] = profile = Profile.load(iter(own))
                self._profile_bytes += profile.resize()
