"""The state folder's copies of queued output. A fragment that has one is safe, and gives up its memory."""

from collections import OrderedDict
from collections.abc import Container

from sidecar import log
from sidecar.chunk import Codec
from sidecar.delivery.fragments import Fragment, StoredCopy
from sidecar.delivery.memory import MemoryBudget
from sidecar.engine.pipeline import Pipeline
from sidecar.errors import PeerError
from sidecar.state.database import Kind
from sidecar.state.store import Store


class Spool:
    def __init__(self, store: Store, codec: Codec, memory: MemoryBudget) -> None:
        self._store, self._codec, self._memory = store, codec, memory
        self.unstored: OrderedDict[Fragment, None] = OrderedDict()  # oldest first
        self.count = 0

    def store_older(self, queued_by_ns: int, only: Container[Pipeline] | None = None) -> None:
        """Store what was queued by then, as far as there is room."""
        due = []
        for fragment in self.unstored:
            if fragment.queued_ns > queued_by_ns:
                break
            if only is None or fragment.queue.pipeline in only:
                due.append(fragment)
        if not all(map(self.store, due)):
            log.warning("the state folder is full, so output is not spooled and senders are pushed back")

    def store(self, fragment: Fragment) -> bool:
        """False if there is no room for it."""
        if fragment not in self.unstored:
            return True
        if not self._store.has_room(fragment.size):
            return False
        del self.unstored[fragment]
        fragment.stored = StoredCopy(self._store.put(fragment.item(Kind.QUEUED), fragment.packed.payload))
        fragment.packed = fragment.packed._replace(payload=b"")
        fragment.queue.size_bytes -= fragment.size
        self._memory.queued_bytes -= fragment.size
        self._memory.on_freed()
        self._store.then(fragment.mark_safe)
        self.count += 1
        return True

    def read(self, fragment: Fragment, stored: StoredCopy) -> bytes:
        """Raises StateError. The payload is packed again, since options such as `to.entries` may have changed."""
        payload = self._store.read(stored.item)
        if fragment.packed.whole:
            return payload
        try:
            packed = self._codec.pack(self._codec.unpack(payload, fragment.tag))
        except PeerError:  # a rule made it deeper than any reader takes
            return payload
        fragment.packed = packed._replace(payload=b"")
        return packed.payload

    def share(self, fragment: Fragment, part: Fragment) -> None:
        """Give a part of a fragment its share of the stored copy, if there is one."""
        if fragment.stored:
            del self.unstored[part]
            part.stored = fragment.stored
            part.stored.fragments += 1
            self._store.then(part.mark_safe)

    def release(self, fragment: Fragment) -> None:
        self.unstored.pop(fragment, None)
        if stored := fragment.stored:
            stored.fragments -= 1
            if not stored.fragments:
                self._store.delete(stored.item)
