"""Applies pauses to the engine, stores them, and exchanges them with the other replicas."""

import asyncio
import contextlib

from sidecar import log
from sidecar.config.teams import Teams
from sidecar.engine.engine import Steps
from sidecar.net.runtime import Runtime
from sidecar.state.pauses import ALL, Pauses
from sidecar.times import SECOND

_POLL_SECONDS = 0.25
_DRAIN_NS = SECOND // 2  # records start to pass after this long, even if not all open counts have left


class Pausing:
    def __init__(self, runtime: Runtime, teams: Teams) -> None:
        self._runtime, self._teams = runtime, teams
        self._lock = asyncio.Lock()
        self.pauses = Pauses(runtime.store.folder if runtime.store else None)
        self.configured: dict[str, int] = {}  # the tenants with `paused: true`, and since when
        self.since: dict[str, int] = {}  # when each pause began, however often it has been extended
        runtime.engine.pause(self._wanted())
        self.reload()

    def reload(self) -> None:
        config, now_ns = self._runtime.config, self._runtime.now_ns()
        names = [ALL] if config.paused else [name for name, each in config.tenants.items() if each.paused]
        self.configured = {name: self.configured.get(name, now_ns) for name in names}

    async def set(self, name: str, duration_ns: int) -> tuple[bool, bool]:
        """A duration of zero resumes. Returns whether the change was stored, and whether it was shared."""
        now_ns = self._runtime.now_ns()
        names = {name}
        if name == ALL and not duration_ns:
            names.update(self.pauses.active(now_ns))
        for each in names:
            self.pauses.set(each, duration_ns, now_ns)
        await self._apply()
        return await self._save(), await self._exchange()

    async def run(self) -> None:
        """The store has a task of its own, so that a slow one does not make a pause last longer."""
        await asyncio.gather(self._keep_applying(), self._keep_exchanging())

    async def _keep_applying(self) -> None:
        runtime = self._runtime
        while True:
            await self._apply()
            pipelines = runtime.engine.pipelines() if runtime.engine.paused or self.configured else []
            paused = [each for each in pipelines if each.paused and each.is_holding]
            await runtime.scheduler.run(self._for_a_while(runtime.engine.drain_steps(paused, runtime.now_ns)))
            await asyncio.sleep(0 if any(each.is_holding for each in paused) else _POLL_SECONDS / 2)

    async def _keep_exchanging(self) -> None:
        while self._runtime.shared:
            await self._exchange()
            await asyncio.sleep(_POLL_SECONDS)

    def _wanted(self) -> frozenset[str]:
        """An entry's pause also holds for a name that it matches, even if that name has a file of its own."""
        active = self.pauses.active(self._runtime.now_ns())
        self.since = {name: self.since.get(name, each.set_ns) for name, each in active.items()}
        matched = self._teams.matched.items() if active else ()
        return frozenset([*active, *(name for name, entry in matched if entry in active)])

    async def _apply(self) -> None:
        runtime, engine = self._runtime, self._runtime.engine
        if (wanted := self._wanted()) == engine.paused:
            return
        await runtime.scheduler.run(self._for_a_while(engine.drain_steps(engine.pausing(wanted), runtime.now_ns)))
        before = engine.paused
        engine.pause(self._wanted())
        for name in engine.paused ^ before:
            log.info("suppression is paused" if name in engine.paused else "a pause has ended", tenant=name)

    def _for_a_while(self, steps: Steps) -> Steps:
        deadline_ns = self._runtime.now_ns() + _DRAIN_NS
        for tenant in steps:
            if self._runtime.now_ns() > deadline_ns:
                return
            yield tenant

    async def _save(self) -> bool:
        async with self._lock:
            return await asyncio.to_thread(self.pauses.save)

    async def _exchange(self) -> bool:
        shared = self._runtime.shared
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(2):
                theirs = await asyncio.shield(shared.exchange_pauses(self.pauses.latest)) if shared else None
            if theirs is not None and self.pauses.merge(theirs, self._runtime.now_ns()):
                await self._save()
            return theirs is not None
        return False
