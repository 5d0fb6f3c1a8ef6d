"""Starting in spite of bad rules, or of a state folder that is still in use.

In a pod, a sidecar that exits keeps the other containers from starting. So a server that cannot take records yet
answers its probes and waits. Its other ports stay closed, which makes senders buffer.
"""

import asyncio
import contextlib
import signal
from pathlib import Path

from sidecar import log
from sidecar.config import fallback
from sidecar.config.load import Loaded, fingerprint, load, read
from sidecar.config.options import Config
from sidecar.config.teams import Teams
from sidecar.errors import ConfigError, SidecarError
from sidecar.server.server import Server
from sidecar.state.database import FolderInUse

_POLL_SECONDS = 1.0


async def make_server(path: Path | None) -> Server | None:
    """Returns None if SIGTERM or SIGINT came while it waited."""
    try:
        return _attempt(path)
    except (ConfigError, FolderInUse) as error:
        # With no admin listener there is no probe to answer and no way to alert, so an exit says it best.
        if not (path and _can_be_read_again(path) and (config := fallback.admin_only(path))):
            raise
        return await _wait(path, config, error)


def _can_be_read_again(path: Path) -> bool:
    return path.is_file() or path.is_dir()


def _attempt(path: Path | None) -> Server:
    if path is None:
        return Server(Loaded(Config(), [], Teams()))
    version = fingerprint(path, [], None) if _can_be_read_again(path) else None
    try:
        loaded = load(path, document=(document := read(path)))
    except ConfigError as error:
        if version is None or not (found := fallback.fall_back(path)):
            raise
        if fingerprint(path, [], None) != version:  # it may have been mended just now
            return _attempt(path)
        server = Server(found[0], path, config_ok=False)
        log.error(f"the configuration is wrong; starting with {found[1]}", cause=error)
        if server.runtime.store and found[0].config.tenants_dir:
            fallback.remember_teams(found[0].teams, server.runtime.store.folder)
        return server
    server = Server(loaded, path)
    if server.runtime.store:
        fallback.remember(document, loaded.teams, server.runtime.store.folder)
    return server


async def _wait(path: Path, config: Config, cause: SidecarError) -> Server | None:
    from sidecar.server.waiting import WaitingListener

    loop, stopping = asyncio.get_running_loop(), asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(number, stopping.set)
    loop.add_signal_handler(signal.SIGHUP, lambda: None)
    listener, said = WaitingListener(config), ""
    try:
        await listener.start()
    except SidecarError:  # most likely, the server that has the folder has the port too
        raise cause from None
    server = None
    while not (server or stopping.is_set()):
        if str(cause) != said:
            said, listener.reason = str(cause), "state_folder" if isinstance(cause, FolderInUse) else "configuration"
            log.error(listener.explanation, cause=cause)
        version = fingerprint(path, [], None)
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(stopping.wait(), _POLL_SECONDS)
        try:
            # A file that is half written may lack its edits, so it must have stood for a poll.
            if not stopping.is_set() and fingerprint(path, [], None) == version:
                server = _attempt(path)
        except (ConfigError, FolderInUse) as error:
            cause = error
    await listener.close()
    if server:
        server.stopping = stopping  # a signal may have come just now
    return server
