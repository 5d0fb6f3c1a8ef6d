"""Reloading the configuration, on SIGHUP and when its files change."""

import asyncio
import contextlib
from pathlib import Path

from sidecar import log
from sidecar.config.fallback import remember
from sidecar.config.load import Loaded, fingerprint, load, read
from sidecar.config.options import Config
from sidecar.config.risks import risks
from sidecar.config.state_folder import state_folder
from sidecar.errors import ConfigError, MachineError
from sidecar.server.default_folder import note_owner
from sidecar.server.wiring import Components

_POLL_SECONDS = 1.0  # content is compared, so Kubernetes' swapped links and editors' renames need no special case


class Reloader:
    def __init__(self, parts: Components, path: Path, loaded: Loaded) -> None:
        self._parts = parts
        self._path, self._files = path, loaded.named_files
        self._teams, self._team_folder = loaded.teams, loaded.config.team_folder
        self.asked = asyncio.Event()
        self._unreadable = False  # the last try failed through a fault of the machine

    async def run(self) -> None:
        # A change counts once it has stood for a poll, so that a file is not read half written.
        applied = seen = 0
        while True:
            previous, seen = seen, await asyncio.to_thread(fingerprint, self._path, self._files, self._team_folder)
            is_due = seen != applied or not self._parts.config_ok or self._unreadable
            if self.asked.is_set() or (seen == previous and is_due):
                self.asked.clear()
                await self._reload(is_news=applied != seen)
                applied = applied if self._unreadable else seen
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self.asked.wait(), _POLL_SECONDS)

    async def _reload(self, is_news: bool) -> None:
        """A bad configuration is tried again quietly, since the fault may be in a file that is not yet watched."""
        runtime = self._parts.runtime
        was_unreadable, self._unreadable = self._unreadable, False
        try:
            document = await asyncio.to_thread(read, self._path)
            config, self._files, _ = await asyncio.to_thread(load, self._path, teams=self._teams, document=document)
            self._team_folder = config.team_folder
            if changed := _needing_restart(runtime.config, config):
                raise ConfigError(f"{self._path}: a change to {changed} needs a restart")
            if runtime.shared:  # last, as it either takes effect or raises
                runtime.shared.configure(*shared_options(config))
        except MachineError as error:  # it says nothing about the files, so `config_ok` stays as it is
            self._unreadable = True
            if not was_unreadable:
                log.error("this machine cannot read the configuration now; the old one keeps running", cause=error)
            return
        except Exception as error:
            if is_news or self._parts.config_ok:
                self._parts.reloads["failure"] += 1
                if isinstance(error, ConfigError):
                    log.error("the configuration is wrong; the old one keeps running", cause=error)
                else:
                    log.bug("the configuration could not be read; the old one keeps running", error)
            self._parts.config_ok = False
            return
        if runtime.store:
            await asyncio.to_thread(remember, document, self._teams, runtime.store.folder)
            await asyncio.to_thread(note_owner, runtime.store.folder, config, self._path)
        self._parts.config_ok = True
        if not runtime.ready:
            return
        if config != runtime.config:
            await self._apply(config)
        self._parts.note_bad_files(self._teams)  # only now may a tenant that was held back go on

    async def _apply(self, config: Config) -> None:
        runtime = self._parts.runtime
        await runtime.scheduler.run(runtime.engine.reload_steps(config, runtime.now_ns))
        self._parts.reload(config)
        self._parts.reloads["success"] += 1
        log.info("reloaded", tenants=len(config.tenants))
        for risk, place in risks(config):
            log.warning(risk, **place)


def shared_options(config: Config) -> tuple[str, bytes | None, float]:
    state = config.state_options
    return state.shared or "", state.shared_ca.content if state.shared_ca else None, state.shared_timeout.seconds


def _fixed(config: Config) -> dict[str, object]:
    """The options that only a restart can change."""
    state, limits = config.state_options, config.limits
    fixed: dict[str, object] = {
        "state.shared": bool(state.shared),
        "retain.dir": config.retain and config.retain.dir,
        "retain.url": config.retain and config.retain.url,
        "limits.chunk_size": limits.chunk_size,
        "limits.connections": limits.connections,
    }
    for name, options in config.listen.enabled().items():
        fixed[f"listen.{name}"] = options.addresses, bool(options.tls), options.mutual_tls
        to = getattr(options, "to", None)
        fixed[f"listen.{name}.to"] = type(to), getattr(to, "entries", ""), getattr(to, "max_connections", 0)
    return fixed


def _needing_restart(old: Config, new: Config) -> str | None:
    before, after = _fixed(old), _fixed(new)
    if changed := next((name for name in before | after if before.get(name) != after.get(name)), None):
        return changed
    # This comes last, because the default folder also moves with a listener.
    return "state.dir" if state_folder(old) != state_folder(new) else None
