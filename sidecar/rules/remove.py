"""`remove`: delete fields."""

from collections.abc import Callable
from typing import Annotated

import msgspec

from sidecar.chunk import Chunk
from sidecar.kernel.types import Path
from sidecar.options.paths import TargetPath
from sidecar.options.values import doc
from sidecar.rules.base import Outcome
from sidecar.rules.edits import Editor


class Remove(Editor, frozen=True, kw_only=True, tag="remove"):
    """Deletes fields."""

    fields: Annotated[tuple[TargetPath, ...], doc("The fields to delete, in order.")]

    def __post_init__(self) -> None:
        if not self.fields:
            raise ValueError('"fields" is empty')

    @property
    def overwrites(self) -> tuple[Path, ...]:
        return tuple(path.steps for path in self.fields)

    def edit(self, chunk: Chunk) -> Outcome:
        size_bytes = chunk.size()
        for path in self.fields:
            chunk = chunk.remove(path.steps)
        return Outcome(chunk, removed_bytes=max(size_bytes - chunk.size(), 0))

    def only(self, is_wanted: Callable[[Path], bool]) -> Editor | None:
        left = tuple(path for path in self.fields if is_wanted(path.steps))
        return msgspec.structs.replace(self, fields=left) if left else None
