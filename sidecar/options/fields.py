"""What an option needs of a field, so that a field that is absent, or is of the wrong type, can be reported."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from sidecar.chunk import Chunk
from sidecar.kernel.types import KINDS, UNORDERED
from sidecar.options.paths import FieldPath

ABSENT, NULL, NUMBER, STRING, BINARY = map(KINDS.index, ("absent", "null", "a number", "a string", "binary"))
ANY_KIND = frozenset(range(len(KINDS))) - {ABSENT}


def fields_inside(chunk: Chunk, path: FieldPath) -> Chunk:
    """The records as a condition with `inside` sees them.

    Fluent Bit's `Merge_Log` moves the fields of `log` to the top of the record. It then leaves no `log`, or the one
    that the line itself had, so for that path the record's own fields count too.
    """
    return chunk.inside(path.steps, path.steps == (b"log",))


class FieldUse(NamedTuple):
    option: str  # such as `when` or `fields`
    path: FieldPath
    inside: tuple[FieldPath, ...] = ()  # the strings that hold the field, the outermost first
    test: str = ""  # such as `matches`; empty for a key
    kinds: frozenset[int] = ANY_KIND  # those that it can use, as indexes in `KINDS`
    is_numeric: bool = False  # it can use a number, or a string that holds one

    def __str__(self) -> str:
        return " inside ".join(map(str, (self.path, *reversed(self.inside))))

    @property
    def needs(self) -> str:
        return "a number" if self.is_numeric else " or ".join(KINDS[kind] for kind in sorted(self.kinds))

    def view(self, chunk: Chunk) -> Chunk:
        """The records in which to look for `path`."""
        for path in self.inside:
            chunk = fields_inside(chunk, path)
        return chunk

    def unusable(self, chunk: Chunk) -> set[int] | None:
        """None if one of these records has a value that it can use. Otherwise the kinds of their values."""
        view, steps = self.view(chunk), self.path.steps
        found = view.kinds(steps)
        kinds = {kind for kind in ANY_KIND if kind in found}
        if not kinds:
            return kinds
        if self.is_numeric:
            return kinds if view.compare(steps, b"\0").count(UNORDERED) == len(view) else None
        return None if kinds & self.kinds else kinds

    def problem(self, kinds: set[int]) -> str:
        """Says why values of only these kinds are of no use. It never quotes a value."""
        if not kinds:
            return "is never present"
        names = ("text that is no number" if self.is_numeric and k == STRING else KINDS[k] for k in sorted(kinds))
        return f'is always {" or ".join(names)}, but "{self.test or self.option}" needs {self.needs}'


def key_uses(option: str, paths: Iterable[FieldPath | None]) -> Iterator[FieldUse]:
    return (FieldUse(option, path) for path in paths if path)
