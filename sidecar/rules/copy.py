"""`copy`: set one field from another."""

from collections import Counter
from collections.abc import Iterable
from typing import Annotated

import msgspec

from sidecar.chunk import Chunk
from sidecar.kernel.types import Bounds, Path
from sidecar.options.paths import FieldPath, TargetPath
from sidecar.options.values import doc
from sidecar.rules.aggregate import Aggregate
from sidecar.rules.base import Outcome, RuleOptions
from sidecar.rules.edits import Editor

MAX_GROWTH = 32  # how often the rules of one list may repeat a value in a record
_MAX_PLACES = 2000  # keeps the check itself quick
_BOUNDS = Bounds()  # a copy must leave a record that a server with the default limits can read

_Place = tuple[bytes, ...]


class Copy(Editor, frozen=True, kw_only=True, tag="copy"):
    """Copies a value. A record that lacks it is left alone."""

    source: Annotated[FieldPath, doc("The field to read.")] = msgspec.field(name="from")
    to: Annotated[TargetPath, doc("The field to set. Any old value is overwritten.")]

    @property
    def overwrites(self) -> tuple[Path, ...]:
        return (self.to.steps,)

    def edit(self, chunk: Chunk) -> Outcome:
        edited, errors = chunk.copy(self.source.steps, self.to.steps, _BOUNDS)
        return Outcome(edited, errors=errors)


def check_growth(rules: Iterable[RuleOptions]) -> None:
    """Refuses rules that would multiply a record's size if they all applied, as copies of earlier copies do."""
    places: set[tuple[_Place, _Place]] = {((), ())}  # a field of the original record, and a path at which it may be now
    earlier_growth = 1
    written: list[_Place] = []
    is_wrapped = False  # whether a rule may have put text inside a map or an array since the last one that joined
    for rule in rules:
        if isinstance(rule, Aggregate):  # It moves values to other paths, so its output counts as a new original.
            earlier_growth = _growth_after(rule, earlier_growth * _most_repeats(places), written, is_wrapped)
            places, target = {((), ())}, rule.target
            is_wrapped = rule.separator is None or (target is not None and len(target.steps) > 1)
        elif isinstance(rule, Copy):
            places |= _copied(places, _loosely(rule.source), _loosely(rule.to))
            target, is_wrapped = rule.to, True
        else:
            continue
        written += [_loosely(target)] if target else []
        if len(places) > _MAX_PLACES:
            raise ValueError(f'the "copy" rules could put values in more than {_MAX_PLACES} places; use fewer')
        if earlier_growth * _most_repeats(places) > MAX_GROWTH:
            raise ValueError(
                f'the rules up to the "{rule.kind}" to {target} could make a record more than {MAX_GROWTH} times '
                "as large; copy or collect a value less often, and not from a field that holds copies"
            )


def _growth_after(rule: Aggregate, growth: int, written: list[_Place], is_wrapped: bool) -> int:
    """It repeats a value that it both keeps and collects. Joining writes a map as JSON, which doubles backslashes."""
    if rule.target is None:
        return growth
    value = _loosely(rule.value) if rule.value else ()
    repeated = [kept for kept in map(_loosely, rule.keep) if _overlap(kept, value)]
    if repeated:
        growth += growth if any(_overlap(kept, place) for kept in repeated for place in written) else 1
    is_escaped = rule.separator is not None and (is_wrapped or rule.value is None)
    return growth * 2 if is_escaped else growth


def _overlap(one: _Place, other: _Place) -> bool:
    return one[: len(other)] == other[: len(one)]


def _loosely(path: FieldPath) -> _Place:
    """Paths that may find the same value become equal: a dot may be part of a flat key, and `remove` shifts items."""
    return tuple(b".".join(step if isinstance(step, bytes) else b"[]" for step in path.steps).split(b"."))


def _copied(places: set[tuple[_Place, _Place]], source: _Place, target: _Place) -> set[tuple[_Place, _Place]]:
    added = set()
    for original, place in places:
        if source[: len(place)] == place:
            added.add((original + source[len(place) :], target))
        elif place[: len(source)] == source:
            added.add((original, target + place[len(source) :]))
    return added


def _most_repeats(places: set[tuple[_Place, _Place]]) -> int:
    """A value is repeated by each copy of itself, and by each copy of a field that holds it."""
    counts = Counter(original for original, _ in places)
    most, holders = 0, list[tuple[_Place, int]]()
    for original in sorted(counts):  # a field comes just before its parts
        while holders and original[: len(holders[-1][0])] != holders[-1][0]:
            holders.pop()
        repeats = counts[original] + (holders[-1][1] if holders else 0)
        holders.append((original, repeats))
        most = max(most, repeats)
    return most
