"""Hands the records that a pipeline's rules drop or fold to the `Retainer`."""

from collections.abc import Callable
from functools import partial

from sidecar import log
from sidecar.chunk import Chunk, both, inverted, selector
from sidecar.engine.stage import Stage
from sidecar.errors import PeerError
from sidecar.kernel.types import DROPPED, HELD, RETAINED
from sidecar.rules.base import Outcome, RuleContext
from sidecar.state.retained.batches import PackedBatch, pack_batch, read_batch
from sidecar.state.retained.writer import Retainer

_TAKEN = selector(DROPPED, HELD)

Settle = Callable[[Chunk | None], None]
"""Call it with None once the records are retained, or with the records if they cannot be."""


class Retention:
    """One pipeline's. `wait` holds back its acknowledgements until the result is called."""

    def __init__(self, retainer: Retainer, listener: str, tenant: str, wait: Callable[[], Settle]) -> None:
        self.retainer, self._listener, self._tenant, self._wait = retainer, listener, tenant, wait

    def add(self, stage: Stage, fed: Chunk, outcome: Outcome, context: RuleContext) -> None:
        """The copies get the edits of the later rules, so that they lack whatever those would remove."""
        mask = outcome.verdicts.translate(_TAKEN)
        if 1 in mask and 1 in (earlier := fed.flagged(RETAINED)):
            mask = both(mask, inverted(earlier))
        if 1 in mask:
            chunk, options = fed.take(mask), stage.stateful
            try:
                chunk = stage.later_edits.apply(chunk)
                batch = pack_batch(
                    chunk,
                    tenant=self._tenant,
                    listener=self._listener,
                    chunk_key=context.chunk_key,
                    digests=outcome.digests if options and options.has_ids else b"",
                    mask=mask,
                    now_ns=context.now_ns,
                    by_arrival=options is not None and options.window_clock == "arrival",
                )
            except Exception as error:  # the rule has already dropped them, so they are sent on from here
                self.retainer.maintenance.folder.failures += 1
                if isinstance(error, PeerError):
                    log.warning("some records are in a form that cannot be retained, and passed", owner=stage.owner)
                else:
                    log.bug("some records could not be retained, and passed", error, owner=stage.owner)
                self._wait()(chunk)
                return
            self.retainer.add(self._tenant, batch, partial(_settle, self._wait(), batch))


def _settle(settle: Settle, batch: PackedBatch, is_stored: bool) -> None:
    settle(None if is_stored else read_batch(batch.data).records())
