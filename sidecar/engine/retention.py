"""Hands the records that a pipeline's rules drop or fold to the `Retainer`."""

import itertools
from collections import deque
from collections.abc import Callable
from functools import partial

from sidecar import log
from sidecar.chunk import Chunk, both, inverted, pack, selector
from sidecar.engine.places import Places
from sidecar.engine.stage import Stage
from sidecar.errors import PeerError
from sidecar.kernel.types import DIGEST_BYTES, DROPPED, HELD, RELEASED, RETAINED
from sidecar.rules.base import Outcome, RuleContext
from sidecar.state.records import Place
from sidecar.state.retained.batches import PackedBatch, column, pack_batch, read_batch
from sidecar.state.retained.writer import Retainer

_TAKEN = selector(DROPPED, HELD)
_RECENT_RECORDS = 1024

Settle = Callable[[Chunk | None], None]
"""Call it with None once the records are retained, or with the records if they cannot be."""


class Retention:
    """One pipeline's. `wait` holds back its acknowledgements until the result is called."""

    def __init__(self, retainer: Retainer, listener: str, tenant: str, wait: Callable[[], Settle]) -> None:
        self.retainer, self._listener, self._tenant, self._wait = retainer, listener, tenant, wait
        self.places = Places()
        self._recent: deque[tuple[bytes, bytes]] = deque()  # the latest digests, and the mask of those retained
        self._recent_records = 0

    def note_joining(self, stage: Stage, held: Chunk, context: RuleContext) -> list[Place | None]:
        """For a rule that holds records and loses none, since a later rule may drop what it makes of them."""
        if not (context.chunk_key or self.places):
            return []
        places = self.places.of(held, context.chunk_key)
        if numbers := self.places.add(held, places):
            stage.after_release.append((context.now_ns, lambda _: self.places.forget(numbers)))
        return places

    def add(self, stage: Stage, fed: Chunk, outcome: Outcome, context: RuleContext) -> None:
        """The copies get the edits of the later rules, so that they lack whatever those would remove."""
        mask = outcome.verdicts.translate(_TAKEN)
        if outcome.continues:
            mask = self._with_rest_of_events(mask, outcome)
        if 1 in mask and 1 in (earlier := fed.flagged(RETAINED)):
            mask = both(mask, inverted(earlier))
        joined = self._places_of(fed, mask) if self.places else []
        if 1 in mask:
            chunk, options = fed.take(mask), stage.stateful
            try:
                chunk = stage.later_edits.apply(chunk)
                batch = pack_batch(
                    chunk,
                    tenant=self._tenant,
                    listener=self._listener,
                    chunk_key=context.chunk_key,
                    digests=outcome.digests if outcome.continues or (options and options.has_ids) else b"",
                    mask=mask,
                    now_ns=context.now_ns,
                    by_arrival=options is not None and options.window_clock == "arrival",
                    continues=outcome.continues,
                    joined=joined,
                )
            except Exception as error:  # the rule has already dropped them, so they are sent on from here
                self.retainer.maintenance.folder.failures += 1
                if isinstance(error, PeerError):
                    log.warning("some records are in a form that cannot be retained, and passed", owner=stage.owner)
                else:
                    log.bug("some records could not be retained, and passed", error, owner=stage.owner)
                self._wait()(_weightless(chunk, []) if stage.counts else chunk)
                return
            self.retainer.add(self._tenant, batch, partial(_settle, self._wait(), batch, stage.counts))

    def _with_rest_of_events(self, mask: bytes, outcome: Outcome) -> bytes:
        """An event may prove to be new after its first lines were dropped. It passes, and its copy must be whole."""
        if 1 in outcome.continues and 1 in (passing := both(outcome.continues, inverted(mask))):
            digests = b"".join([*(each for each, _ in self._recent), outcome.digests])
            taken = bytearray().join([*(each for _, each in self._recent), mask])
            start, index = self._recent_records, -1
            while (index := passing.find(1, index + 1)) >= 0:
                at = (start + index) * DIGEST_BYTES
                if (previous := digests.rfind(digests[at : at + DIGEST_BYTES], 0, at)) >= 0:
                    taken[start + index] = taken[previous // DIGEST_BYTES]
            mask = bytes(taken[start:])
        self._remember(outcome.digests, mask)
        return mask

    def _remember(self, digests: bytes, mask: bytes) -> None:
        """Small steps are joined, since each item has an overhead."""
        recent = self._recent
        self._recent_records += len(mask)
        if recent and len(recent[-1][1]) < _RECENT_RECORDS // 16:
            earlier_digests, earlier_mask = recent.pop()
            digests, mask = earlier_digests + digests, earlier_mask + mask
        recent.append((digests, mask))
        while self._recent_records - len(recent[0][1]) >= _RECENT_RECORDS:
            self._recent_records -= len(recent.popleft()[1])

    def _places_of(self, fed: Chunk, mask: bytes) -> list[Place | None]:
        """For the released records in the mask. Those that pass take theirs too, or equal lines would get them."""
        released = fed.flagged(RELEASED)
        places = self.places.of(fed.take(released), b"")
        return list(itertools.compress(places, itertools.compress(mask, released)))


def _weightless(chunk: Chunk, ids: list[int]) -> Chunk:
    """The rule has counted these records, so the copies that are sent must add nothing to a weighted sum."""
    chunk, _ = chunk.write((b"dedup", b"count"), [pack(0)] * len(chunk))
    return chunk.write((b"dedup", b"id"), [pack(f"{each:012x}") for each in ids])[0] if ids else chunk


def _settle(settle: Settle, packed: PackedBatch, is_counted: bool, is_stored: bool) -> None:
    if is_stored:
        settle(None)
        return
    batch = read_batch(packed.data)
    settle(_weightless(batch.records(), column(batch.id)) if is_counted else batch.records())
