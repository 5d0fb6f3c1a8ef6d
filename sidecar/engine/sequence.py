"""How far a pipeline's output has got, and so when a sender may be acknowledged."""

from collections import OrderedDict
from collections.abc import Callable, Iterable


class Watermark:
    """The number up to which all writes have reached some state, although they reach it in any order."""

    __slots__ = ("pending", "waiters")

    def __init__(self) -> None:
        self.pending: OrderedDict[int, int] = OrderedDict()  # the parts that are left of each write, oldest first
        self.waiters: OrderedDict[Waiter, int] = OrderedDict()  # each with the number that it waits for

    def add(self, number: int) -> None:
        """`number` must be the latest, or one that is still pending."""
        self.pending[number] = self.pending.get(number, 0) + 1

    def complete(self, number: int) -> None:
        pending, waiters = self.pending, self.waiters
        if pending[number] > 1:
            pending[number] -= 1
            return
        del pending[number]
        while waiters and (not pending or next(iter(waiters.values())) < next(iter(pending))):
            waiters.popitem(last=False)[0].count_down()

    def then(self, callback: Callable[[], None]) -> None:
        """Call back once all that is pending now is complete."""
        if self.pending:
            Waiter([self], callback)
        else:
            callback()


class Waiter:
    """Calls back once each watermark has passed all that is written now.

    So a retry that is wholly suppressed still waits for its first copy.
    """

    __slots__ = ("_callback", "_left", "_watermarks")

    def __init__(self, watermarks: Iterable[Watermark], callback: Callable[[], None]) -> None:
        self._callback = callback
        self._watermarks = {each for each in watermarks if each.pending}
        self._left = len(self._watermarks)
        for each in self._watermarks:
            each.waiters[self] = next(reversed(each.pending))
        if not self._left:
            callback()

    def count_down(self) -> None:
        self._left -= 1
        if not self._left:
            self._callback()

    def cancel(self) -> None:
        """The sender has gone. Its output is still delivered."""
        for each in self._watermarks:
            each.waiters.pop(self, None)


class Sequence:
    """One pipeline's writes, which are numbered as they are made."""

    __slots__ = ("committed", "copied", "delivered", "safe", "written")

    def __init__(self) -> None:
        self.written = 0
        self.safe = Watermark()  # delivered, or in the state folder; a relay's senders wait for this
        self.delivered = Watermark()  # acknowledged by the destination
        self.copied = Watermark()  # the copies of held and retained records are on disk; counts wait for this
        self.committed = Watermark()  # and the counts are stored too; `Process` waits for this

    def expect_commit(self) -> Callable[[], None]:
        """Acknowledge nothing more until the result is called."""
        counted, number = self.expect_counts(), self.written
        self.copied.add(number)

        def committed() -> None:
            self.copied.complete(number)
            counted()

        return committed

    def expect_counts(self) -> Callable[[], None]:
        """As `expect_commit`, but later counts do not wait for it, and so can share its commit."""
        self.written = number = self.written + 1
        self.safe.add(number)
        self.committed.add(number)

        def counted() -> None:
            self.safe.complete(number)
            self.committed.complete(number)

        return counted


class Write:
    """Some output on its way. With a `number`, it is a part of that write, which must not be safe yet."""

    __slots__ = ("_sequence", "is_delivered", "is_safe", "number")

    def __init__(self, sequence: Sequence, number: int = 0, is_safe: bool = False) -> None:
        if not number:
            sequence.written = number = sequence.written + 1
        self._sequence = sequence
        self.number = number
        self.is_safe = is_safe
        self.is_delivered = False
        sequence.delivered.add(number)
        if not is_safe:
            sequence.safe.add(number)

    def mark_safe(self) -> None:
        if not self.is_safe:
            self.is_safe = True
            self._sequence.safe.complete(self.number)

    def mark_delivered(self) -> None:
        if not self.is_delivered:
            self.is_delivered = True
            self.mark_safe()
            self._sequence.delivered.complete(self.number)
