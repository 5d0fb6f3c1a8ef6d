"""Checkpoints: the summaries that a rule would release now, kept in the state folder in case of a crash.

After a crash they are restored like held records, and go on through any later rules.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial

from sidecar import log
from sidecar.engine.held import WhenSafe, stored_item
from sidecar.engine.stage import Stage
from sidecar.state.database import Item
from sidecar.state.records import dump_records
from sidecar.state.store import Store


@dataclass(slots=True)
class _Checkpoint:
    changes: int = 0  # the stage's, when it was made
    items: list[Item] = field(default_factory=list)


class Checkpoints:
    """One pipeline's checkpoints."""

    def __init__(self, store: Store, listener: str, tenant: str) -> None:
        self._store, self._listener, self._tenant = store, listener, tenant
        self._latest: dict[Stage, _Checkpoint] = {}
        self._deleting = 0  # old checkpoints that wait until the summaries released since then are safe

    def are_current(self, stages: list[Stage]) -> bool:
        counting = [stage for stage in stages if stage.rule.held and not stage.options.dry_run]
        return all(stage in self._latest and self._latest[stage].changes == stage.changes for stage in counting)

    def save(self, stages: list[Stage], when_safe: WhenSafe) -> Iterator[None]:
        """Replace each checkpoint that is out of date, one part in each step."""
        if self._deleting:
            return
        for index, stage in enumerate(stages):
            if stage.rule.held and not stage.options.dry_run:
                passed = stages if stage.later_edits.rules else stages[: index + 1]  # no edit may run twice
                item = stored_item(self._listener, self._tenant, stage, [each.options for each in passed])
                yield from self._replace(stage, item, when_safe)

    def _replace(self, stage: Stage, item: Item, when_safe: WhenSafe) -> Iterator[None]:
        """The new checkpoint may count on the old one's room. If it still does not fit, the old one stays."""
        checkpoint, changes = self._latest.setdefault(stage, _Checkpoint()), stage.changes
        if checkpoint.changes == changes:
            return
        old, old_bytes = len(checkpoint.items), sum(each.size for each in checkpoint.items)
        parts = stage.filter.open_counts() if stage.filter else ()
        for part in filter(None, parts):
            payload = dump_records(stage.later_edits.apply(part), self._listener)
            if not self._store.has_room(len(payload) - old_bytes, items=1 - old):
                log.warning("the state folder is full, so a crash would lose the latest counts of open summaries")
                if old:
                    for new in checkpoint.items[old:]:
                        self._store.delete(new)
                    del checkpoint.items[old:]
                return
            checkpoint.items.append(self._store.put(item._replace(records=len(part)), payload))
            yield
            if self._latest.get(stage) is not checkpoint:
                return
        checkpoint.changes = changes
        self._delete(checkpoint.items[:old], when_safe)
        del checkpoint.items[:old]

    def delete_released(self, when_safe: WhenSafe) -> None:
        for stage in [stage for stage in self._latest if not stage.rule.held]:
            self._delete(self._latest.pop(stage).items, when_safe)

    def _delete(self, items: list[Item], when_safe: WhenSafe) -> None:
        if items:
            self._deleting += 1
            when_safe(partial(self._delete_now, items))

    def _delete_now(self, items: list[Item]) -> None:
        self._deleting -= 1
        for item in items:
            self._store.delete(item)
