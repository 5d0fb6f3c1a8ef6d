"""Where a server's state folder is. Nothing here makes it."""

import os
from pathlib import Path

import platformdirs
import xxhash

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


def earlier_folders(folder: Path) -> list[Path]:
    """The other default folders that share an address with this one. The server may have used them before a change."""
    names = set(folder.name.split("+"))
    return [each for each in folder.parent.glob("*") if each != folder and names.intersection(each.name.split("+"))]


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
