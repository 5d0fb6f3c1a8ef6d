"""Shows blank lines of text to the rules that follow stack traces, and to no others.

The kernel reads a blank line as opaque, so that it passes every rule. But a Go panic has blank lines inside it.
"""

import msgspec

from sidecar.chunk import Chunk, both, either, inverted, pack_text
from sidecar.kernel.types import BLANK, EDITED, OPAQUE, RELEASED
from sidecar.options.conditions import Condition
from sidecar.rules.base import RuleOptions

_FOLLOW_TRACES = ("join", "condense")


class _BlankOr(Condition, frozen=True):
    """A blank line meets it, and so does a record that meets one of `any`."""

    def test(self, chunk: Chunk) -> bytes:
        blank = both(chunk.flagged(BLANK), inverted(chunk.flagged(EDITED)))
        return either(blank, super().test(chunk)) if self.any else blank

    def __post_init__(self) -> None:
        """Unlike a condition in a configuration, it may be empty."""


def are_seen_by(rule: RuleOptions) -> bool:
    return rule.kind in _FOLLOW_TRACES


def skipped_by(rule: RuleOptions) -> RuleOptions:
    """Returns the rule, changed to skip blank lines unless it follows traces."""
    if are_seen_by(rule):
        return rule
    return msgspec.structs.replace(rule, unless=_BlankOr(any=(rule.unless,)) if rule.unless else _BlankOr())


def revealed(chunk: Chunk) -> Chunk:
    """Makes each blank line a record like any other line of text."""
    if 1 not in (opaque := chunk.flagged(OPAQUE)):
        return chunk
    records = [
        record._replace(body=b"\x81\xa3log" + pack_text(record.source[:-1].removesuffix(b"\r")), flags=BLANK)
        if record.source.isspace()
        else record
        for record in chunk.take(opaque).records()
    ]
    return Chunk.merge([chunk.take(inverted(opaque)), Chunk(records)])


def in_order(chunk: Chunk) -> Chunk:
    """A blank line that was held, and then skipped a rule, goes back before the line that released it."""
    if 1 not in both(chunk.flagged(BLANK), chunk.flagged(RELEASED)):
        return chunk
    released = chunk.flagged(RELEASED)
    return Chunk.merge([chunk.take(released), chunk.take(inverted(released))])
