"""The engine: chunks go to their tenants' rules, within the budgets."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

from sidecar import log
from sidecar.chunk import SECOND, Chunk, inverted
from sidecar.config.options import DEFAULT_TENANT, Config
from sidecar.engine.lane import Lane, Outlet, Surroundings
from sidecar.engine.shares import water_level
from sidecar.engine.stage import Stage
from sidecar.engine.tally import Counts, Tally, Traffic
from sidecar.engine.tenants import OVERFLOW, Account, Directory
from sidecar.kernel.types import OPAQUE
from sidecar.rules.base import RuleOptions, Turn
from sidecar.rules.deduplicate import Deduplicator

Parts = list[tuple[str, Chunk]]
"""A chunk's records by tenant name."""

_IDLE_NS = 60 * SECOND  # a tenant unseen for this long goes if it has no keys, or if another needs its place


def _unchanged(lane: Lane, rules: Sequence[RuleOptions]) -> Iterator[Stage | None]:
    """For each rule, the stage of the lane that already runs it."""
    spare = list(lane.stages)
    for rule in rules:
        if stage := next((stage for stage in spare if stage.options.identity == rule.identity), None):
            spare.remove(stage)
        yield stage


class Engine:
    def __init__(self, config: Config, surroundings: Surroundings | None = None) -> None:
        self.config, self.directory = config, Directory(config)
        self.surroundings = surroundings or Surroundings()
        self.outlets: dict[str, Outlet] = {}  # by listener
        self.accounts: dict[str, Account] = {}
        self.tallies: defaultdict[tuple[str, str], Tally] = defaultdict(Tally)  # by tenant label and rule
        self.traffic: defaultdict[tuple[str, str], Traffic] = defaultdict(Traffic)  # by tenant label and listener
        self.size_bytes = 0
        self._crowded = False  # a new name found no place
        self._swept_ns = 0
        self._declare_tallies()

    def route(self, chunk: Chunk, tenant: str | None) -> Parts:
        """`tenant` is the one that the sender named, or its token did."""
        if tenant or self.config.tenant_from is None or not chunk:
            return [(tenant or DEFAULT_TENANT, chunk)]
        longest = self.config.limits.tenant_length
        return [
            (OVERFLOW if len(name) > longest else name.decode(errors="backslashreplace") or DEFAULT_TENANT, part)
            for name, part in chunk.split(self.config.tenant_from.steps)
        ]

    def lane(self, listener: str, name: str, now_ns: int) -> Lane:
        account = self.accounts.get(name) or self._open_account(name, now_ns)
        account.seen_ns = now_ns
        lane = account.lanes.get(listener)
        if lane is None:
            lane = account.lanes[listener] = Lane(listener, account.name, self.outlets[listener], self.surroundings)
            self._fit(account, lane, now_ns)
        return lane

    def by_lane(self, listener: str, parts: Parts, now_ns: int) -> dict[Lane, Chunk]:
        """Names past `max_tenants` share a lane, so their records make one part."""
        chunks: dict[Lane, list[Chunk]] = {}
        for name, chunk in parts:
            chunks.setdefault(self.lane(listener, name, now_ns), []).append(chunk)
        return {lane: each[0] if len(each) == 1 else Chunk.merge(each) for lane, each in chunks.items()}

    def lanes(self) -> Iterator[Lane]:
        return (lane for account in list(self.accounts.values()) for lane in list(account.lanes.values()))

    def process(
        self,
        listener: str,
        parts: Parts,
        now_ns: int,
        *,
        outlet: Outlet | None = None,
        counts: Counts | None = None,
        retry: bool = False,
        repeated: bool = False,
        known: Mapping[bytes, int] | None = None,
    ) -> list[Lane]:
        """Returns the lanes that the chunk touched. It may be acknowledged when all that they now owe is safe.

        Its own output goes to `outlet`, if given. Under `retry` nothing is suppressed, since the chunk's first
        output may be gone. Under `repeated` no rule counts the records, since their first output is on its way.
        """
        lanes = []
        for name, chunk in parts:
            lane = self.lane(listener, name, now_ns)
            lane.traffic.received += len(chunk)
            lane.traffic.received_bytes += chunk.size()
            turn = Turn(now_ns, lane.max_bytes, known)
            stages = [stage for stage in lane.stages if not stage.rule.suppresses] if retry else lane.stages
            if 1 in (opaque := chunk.flagged(OPAQUE)):
                logs = lane.feed(chunk.take(inverted(opaque)), stages, turn, counts, repeated)
                lane.emit(Chunk.merge([logs, chunk.take(opaque)]), outlet)
            else:
                lane.emit(lane.feed(chunk, stages, turn, counts, repeated), outlet)
            lane.settle(now_ns)
            lanes.append(lane)
        self.balance(lanes, now_ns)
        return lanes

    def questions(self, listener: str, parts: Parts, now_ns: int) -> Iterator[tuple[str, list[bytes]]]:
        """The prefixes and digests to ask the shared store for before `process`. Nothing is counted or remembered."""
        for name, chunk in parts:
            stages = self.lane(listener, name, now_ns).stages
            shared = [i for i, s in enumerate(stages) if isinstance(s.rule, Deduplicator) and s.rule.options.shared]
            for stage in stages[: shared[-1] + 1 if shared else 0]:
                if isinstance(stage.rule, Deduplicator):
                    if stage.rule.options.shared:
                        yield stage.rule.prefix, stage.rule.unknown(chunk, now_ns)
                elif not stage.options.holds and not stage.options.dry_run:  # an edit, which may make the key
                    mask = stage.options.selects(chunk) or b"\1" * len(chunk)
                    edited = stage.rule.apply(chunk.take(mask), Turn(now_ns)).chunk
                    chunk = Chunk.merge([edited, chunk.take(inverted(mask))])

    def tick(self, now_ns: int) -> None:
        """Fire the timers that are due. Each rule releases only a part of what is due, so more may be left."""
        for _ in self.tick_steps(lambda: now_ns):
            pass

    def tick_steps(self, clock: Callable[[], int]) -> Iterator[str]:
        """As `tick`. Like the other `_steps` methods, it yields a tenant's name before each short step."""
        now_ns = clock()
        due = [lane for lane in self.lanes() if lane.due_ns <= now_ns]
        for lane in due:
            yield lane.tenant
            lane.expire(clock())
        if now_ns - self._swept_ns >= SECOND:
            self._sweep(now_ns)
        self.balance(due, clock())

    def compact_steps(self) -> Iterator[str]:
        """Take records that their rules have released out of the state folder."""
        for lane in self.lanes():
            if lane.copies and lane.copies.is_wasteful():
                yield from (lane.tenant for _ in lane.copies.compact())

    def drain(self, now_ns: int) -> None:
        """Release all that is held. On a live server, run `drain_steps` first, so that little is left for this."""
        for lane in self.lanes():
            lane.drain(now_ns)
        self.balance(list(self.lanes()), now_ns)

    def drain_steps(self, lanes: Iterable[Lane], clock: Callable[[], int]) -> Iterator[str]:
        for lane in list(lanes):
            yield from self._drain_steps(lane, lane.stages, clock)

    def reload_steps(self, config: Config, clock: Callable[[], int]) -> Iterator[str]:
        """Release most of what a `reload` with this configuration would have to release at once."""
        directory = Directory(config)
        for lane in list(self.lanes()):
            if any(stage.rule.held for stage in lane.stages):
                staying = list(filter(None, _unchanged(lane, directory.look_up(lane.tenant)[1].rules)))
                yield from self._drain_steps(lane, lane.departing(staying), clock)

    def _drain_steps(self, lane: Lane, stages: Sequence[Stage], clock: Callable[[], int]) -> Iterator[str]:
        for _ in lane.drain_steps(stages, clock):
            self.balance([lane], clock())
            yield lane.tenant

    def reload(self, config: Config, now_ns: int) -> None:
        """Rules that have not changed keep their state."""
        self.config, self.directory = config, Directory(config)
        self._declare_tallies()
        for account in self.accounts.values():
            account.label, account.options = self.directory.look_up(account.name)
            for lane in account.lanes.values():
                self._fit(account, lane, now_ns)
        self.balance(list(self.lanes()), now_ns)

    def balance(self, changed: list[Lane], now_ns: int) -> None:
        """Bring the tenants of these lanes within their budgets, and the process within its own."""
        for lane in changed:
            if (account := self.accounts.get(lane.tenant)) and self._weigh(account) > account.max_bytes:
                self._shrink(account, account.max_bytes, now_ns)
        if self.size_bytes > self.config.max_size:
            level = water_level((account.size_bytes for account in self.accounts.values()), self.config.max_size)
            for account in self.accounts.values():
                if account.size_bytes > level:
                    self._shrink(account, level, now_ns)

    def _weigh(self, account: Account) -> int:
        size_bytes = 0
        for lane in account.lanes.values():
            size_bytes += lane.size_bytes + lane.parked_bytes + lane.noted_bytes
        self.size_bytes += size_bytes - account.size_bytes
        account.size_bytes = size_bytes
        return size_bytes

    def _shrink(self, account: Account, max_bytes: int, now_ns: int) -> None:
        """Within a tenant, too, the largest rule gives way."""
        lanes = account.lanes.values()
        for lane in lanes:
            if lane.noted_bytes > max_bytes // 2:
                lane.unshare()
        while True:  # what one rule lets go may make a later one grow
            room = max(max_bytes - sum(lane.parked_bytes + lane.noted_bytes for lane in lanes), 0)
            sizes = [stage.rule.size_bytes for lane in lanes for stage in lane.stages]
            if sum(sizes) <= room:
                break
            level = water_level(sizes, room)
            for lane in lanes:
                lane.shrink(level, now_ns)
        self._weigh(account)

    def _open_account(self, name: str, now_ns: int) -> Account:
        """A name that the configuration spells out always gets a place, so that a flood of names cannot take it."""
        if len(self.accounts) >= self.config.max_tenants and name not in self.directory.exact and name != OVERFLOW:
            self._crowded = True
            log.warning("more tenants than max_tenants; the records of new ones pass untouched")
            return self.accounts.get(OVERFLOW) or self._open_account(OVERFLOW, now_ns)
        account = self.accounts[name] = Account(name, *self.directory.look_up(name), now_ns)
        return account

    def _fit(self, account: Account, lane: Lane, now_ns: int) -> None:
        """Give a lane the rules of its account's options."""
        options, limit = account.options, self.config.max_size
        account.max_bytes = lane.max_bytes = limit if options.max_size is None else min(options.max_size, limit)
        lane.traffic = self.traffic[account.label, lane.listener]
        stages = []
        for rule, name, stage in zip(options.rules, options.rule_names, _unchanged(lane, options.rules), strict=True):
            tally = self.tallies[account.label, name]
            if stage:
                stage.name, stage.tally = name, tally
            stages.append(stage or Stage(rule, f"{account.name}:{lane.listener}", name, tally))
        if stages != lane.stages:
            lane.replace(stages, now_ns)

    def _declare_tallies(self) -> None:
        """Every configured rule is reported from the start, and a rule that is gone no longer is."""
        old, self.tallies = self.tallies, defaultdict(Tally)
        for label, tenant in self.config.tenants.items():
            for rule, name in zip(tenant.rules, tenant.rule_names, strict=True):
                tally = old.get((label, name))
                self.tallies[label, name] = tally if tally and tally.dry_run == rule.dry_run else Tally(rule.dry_run)

    def _sweep(self, now_ns: int) -> None:
        crowded, self._crowded, self._swept_ns = self._crowded, False, now_ns
        for account in self.accounts.values():
            self._weigh(account)  # a lane forgets its keys without telling
        idle = [account for account in self.accounts.values() if now_ns - account.seen_ns > _IDLE_NS]
        places = max(len(self.accounts) // 10, 2) if crowded else 0
        for account in sorted(idle, key=lambda account: account.seen_ns):
            if any(lane.busy for lane in account.lanes.values()):
                continue
            if not account.size_bytes or (places > 0 and account.name not in self.directory.exact):
                places -= 1
                self.size_bytes -= account.size_bytes
                del self.accounts[account.name]
