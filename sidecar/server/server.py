"""The server: it starts the listeners, keeps the timers and commits going, and stops in good order."""

import asyncio
import contextlib
import itertools
import os
import signal
import threading
from collections.abc import Coroutine
from pathlib import Path

from sidecar import __version__, kernel, log
from sidecar.config.load import Loaded
from sidecar.config.options import Config
from sidecar.config.risks import risks
from sidecar.config.state_folder import state_folder
from sidecar.engine.engine import Steps
from sidecar.engine.recovery import Recovery
from sidecar.net.runtime import Runtime
from sidecar.server.default_folder import open_default_folder
from sidecar.server.reload import Reloader, shared_options
from sidecar.server.wiring import Components
from sidecar.server.worker import Worker
from sidecar.state.database import Kind
from sidecar.state.retained.writer import Retainer
from sidecar.state.shared import SharedKeys
from sidecar.state.store import Store
from sidecar.times import SECOND

_TICK_SECONDS = 0.1
_QUIET_NS = SECOND // 4  # at exit, senders are taken to have finished after this long
_STUCK_NS = 2 * SECOND  # at exit, how long to try a stuck next hop with output that the state folder has
_LEAST_GRACE_SECONDS = 5.0  # a shorter grace ends the waiting sooner, but does not cut saving short
_RESTORING_NS = SECOND  # at a start, how long stored records go back to their rules before any new ones come
_HANGING_SECONDS = 5  # a write of retained records that takes this long has failed
_REWRITING_BYTES = 512 << 10  # past this, a rewrite waits for the disk, or all that the rules hold is in memory twice
_LULL_SECONDS, _MOST_LULLS = 0.003, 12
_FAULT = 70  # the exit code


def _open_store(config: Config, path: Path | None) -> Store | None:
    state, folder = config.state_options, state_folder(config)
    if folder is None:
        return None
    return open_default_folder(folder, config, path) if state.dir is None else Store(folder, state.max_size)


async def _end_of_burst(work: asyncio.Event) -> None:
    """A shipper flushes many chunks at once, and one sync can serve them all. A lone chunk does not come here."""
    for _ in range(_MOST_LULLS):
        work.clear()
        await asyncio.sleep(_LULL_SECONDS)
        if not work.is_set():
            return


class Server:
    """Make it inside a running event loop."""

    def __init__(self, loaded: Loaded, path: Path | None = None, config_ok: bool = True) -> None:
        config, state, retain = loaded.config, loaded.config.state_options, loaded.config.retain
        retainer = Retainer(retain.folder, retain.url, retain) if retain else None
        shared = SharedKeys(*shared_options(config)) if state.shared else None
        store = _open_store(config, path)
        self.runtime = runtime = Runtime(config, store, shared, retainer)
        self._parts = parts = Components(runtime, loaded.teams)
        parts.config_ok = config_ok
        parts.note_bad_files(loaded.teams)
        if config.listen.admin:
            from sidecar.server.admin import AdminListener

            parts.listeners.append(AdminListener(parts))
        self._recovery = Recovery(store, runtime.engine) if store else None
        # A pipe gives its content once, and would then read as a configuration with no rules and no tokens.
        self.reloader = Reloader(parts, path, loaded) if path and (path.is_file() or path.is_dir()) else None
        self.stopping = asyncio.Event()
        self._tasks: list[asyncio.Task[None]] = []
        self._committing = asyncio.Lock()
        self._resend_is_due = False  # a commit was in the way
        self._fault: BaseException | None = None

    async def run(self) -> None:
        """Serve until SIGTERM or SIGINT."""
        loop = asyncio.get_running_loop()
        for number in (signal.SIGTERM, signal.SIGINT):
            loop.add_signal_handler(number, self.stopping.set)
        loop.add_signal_handler(signal.SIGHUP, self.reloader.asked.set if self.reloader else lambda: None)
        await self.start()
        await self.stopping.wait()
        if self._fault and self.runtime.store:
            # The fault may have lost records from memory, and an orderly stop would delete their stored copies.
            os._exit(_FAULT)
        watchdog = threading.Timer(max(self.runtime.config.grace.seconds, _LEAST_GRACE_SECONDS), self._give_up)
        watchdog.daemon = True
        watchdog.start()
        await self.stop()
        if self._fault:
            raise SystemExit(_FAULT)

    def _give_up(self) -> None:
        """This runs on another thread, because a disk that hangs blocks the event loop. It has the cost of a crash."""
        folder = self.runtime.store.folder if self.runtime.store else None
        log.error("the grace ran out; what was committed is left for the next start", dir=folder)
        os._exit(_FAULT)

    async def start(self) -> None:
        runtime = self.runtime
        listening = {name: ", ".join(map(str, o.addresses)) for name, o in runtime.config.listen.enabled().items()}
        try:
            if runtime.retainer:
                runtime.retainer.maintenance.start()
                self._spawn(self._keep_retaining(runtime.retainer))
            if self._recovery:
                self._recovery.load(runtime.now_ns())
                restoring, enough_ns = self._recovery.restore_steps(runtime.now_ns), runtime.now_ns() + _RESTORING_NS
                while next(restoring, None) is not None and runtime.now_ns() < enough_ns:
                    pass
                self._spawn(self._keep_restoring(self._recovery, restoring))
            for each in self._parts.listeners:
                await each.start()
        except BaseException:
            await self._close()
            raise
        folder = runtime.store.folder if runtime.store else "none"
        log.info("serving", version=__version__, kernel=kernel.NAME, **listening, state=folder)
        if kernel.NAME == "python":
            log.warning(
                "using the Python kernel, which condenses only a thousand or two lines a second; "
                "install Rust and reinstall for the native one"
            )
        for risk, place in risks(runtime.config):
            log.warning(risk, **place)
        self._spawn(self._keep_ticking())
        self._spawn(self._keep_releasing())
        self._spawn(self._parts.pausing.run())
        if runtime.store:
            self._spawn(self._keep_committing(runtime.store))
            self._spawn(self._keep_compacting(runtime.store))
        if runtime.shared:
            self._spawn(runtime.shared.run())
        if self.reloader:
            self._spawn(self.reloader.run())
        runtime.ready = True
        self._resend_dead_letters()

    def _spawn(self, work: Coroutine[None, None, None]) -> None:
        """These tasks never end. If one does, the server stops, since it could no longer keep its promises."""

        def ended(task: asyncio.Task[None]) -> None:
            if not task.cancelled() and (fault := task.exception()):
                log.bug("the server cannot go on", fault)
                self._fault = fault
                self.stopping.set()

        self._tasks.append(asyncio.create_task(work))
        self._tasks[-1].add_done_callback(ended)

    async def _keep_ticking(self) -> None:
        runtime = self.runtime
        while True:
            for dispatcher in self._parts.dispatchers.values():
                dispatcher.tick()
            if self._parts.response_cache:
                self._parts.response_cache.tick(runtime.now_ns())
            self._resend_is_due = self._committing.locked()
            if not self._resend_is_due:
                self._resend_dead_letters()
            if runtime.store and runtime.store.dirty:
                runtime.store.on_change()
            runtime.backpressure.wake()
            await asyncio.sleep(_TICK_SECONDS)

    async def _keep_releasing(self) -> None:
        runtime = self.runtime
        while True:
            began_ns = runtime.now_ns()
            await runtime.scheduler.run(runtime.engine.tick_steps(runtime.now_ns))
            more = runtime.engine.services.timers.next_ns <= began_ns
            await asyncio.sleep(0.001 if more else _TICK_SECONDS)

    async def _keep_restoring(self, recovery: Recovery, steps: Steps) -> None:
        runtime = self.runtime
        while True:
            for tenant in steps:
                await runtime.scheduler.turn(tenant, continuing=True)
                if self.stopping.is_set():
                    break
            await asyncio.sleep(_TICK_SECONDS)
            steps = recovery.restore_steps(runtime.now_ns) if runtime.ready else iter(())

    async def _keep_compacting(self, store: Store) -> None:
        runtime = self.runtime
        while True:
            for tenant in itertools.chain(runtime.engine.compact_steps(), runtime.engine.checkpoint_steps()):
                if store.pending_bytes > _REWRITING_BYTES:
                    await asyncio.sleep(0)  # a commit begins, unless one is under way
                    async with self._committing:
                        pass
                await runtime.scheduler.turn(tenant, continuing=True)
            store.on_change()  # even an empty commit notices a folder that has been deleted
            await asyncio.sleep(1)

    async def _keep_committing(self, store: Store) -> None:
        """Changes that are made during one commit go into the next one together."""
        work = asyncio.Event()
        store.on_change = work.set
        with contextlib.closing(Worker(store.write)) as writer:
            while True:
                async with self._committing:
                    work.clear()
                    store.begin()
                    store.finish(failure := await writer.run())
                    if self._resend_is_due:
                        self._resend_is_due = False
                        self._resend_dead_letters()
                self.runtime.backpressure.wake()
                if failure:
                    log.error("cannot write to the state folder; senders are pushed back", cause=failure)
                    await asyncio.sleep(0.5)
                else:
                    await work.wait()

    async def _keep_retaining(self, retainer: Retainer) -> None:
        """Records that are dropped during one commit go into the next one together."""
        loop, work = asyncio.get_running_loop(), asyncio.Event()
        retainer.on_change = work.set
        with contextlib.closing(Worker(retainer.write)) as writer:
            while True:
                retainer.begin()
                hanging = loop.call_later(
                    _HANGING_SECONDS, retainer.finish, f"the disk has not answered for {_HANGING_SECONDS} seconds"
                )
                try:
                    failure = await writer.run()
                finally:
                    hanging.cancel()
                retainer.finish(failure)
                self.runtime.backpressure.wake()
                if retainer.failing:
                    await asyncio.sleep(1)
                elif retainer.dirty:
                    await _end_of_burst(work)
                else:
                    work.clear()
                    await work.wait()

    def _resend_dead_letters(self) -> None:
        """Notice what `sidecar dead-letters` has done. It must not run during a commit."""
        if self.runtime.store and self.runtime.ready:
            asked = self.runtime.store.resends()
            for send_queue in self._parts.send_queues.values():
                send_queue.resend(asked)

    async def stop(self) -> None:
        """All the steps share one deadline, `grace`. Its last quarter is kept for saving."""
        runtime = self.runtime
        began_ns = runtime.now_ns()
        deadline_ns = began_ns + runtime.config.grace * 3 // 4
        log.info("stopping", grace=str(runtime.config.grace))
        runtime.ready = False
        for each in self._parts.listeners:
            await each.stop_accepting()
        for send_queue in self._parts.send_queues.values():  # so that senders are acknowledged if the next hop is dead
            send_queue.spool_after_ns = min(send_queue.spool_after_ns or _QUIET_NS, _QUIET_NS)
        await runtime.drain()
        while runtime.now_ns() < deadline_ns and not self._finished(began_ns, deadline_ns):
            await asyncio.sleep(0.02)
        await self._close(save=True)
        if runtime.retainer:  # what it has no time for is safe in the folder, and the next start sees to it
            left_ns = began_ns + runtime.config.grace * 9 // 10 - runtime.now_ns()
            await asyncio.to_thread(runtime.retainer.close, max(left_ns, 0) / SECOND)

    def _finished(self, began_ns: int, deadline_ns: int) -> bool:
        runtime, now_ns = self.runtime, self.runtime.now_ns()
        if now_ns - runtime.active_ns < _QUIET_NS and now_ns < (began_ns + deadline_ns) // 2:
            return False
        for pipeline in runtime.engine.pipelines():
            if pipeline.is_sent:
                continue
            queue = self._parts.queue_of(pipeline)
            moved_ns = max(queue.moved_ns if queue else runtime.active_ns, began_ns)
            if now_ns - moved_ns < _STUCK_NS or (queue and pipeline.sequence.safe.pending):
                return False
        return True

    async def _close(self, save: bool = False) -> None:
        runtime = self.runtime
        await asyncio.gather(*(each.close() for each in self._parts.listeners))
        await asyncio.gather(*(dispatcher.close() for dispatcher in self._parts.dispatchers.values()))
        async with self._committing:
            for task in self._tasks:
                task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        if save:
            if self._recovery:
                self._recovery.save(runtime.now_ns())
            self._report()
        if runtime.store:
            runtime.store.close()

    def _report(self) -> None:
        """Say what is left, and where."""
        runtime = self.runtime
        if runtime.store and (items := runtime.store.items(Kind.HELD, Kind.QUEUED)):
            records = sum(item.records for item in items)
            log.warning(
                "records are left in the state folder, for the next start", records=records, dir=runtime.store.folder
            )
        if unsafe := sum(output.unsafe_records(runtime.now_ns()) for output in runtime.engine.outputs.values()):
            fate = "the state folder has the rest" if runtime.store else "those that rules held are lost"
            log.error(
                f"records are left in memory only; senders still have those that were not acknowledged, and {fate}",
                records=unsafe,
                way_out="raise state.max_size, or free the disk" if runtime.store else "set state.dir",
            )
        log.info("stopped")
