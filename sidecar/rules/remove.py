"""`remove`: delete fields."""

from typing import Annotated

from sidecar.chunk import Chunk
from sidecar.kernel.types import Path
from sidecar.options.paths import TargetPath
from sidecar.options.values import doc
from sidecar.rules.base import Outcome, Rule, RuleOptions


class Remove(RuleOptions, frozen=True, kw_only=True, tag="remove"):
    """Deletes fields."""

    fields: Annotated[tuple[TargetPath, ...], doc("The fields to delete, in order.")]

    def __post_init__(self) -> None:
        if not self.fields:
            raise ValueError('"fields" is empty')

    @property
    def overwrites(self) -> tuple[Path, ...]:
        return tuple(path.steps for path in self.fields)

    def start(self, owner: str) -> Rule:
        return _Remover(self)


class _Remover(Rule):
    edits = removes = True

    def __init__(self, options: Remove) -> None:
        self._options = options

    def edit(self, chunk: Chunk) -> Outcome:
        for path in self._options.fields:
            chunk = chunk.remove(path.steps)
        return Outcome(chunk)
