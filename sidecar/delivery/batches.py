"""A batch is one message to the next hop. Tenants fill it in turn, which costs both sides far less than one each."""

from collections.abc import Iterable

from sidecar import log
from sidecar.chunk import Packed
from sidecar.delivery.fragments import Fragment, TenantQueue, payload_room
from sidecar.delivery.send_queue import SendQueue
from sidecar.errors import PeerError

Part = tuple[str, Packed]
"""A tenant's name, and some of its records in the next hop's protocol."""


def joined(parts: list[Part]) -> Packed:
    if len(parts) == 1:
        return parts[0][1]
    payloads, records, _, has_metadata = zip(*[packed for _, packed in parts], strict=True)
    return Packed(b"".join(payloads), sum(records), has_metadata=any(has_metadata))


class Batch:
    __slots__ = ("fragments", "group", "is_abandoned", "parts", "queues", "sent_ns", "size_bytes", "tag")

    def __init__(self, tag: bytes, group: object = None) -> None:
        self.tag, self.group = tag, group
        self.queues: list[TenantQueue] = []
        self.fragments: list[Fragment] = []
        self.parts: list[Part] = []  # one for each fragment, until it is sent
        self.size_bytes = 0
        self.sent_ns = 0
        self.is_abandoned = False  # its fragments are queued again, though a late acknowledgement still counts

    def fill(self, send_queue: SendQueue, queues: Iterable[TenantQueue]) -> None:
        """Take the fragments with its tag and group from the front of each queue, until it is full."""
        for queue in queues:
            count = len(self.fragments)
            has_room = self._fill_from(send_queue, queue)
            if len(self.fragments) > count:
                self.queues.append(queue)
            if not has_room:
                return

    def _fill_from(self, send_queue: SendQueue, queue: TenantQueue) -> bool:
        hop, waiting = send_queue.hop, queue.waiting
        while waiting:
            fragment = waiting[0]
            if fragment.group is not self.group or hop.tag(fragment.tag) != self.tag:
                break
            if self.parts and (fragment.packed.whole or self.size_bytes + fragment.size > hop.batch_bytes):
                return False
            waiting.popleft()
            try:
                if not self._add(send_queue, fragment):
                    return False
            except Exception as error:  # the other tenants' records must still leave
                log.bug("a batch could not be made", error, tenant=queue.pipeline.tenant)
                send_queue.defer(fragment)
        return True

    def _add(self, send_queue: SendQueue, fragment: Fragment) -> bool:
        """Returns False if the batch is full."""
        hop = send_queue.hop
        if fragment.is_delivered or not (payload := send_queue.payload(fragment)):
            return True
        packed = Packed(payload, fragment.packed.records, fragment.packed.whole, fragment.packed.has_metadata)
        room = payload_room(hop.max_bytes, self.tag) - self.size_bytes
        problem = ""
        try:
            if hop.bridge:
                packed = hop.bridge.convert(packed, fragment.tag, fragment.queued_ns, room)
            elif len(payload) > room:
                problem = f"larger than to.max_size ({hop.max_bytes})"
        except PeerError as error:
            problem = str(error)
        if problem or self.size_bytes + len(packed.payload) > hop.batch_bytes:
            if self.parts:  # it may fit a batch of its own
                fragment.queue.waiting.appendleft(fragment)
                return False
            if send_queue.split(fragment) is not None:
                return True
            if problem:
                send_queue.dead_letter(fragment, problem)
                return True
        self.fragments.append(fragment)
        self.parts.append((fragment.queue.pipeline.tenant, packed))
        self.size_bytes += len(packed.payload)
        return not packed.whole
