"""What becomes of a batch: it is delivered, tried again, halved to find a bad record, or made a dead letter.

Halves keep their order. Only a record that fails while the next hop takes its neighbours is put behind later ones.
"""

import random
from collections.abc import Callable
from dataclasses import dataclass
from weakref import WeakKeyDictionary

from sidecar import log
from sidecar.delivery.batches import Batch
from sidecar.delivery.failure import Failure, Fault
from sidecar.delivery.fragments import Fragment, TenantQueue
from sidecar.delivery.send_queue import SendQueue
from sidecar.times import SECOND

_FAILURES_TO_SPLIT = 3
_ISOLATED_FAILURES_TO_GIVE_UP = 5
_FRUITLESS_SPLITS = 10  # for a refusal; each costs two requests, and each half that is accepted earns one back
_FREE_SPLITS, _SPLIT_EVERY_NS = 32, 10 * SECOND  # for a next hop that fails without saying why
_IN_ORDER_NS = 10 * SECOND  # for this long, a next hop that takes nothing is thought to be down
_ERRATIC_NS = 60 * SECOND  # no record is blamed for this long after the next hop took something that it had failed on
_LONGEST_DEFER_NS = 10 * SECOND
_HALVES_TO_REUNITE = 16  # this many accepted in a row show that the next hop was at fault, and not a tenant


class _SomeTenants:
    """The group of half the tenants of a batch that kept failing, though it was not refused."""


@dataclass(slots=True)
class _History:
    """What the next hop has done with one tenant's tag since it began to fail on it.

    Other tags prove nothing, since a next hop may route each tag to a buffer of its own.
    """

    accepted_ns: int
    refusal_splits: int  # how many are left
    accepted_bytes: int = 0
    splits: int = 0  # since it last accepted something


@dataclass(slots=True)
class _Suspicion:
    """About a fragment on which the next hop has failed with nothing else in the batch."""

    accepted_bytes: int  # its history's, at the last failure that counted
    failures: int = 0  # each came after the next hop had accepted as many bytes as it has


class Retries:
    def __init__(self, send_queue: SendQueue) -> None:
        self._send_queue, self._hop = send_queue, send_queue.hop
        self._histories: dict[TenantQueue, dict[bytes, _History]] = {}
        self._suspicions: WeakKeyDictionary[Fragment, _Suspicion] = WeakKeyDictionary()
        self._erratic_until_ns = 0
        self._accepted_halves = 0  # batches of `_SomeTenants`, since the last failure

    def acknowledged(self, batch: Batch) -> None:
        now_ns = self._send_queue.clock()
        for fragment in batch.fragments:
            if self._histories:
                self._note_accepted(fragment, now_ns)
            self._send_queue.finish(fragment)
        self._note_taken(batch, now_ns)

    def _note_taken(self, batch: Batch, now_ns: int) -> None:
        self._hop.took(batch.size_bytes, now_ns - batch.sent_ns)
        for queue in batch.queues:
            queue.moved_ns = now_ns
            queue.backoff_seconds = queue.stalls = 0
        if isinstance(batch.group, _SomeTenants):
            self._accepted_halves += 1
            if self._accepted_halves % _HALVES_TO_REUNITE == 0:
                self._regroup(lambda fragment: isinstance(fragment.group, _SomeTenants))

    def tick(self) -> None:
        """Forget the failures of the queues that have recovered."""
        for queue in list(self._histories):
            if not queue.fragments:
                del self._histories[queue]

    def abandon(self, batch: Batch) -> None:
        """It is overdue, perhaps because of one tenant's records. So each tenant sends its part again, alone."""
        batch.is_abandoned = True
        for fragment in reversed(batch.fragments):
            if not fragment.is_delivered:
                fragment.group = fragment.queue
                self._send_queue.put_back(fragment)

    def failed(self, batch: Batch, failure: Failure) -> bool:
        """Returns True if its tenants should back off, and False if their next batch may well succeed."""
        self._hop.retries += 1
        fragments = [fragment for fragment in batch.fragments if not fragment.is_delivered]
        if batch.is_abandoned or not fragments:
            return False
        fault, is_shared = failure.fault, len(batch.queues) > 1
        if fault is Fault.PARTLY_REFUSED:
            for fragment in fragments:
                self._keep_refused(fragment, failure)
                if is_shared and not failure.refused:
                    self._send_queue.keep_apart(fragment.queue.pipeline)
            self._note_taken(batch, self._send_queue.clock())
            return False
        self._accepted_halves = 0
        if fault in (Fault.THROTTLED, Fault.TOO_LARGE) and sum(each.packed.records for each in fragments) > 1:
            self._hop.found_too_large(batch.size_bytes, is_sure=fault is Fault.TOO_LARGE)
        is_refused = fault in (Fault.REFUSED, Fault.TOO_LARGE)
        if is_shared or is_refused or fault is Fault.DROPPED:
            for fragment in fragments:
                fragment.failures += 1
        keeps_failing = max(fragment.failures for fragment in fragments) >= _FAILURES_TO_SPLIT
        if is_shared and (is_refused or keeps_failing):
            self._halve_by_tenant(batch, fragments, object if is_refused else _SomeTenants)
            return fault in (Fault.UNREACHABLE, Fault.THROTTLED)
        if is_refused:
            self._refused(fragments, failure)
            return False
        if fault is Fault.DROPPED and not is_shared:
            return self._dropped(fragments, failure.cause, keeps_failing)
        return self._retry(fragments)

    def _retry(self, fragments: list[Fragment]) -> bool:
        for fragment in reversed(fragments):  # so that each goes to the front, which is quick
            self._send_queue.put_back(fragment)
        return True

    def _halve_by_tenant(self, batch: Batch, fragments: list[Fragment], new_group: type) -> None:
        first_half = set(batch.queues[: len(batch.queues) // 2])
        first, second = new_group(), new_group()
        for fragment in fragments:
            fragment.group = first if fragment.queue in first_half else second
        self._retry(fragments)

    def _halve(self, fragments: list[Fragment]) -> bool:
        """Queue one tenant's fragments again, to leave in two batches. False if they are indivisible."""
        left = sum(fragment.packed.records for fragment in fragments) // 2
        index = 0
        while index < len(fragments) - 1 and left >= fragments[index].packed.records:
            left -= fragments[index].packed.records
            index += 1
        first, middle, second = fragments[:index], fragments[index], fragments[index + 1 :]
        halves = self._send_queue.split(middle, left) if left or not index else None
        if halves is None and len(fragments) == 1:
            return False
        if halves is None:
            (second if index else first).append(middle)
        self._retry(first + second)
        for half in (first + (halves or [])[:1], second + (halves or [])[1:]):
            group = object()
            for fragment in half:
                fragment.group = group
        return True

    def _refused(self, fragments: list[Fragment], failure: Failure) -> None:
        history = self._history_of(fragments)
        if failure.fault is Fault.REFUSED:
            if history.refusal_splits and self._halve(fragments):
                history.refusal_splits -= 1
                return
        elif self._halve(fragments):
            return
        for fragment in fragments:
            self._send_queue.dead_letter(fragment, failure.cause)

    def _keep_refused(self, fragment: Fragment, failure: Failure) -> None:
        """The next hop has the rest. If it does not say which records it refused, they all become a dead letter."""
        send_queue = self._send_queue
        fragment.dead_letter_cause = failure.cause
        if not (payload := send_queue.payload(fragment)):
            return
        refused = [fragment]
        if failure.refused and (chunk := send_queue.records(fragment, payload)):
            refused = send_queue.replace(fragment, filter(None, [chunk.take(failure.refused(chunk))]))
        for part in refused:
            part.dead_letter_cause = failure.cause
            send_queue.dead_letter(part, failure.cause)

    def _dropped(self, fragments: list[Fragment], cause: str, keeps_failing: bool) -> bool:
        """The next hop fails without saying why. Either a record is bad, or the hop is full."""
        history, now_ns = self._history_of(fragments), self._send_queue.clock()
        fragment = fragments[0]
        if len(fragments) == 1:
            self._suspicions.setdefault(fragment, _Suspicion(history.accepted_bytes))
        if not keeps_failing:
            return self._retry(fragments)
        if not fragment.is_isolated:
            # While nothing succeeds, splits are rationed, so that an outage does not cut the queue into single records.
            if history.splits >= _FREE_SPLITS + (now_ns - history.accepted_ns) // _SPLIT_EVERY_NS:
                return self._retry_or_probe(fragments, history)
            history.splits += 1
            if self._halve(fragments):
                return now_ns < self._erratic_until_ns
            fragment.is_isolated, fragment.group = True, object()
            fragment.queue.isolated += 1
            tenant = fragment.queue.pipeline.tenant
            log.warning("the next hop keeps failing on one record; it is retried alone", tenant=tenant, cause=cause)
        if self._send_queue.spool:  # so that its senders need not wait
            self._send_queue.spool.store(fragment)
        if not history.accepted_bytes:
            return self._retry_or_probe(fragments, history)
        self._judge(fragment, history, cause)
        return False

    def _retry_or_probe(self, fragments: list[Fragment], history: _History) -> bool:
        """Only a later fragment can show whether the next hop is down, so now and then one goes first.

        It goes straight after a failure. So if the hop comes back during a back-off, it gets everything in order.
        """
        waiting = fragments[0].queue.waiting
        was_probe = bool(waiting) and waiting[0].order < fragments[0].order
        probe = random.choice(waiting) if waiting and not was_probe else None
        self._retry(fragments)
        if probe is None or self._send_queue.clock() - history.accepted_ns < _IN_ORDER_NS:
            return True
        probe.group = object()
        waiting.remove(probe)
        waiting.appendleft(probe)
        return False

    def _judge(self, fragment: Fragment, history: _History, cause: str) -> None:
        """A record becomes a dead letter only if it goes on failing while the next hop reliably takes others."""
        suspicion, now_ns = self._suspicions[fragment], self._send_queue.clock()
        if now_ns < self._erratic_until_ns:
            suspicion.failures, suspicion.accepted_bytes = 0, history.accepted_bytes
        elif history.accepted_bytes - suspicion.accepted_bytes >= fragment.size:
            suspicion.failures += 1
            suspicion.accepted_bytes = history.accepted_bytes
        if suspicion.failures >= _ISOLATED_FAILURES_TO_GIVE_UP:
            self._send_queue.dead_letter(fragment, f"{cause}, again and again while other output succeeded")
        else:
            self._send_queue.defer(fragment, min(max(now_ns - history.accepted_ns, SECOND), _LONGEST_DEFER_NS))

    def _history_of(self, fragments: list[Fragment]) -> _History:
        """A fragment that has just failed for the first time starts a new one, unless an earlier search goes on."""
        fragment, records = fragments[0], sum(each.packed.records for each in fragments)
        histories, tag = self._histories.setdefault(fragment.queue, {}), self._hop.tag(fragment.tag)
        if tag not in histories or (fragment.failures == 1 and not fragment.queue.isolated):
            histories[tag] = _History(self._send_queue.clock(), max(_FRUITLESS_SPLITS, records.bit_length()))
        return histories[tag]

    def _note_accepted(self, fragment: Fragment, now_ns: int) -> None:
        if fragment in self._suspicions:
            if now_ns >= self._erratic_until_ns:
                self._regroup(lambda each: each.failures > 0 and not each.is_isolated)
            self._erratic_until_ns = now_ns + _ERRATIC_NS
        if history := self._histories.get(fragment.queue, {}).get(self._hop.tag(fragment.tag)):
            history.accepted_ns = now_ns
            history.accepted_bytes += fragment.size
            history.refusal_splits += fragment.failures > 0
            if now_ns >= self._erratic_until_ns:
                history.splits = 0

    def _regroup(self, is_wanted: Callable[[Fragment], bool]) -> None:
        """The next hop was at fault, and not the records, so what was halved can leave together again."""
        for queue in self._send_queue.queues.values():
            for fragment in queue.waiting:
                if is_wanted(fragment):
                    fragment.group, fragment.failures = None, 0
