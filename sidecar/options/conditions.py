"""The conditions that `when` and `unless` take."""

import functools
from functools import cached_property
from typing import Annotated, Any

import msgspec

from sidecar import kernel
from sidecar.chunk import UNREADABLE, Chunk, both, either, inverted, pack
from sidecar.options.paths import FieldPath
from sidecar.options.values import Options, doc


def compile_pattern(pattern: str) -> kernel.Pattern:
    try:
        return kernel.Pattern(pattern)
    except ValueError as error:
        raise ValueError(
            f"not a pattern in RE2's syntax, which has no look-around or back-reference: {error}"
        ) from None


class Condition(Options, frozen=True, kw_only=True):
    """A condition tests one `field` with `equals`, `in`, `exists` or `matches`, or it combines other conditions with
    `all` or `any`.
    """

    field: Annotated[FieldPath | None, doc("The field to test.")] = None
    equals: Annotated[Any, doc('The field has this value. `1` equals `1.0`, but not `"1"`.')] = msgspec.UNSET
    among: Annotated[tuple[Any, ...] | None, doc("The field has one of these values.")] = msgspec.field(
        default=None, name="in"
    )
    exists: Annotated[
        bool | None, doc("With `true`, the field is present, even if null. With `false`, it is absent.")
    ] = None
    matches: Annotated[str | None, doc("The field is a string that contains a match of this RE2 pattern.")] = None
    all: Annotated[tuple["Condition", ...], doc("All of these conditions are true.")] = ()
    any: Annotated[tuple["Condition", ...], doc("At least one of these conditions is true.")] = ()

    def __post_init__(self) -> None:
        tests = [self.equals is not msgspec.UNSET, *(x is not None for x in (self.among, self.exists, self.matches))]
        if sum(tests) + bool(self.all) + bool(self.any) != 1 or (self.field is not None) != (True in tests):
            raise ValueError("give a field with one of equals, in, exists and matches; or give all, or any")
        try:
            _ = self._values
        except UNREADABLE:
            raise ValueError("no record can hold that value") from None
        _ = self._pattern

    @cached_property
    def _values(self) -> list[bytes]:
        return [pack(value) for value in (self.among or () if self.equals is msgspec.UNSET else [self.equals])]

    @cached_property
    def _pattern(self) -> kernel.Pattern | None:
        return None if self.matches is None else compile_pattern(self.matches)

    def test(self, chunk: Chunk) -> bytes:
        """Returns a mask of the records that meet the condition."""
        if self.field is None:
            return functools.reduce(both if self.all else either, (part.test(chunk) for part in self.all or self.any))
        if self._pattern is not None:
            return chunk.matching(self.field.steps, self._pattern)
        if self.exists is None:
            return chunk.among(self.field.steps, self._values)
        present = chunk.present(self.field.steps)
        return present if self.exists else inverted(present)
