"""`when` and `unless`."""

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
    """A `field` with one of `equals`, `in`, `exists` and `matches`; or `all` or `any` of other conditions."""

    field: Annotated[FieldPath | None, doc("The path to look at.")] = None
    equals: Annotated[Any, doc('Its value is this. `1` equals `1.0` but not `"1"`.')] = msgspec.UNSET
    among: Annotated[tuple[Any, ...] | None, doc("Its value is one of these.")] = msgspec.field(default=None, name="in")
    exists: Annotated[bool | None, doc("It is present, even if null; with `false`, absent.")] = None
    matches: Annotated[str | None, doc("It is a string in which this RE2 pattern is found.")] = None
    all: Annotated[tuple["Condition", ...], doc("Every one of these holds.")] = ()
    any: Annotated[tuple["Condition", ...], doc("At least one of these holds.")] = ()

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
        """The mask of the records that meet it."""
        if self.field is None:
            return functools.reduce(both if self.all else either, (part.test(chunk) for part in self.all or self.any))
        if self._pattern is not None:
            return chunk.matching(self.field.steps, self._pattern)
        if self.exists is None:
            return chunk.among(self.field.steps, self._values)
        present = chunk.present(self.field.steps)
        return present if self.exists else inverted(present)
