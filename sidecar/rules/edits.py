"""What an edit hides stays hidden: every copy of a record that is stored, shown or collected goes through `Edits`."""

from collections.abc import Callable, Iterable
from functools import reduce

from sidecar.chunk import Chunk, Record, both, either, inverted, show_sample
from sidecar.kernel.types import Path
from sidecar.rules.base import Outcome, RuleOptions


class Editor(RuleOptions, frozen=True, kw_only=True):
    """A rule that only changes fields. It has no state, so its options are all that there is of it."""

    @property
    def overwrites(self) -> tuple[Path, ...]:
        """The paths whose old values it may remove or replace."""
        raise NotImplementedError

    def edit(self, chunk: Chunk) -> Outcome:
        raise NotImplementedError

    def only(self, is_wanted: Callable[[Path], bool]) -> "Editor | None":
        """What is left of it, if it may edit only these paths."""
        return self if all(map(is_wanted, self.overwrites)) else None


class Edits:
    """The rules that edit, among those that come after one rule."""

    def __init__(self, later: Iterable[RuleOptions | None] = ()) -> None:
        self.rules = [rule for rule in later if isinstance(rule, Editor) and not rule.dry_run]
        self.paths = [path for rule in self.rules for path in rule.overwrites]

    def sparing(self, kept: Path) -> "Edits":
        """The same edits, apart from those that would take all of this field."""
        return self.only(lambda path: not _contains(path, kept))

    def only(self, is_wanted: Callable[[Path], bool]) -> "Edits":
        """The edits of these paths."""
        return Edits(rule.only(is_wanted) for rule in self.rules)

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


def _edited(rule: Editor, chunk: Chunk, mask: bytes | None) -> Chunk:
    """The records keep their order, even where released ones share a position."""
    if mask is None or 0 not in mask:
        return rule.edit(chunk).chunk
    if 1 not in mask:
        return chunk
    edited = iter(rule.edit(chunk.take(mask)).chunk.records())
    others = iter(chunk.take(inverted(mask)).records())
    return Chunk([next(edited if is_edited else others) for is_edited in mask])
