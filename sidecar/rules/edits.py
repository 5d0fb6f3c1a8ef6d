"""What an edit hides stays hidden: every copy of a record that is stored, shown or collected goes through `Edits`."""

from collections.abc import Callable, Iterable
from functools import reduce

import msgspec

from sidecar.chunk import Chunk, Record, both, either, inverted, show_sample
from sidecar.kernel.types import Path
from sidecar.rules.base import RuleOptions
from sidecar.rules.remove import Remove


class Edits:
    """The rules that edit, among those that come after one rule."""

    def __init__(self, later: Iterable[RuleOptions] = ()) -> None:
        self.rules = [rule for rule in later if rule.overwrites and not rule.dry_run]
        self.paths = [path for rule in self.rules for path in rule.overwrites]

    def sparing(self, kept: Path) -> "Edits":
        """The same edits, apart from those that would take all of this field."""
        return self.only(lambda path: not _contains(path, kept))

    def only(self, is_wanted: Callable[[Path], bool]) -> "Edits":
        """The edits of these paths."""
        rules = []
        for rule in self.rules:
            if all(map(is_wanted, rule.overwrites)):
                rules.append(rule)
            elif isinstance(rule, Remove) and (left := [field for field in rule.fields if is_wanted(field.steps)]):
                rules.append(msgspec.structs.replace(rule, fields=tuple(left)))
        return Edits(rules)

    def takes(self, field: Path) -> bool:
        """Whether an edit may take all of this field."""
        return any(_contains(path, field) for path in self.paths)

    def apply(self, chunk: Chunk) -> Chunk:
        """The records as they would leave the pipeline. Nothing is counted."""
        for rule in self.rules:
            chunk = _edited(rule, chunk, rule.selects(chunk))
        return chunk

    def hide(self, chunk: Chunk) -> Chunk:
        """As `apply`, but a rule edits only the records in which it would remove or overwrite something."""
        for rule in self.rules:
            mask = reduce(either, map(chunk.present, rule.overwrites))
            selected = rule.selects(chunk)
            chunk = _edited(rule, chunk, mask if selected is None else both(mask, selected))
        return chunk

    def finds_anything(self, chunk: Chunk) -> bool:
        """Whether any record has a value that these rules may remove or overwrite."""
        return any(1 in chunk.present(path) for path in self.paths)

    def show(self, record: Record) -> str:
        """Format a record for a list of samples."""
        return show_sample(self.apply(Chunk([record])).record(0).body)


def _contains(outer: Path, inner: Path) -> bool:
    return inner[: len(outer)] == outer


def _edited(rule: RuleOptions, chunk: Chunk, mask: bytes | None) -> Chunk:
    """The records keep their order, even where released ones share a position."""
    if mask is None or 0 not in mask:
        return rule.editor.edit(chunk).chunk
    if 1 not in mask:
        return chunk
    edited = iter(rule.editor.edit(chunk.take(mask)).chunk.records())
    others = iter(chunk.take(inverted(mask)).records())
    return Chunk([next(edited if is_edited else others) for is_edited in mask])
