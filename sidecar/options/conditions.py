"""The conditions that `when`, `unless` and `exempt` take."""

import functools
import math
from collections.abc import Iterator
from functools import cached_property
from typing import Annotated, Any

import msgspec

from sidecar import kernel
from sidecar.chunk import UNREADABLE, Chunk, Record, both, either, inverted, pack, selector
from sidecar.kernel.types import ABOVE, BELOW, EQUAL
from sidecar.options.fields import NULL, STRING, FieldUse, fields_inside
from sidecar.options.paths import FieldPath, TargetPath
from sidecar.options.patterns import compile_pattern
from sidecar.options.values import Options, doc

_VALUE = (b"v",)
_ORDERS = {"gt": selector(ABOVE), "gte": selector(ABOVE, EQUAL), "lt": selector(BELOW), "lte": selector(BELOW, EQUAL)}


def _holding(values: list[bytes]) -> Chunk:
    """A record for each value, with it at `_VALUE`, so that the kernel judges options as it judges fields."""
    return Chunk([Record(b"\x81\xa1v" + value) for value in values])


def _bound(name: str, value: object) -> bytes:
    """An environment variable gives a string. An integer becomes one too, since msgpack cannot hold every integer."""
    is_finite = type(value) in (int, str) or (isinstance(value, float) and math.isfinite(value))
    packed = pack(value if isinstance(value, float) else str(value))
    if not is_finite or _holding([packed]).compare(_VALUE, packed)[0] != EQUAL:
        raise ValueError(f'"{name}" takes a number with no unit, such as 500 or 0.25')
    return packed


class Condition(Options, frozen=True, kw_only=True):
    """A condition tests one `field` with `equals`, `in`, `exists`, `matches` or the bounds `gt`, `gte`, `lt` and `lte`,
    or it combines other conditions with `all`, `any` or `not`.
    """

    field: Annotated[FieldPath | None, doc("The field to test.")] = None
    inside: Annotated[
        TargetPath | None, doc("Look for the condition's fields in the JSON object or the logfmt in this string.")
    ] = None
    equals: Annotated[Any, doc('The field has this value. `1` equals `1.0`, but not `"1"`.')] = msgspec.UNSET
    among: Annotated[tuple[Any, ...] | None, doc("The field has one of these values.")] = msgspec.field(
        default=None, name="in"
    )
    exists: Annotated[
        bool | None, doc("With `true`, the field is present, even if null. With `false`, it is absent.")
    ] = None
    matches: Annotated[str | None, doc("The field is a string that contains a match of this RE2 pattern.")] = None
    gt: Annotated[Any, doc("The field is a number, or a string that holds one, greater than this.")] = msgspec.UNSET
    gte: Annotated[Any, doc("As `gt`, for a number that is at least this.")] = msgspec.UNSET
    lt: Annotated[Any, doc("As `gt`, for a number that is less than this.")] = msgspec.UNSET
    lte: Annotated[Any, doc("As `gt`, for a number that is at most this.")] = msgspec.UNSET
    all: Annotated[tuple["Condition", ...], doc("All of these conditions are true.")] = ()
    any: Annotated[tuple["Condition", ...], doc("At least one of these conditions is true.")] = ()
    negated: Annotated["Condition | None", doc("This condition is false.")] = msgspec.field(default=None, name="not")

    def __post_init__(self) -> None:
        try:
            _ = self._values
        except UNREADABLE:
            raise ValueError("no record can hold that value") from None
        tests = [self.equals is not msgspec.UNSET, *(x is not None for x in (self.among, self.exists, self.matches))]
        tests.append(bool(self._bounds))
        combined = bool(self.all) + bool(self.any) + bool(self.negated)
        if sum(tests) + combined != 1 or (self.field is not None) != (True in tests):
            raise ValueError(
                "give a field with one of equals, in, exists and matches, or with gt, gte, lt or lte; "
                "or give all, any or not"
            )
        self._check_range()
        _ = self._pattern

    def _check_range(self) -> None:
        lower, upper = ([name for name in self._bounds if name.startswith(side)] for side in ("gt", "lt"))
        for names in (lower, upper):
            if len(names) > 1:
                raise ValueError(f'give "{names[0]}" or "{names[1]}", not both')
        if lower and upper:
            order = _holding([self._bounds[lower[0]]]).compare(_VALUE, self._bounds[upper[0]])[0]
            if order == ABOVE or (order == EQUAL and lower + upper != ["gte", "lte"]):
                raise ValueError(f'no number meets both "{lower[0]}" and "{upper[0]}"; for either one, use "any"')

    @cached_property
    def _values(self) -> list[bytes]:
        if self.equals is not msgspec.UNSET:
            return [pack(self.equals)]
        return [pack(value) for value in self.among or ()]

    @cached_property
    def _bounds(self) -> dict[str, bytes]:
        return {name: _bound(name, value) for name in _ORDERS if (value := getattr(self, name)) is not msgspec.UNSET}

    @cached_property
    def _pattern(self) -> kernel.Pattern | None:
        return None if self.matches is None else compile_pattern(self.matches)

    @property
    def parts(self) -> tuple["Condition", ...]:
        return (self.negated,) if self.negated else self.all or self.any

    def test(self, chunk: Chunk) -> bytes:
        """Returns a mask of the records that meet the condition."""
        if self.inside:
            chunk = fields_inside(chunk, self.inside)
        if self.negated:
            return inverted(self.negated.test(chunk))
        if self.field is None:
            return functools.reduce(both if self.all else either, (part.test(chunk) for part in self.parts))
        steps = self.field.steps
        if self._pattern is not None:
            return chunk.matching(steps, self._pattern)
        if self._bounds:
            masks = (chunk.compare(steps, bound).translate(_ORDERS[name]) for name, bound in self._bounds.items())
            return functools.reduce(both, masks)
        if self.exists is None:
            return chunk.among(steps, self._values)
        present = chunk.present(steps)
        return present if self.exists else inverted(present)

    def uses(self, option: str, inside: tuple[FieldPath, ...] = ()) -> Iterator[FieldUse]:
        """Each field that it tests. `option` is the one that holds the condition."""
        inside = (*inside, self.inside) if self.inside else inside
        for part in self.parts:
            yield from part.uses(option, inside)
        if self.field is None:
            return
        use = FieldUse(option, self.field, inside)
        if self.matches is not None:
            yield use._replace(test="matches", kinds=frozenset([STRING]))
        elif self._bounds:
            yield use._replace(test=next(iter(self._bounds)), is_numeric=True)
        elif (kinds := frozenset(_holding(self._values).kinds(_VALUE))) - {NULL}:
            yield use._replace(test="equals" if self.among is None else "in", kinds=kinds)
        else:  # Any value answers the question whether a field exists, or is null.
            yield use
