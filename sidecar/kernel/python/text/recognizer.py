"""Steps through a table of the formats of multi-line events. `sidecar/rules/events.py` has the table."""

import functools
from collections.abc import Sequence

from sidecar.kernel.python.text.masks import Pattern
from sidecar.kernel.types import BETWEEN_EVENTS, Action

_MOST_PREFIXES = 3


@functools.cache
def _anchored(pattern: str) -> Pattern:
    return Pattern(f"^(?:{pattern})")


class _Choice:
    """Patterns that match at the start of a text. One search rules them all out."""

    def __init__(self, patterns: Sequence[str]) -> None:
        self._patterns, self._any = patterns, "|".join(patterns)

    def first(self, text: bytes) -> tuple[int, int] | None:
        """The index of the first pattern that matches, and where its match ends."""
        if _anchored(self._any).found_in(text):
            for index, pattern in enumerate(self._patterns):
                if (end := _anchored(pattern)._end_in(text)) is not None:
                    return index, end
        return None


class Recognizer:
    """It keeps no state, so all tenants can share one.

    Each state has steps: a pattern, an `Action`, and the number of the next state. Each prefix has three patterns, of
    which the second names the writer.
    """

    def __init__(
        self, states: Sequence[Sequence[tuple[str, int, int]]], prefixes: Sequence[tuple[str, str, str]]
    ) -> None:
        self._states, self._prefixes = states, prefixes
        self._choices = [_Choice([pattern for pattern, _, _ in steps]) for steps in states]
        self._any_prefix = _Choice(["".join(parts) for parts in prefixes])

    def split(self, line: bytes) -> tuple[bytes, bytes]:
        """The writer that a line's prefixes name, and its text without them or its line end.

        A writer within another, such as a process in a container, has a name that starts with the other's.
        """
        writer, text = b"", line.rstrip(b"\r\n")
        for _ in range(_MOST_PREFIXES):
            if not (found := self._any_prefix.first(text)):
                break
            index, end = found
            before, name, _ = self._prefixes[index]
            named = text[_anchored(before)._end_in(text) : end]
            writer += named[: _anchored(name)._end_in(named) or 0] + b"\0"
            text = text[end:]
        return writer, text

    def step(self, state: int, text: bytes) -> tuple[int, int, int]:
        """What a line does to an event in this state, the state after it, and how much of the line showed that.

        It is never CLOSE: such a line is read again, as one that comes between events.
        """
        if found := self._choices[state].first(text):
            _, action, following = self._states[state][found[0]]
            if action != Action.CLOSE:
                return action, following, found[1]
        return (Action.OPEN, BETWEEN_EVENTS, 0) if state == BETWEEN_EVENTS else self.step(BETWEEN_EVENTS, text)
