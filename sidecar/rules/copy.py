"""`copy`: set one field from another."""

from typing import Annotated

import msgspec

from sidecar.chunk import Chunk
from sidecar.options.paths import FieldPath, TargetPath
from sidecar.options.values import doc
from sidecar.rules.base import Outcome, Rule, RuleOptions


class Copy(RuleOptions, frozen=True, kw_only=True, tag="copy"):
    """Copies a value. A record that lacks it is left alone."""

    source: Annotated[FieldPath, doc("The field to read.")] = msgspec.field(name="from")
    to: Annotated[TargetPath, doc("The field to set. Any old value is overwritten.")]

    def start(self, owner: str) -> Rule:
        return _Copier(self)


class _Copier(Rule):
    edits = True

    def __init__(self, options: Copy) -> None:
        self._options = options

    def edit(self, chunk: Chunk) -> Outcome:
        edited, errors = chunk.write(self._options.to.steps, chunk.read(self._options.source.steps))
        return Outcome(edited, errors=errors)
