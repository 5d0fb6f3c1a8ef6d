"""Where a server's state folder is. Nothing here makes it."""

import os
from pathlib import Path

import platformdirs
import xxhash

from sidecar.config.listeners import RelayOptions
from sidecar.config.options import Config
from sidecar.errors import ConfigError
from sidecar.options.values import Address

WAY_OUT = 'set "state.dir" to a folder that this server alone can write, or "state: false" to run without one'


def state_folder(config: Config) -> Path | None:
    state = config.state_options
    if not state.has_folder:
        return None
    if state.dir is not None:
        return Path(os.path.expanduser(str(state.dir)))
    try:
        base = platformdirs.user_state_path("dedup-sidecar", appauthor=False)
    except RuntimeError:
        base = Path("~")
    if not base.is_absolute():
        raise ConfigError(f"neither HOME nor XDG_STATE_HOME names a place for the state folder; {WAY_OUT}")
    return base / "+".join(sorted(map(_name_of, _addresses(config))))


def owner_of(config: Config, path: Path | None) -> bytes:
    """What stays the same when a server moves to other addresses: its configuration file and its next hops."""
    if not (path and (path.is_file() or path.is_dir())):  # a pipe's name says nothing about whose it is
        return b""
    relays = [options for options in config.listen.enabled().values() if isinstance(options, RelayOptions)]
    next_hops = {relay.to if isinstance(relay.to, str) else str(relay.to.address) for relay in relays}
    return xxhash.xxh3_128_hexdigest(ascii((os.path.abspath(path), sorted(next_hops))).encode()).encode()


def share_an_address(folder: Path, other: Path) -> bool:
    """For two default folders."""
    return not set(folder.name.split("+")).isdisjoint(other.name.split("+"))


def _addresses(config: Config) -> list[Address]:
    """The admin listener takes no records, so adding or moving it does not move the folder."""
    listeners = config.listen.enabled()
    if len(listeners) > 1:
        listeners.pop("admin", None)
    return [address for options in listeners.values() for address in options.addresses]


def _name_of(address: Address) -> str:
    if address.port is None:
        return f"unix-{xxhash.xxh3_64_hexdigest(os.fsencode(os.path.abspath(address.host)))}"
    return f"{address.host.replace(':', '_')}-{address.port}"
