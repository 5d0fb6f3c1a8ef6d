"""Opening the default state folder. It is named after the listeners' addresses, and follows a server that moves."""

import contextlib
from pathlib import Path

from sidecar import log
from sidecar.config.load import read
from sidecar.config.options import Config
from sidecar.config.state_folder import WAY_OUT, owner_of, share_an_address
from sidecar.errors import SidecarError
from sidecar.files import replace_privately, sync
from sidecar.state.database import FolderInUse, StateError, lock, stored_records
from sidecar.state.store import Store

_OWNER = "owner"


def open_default_folder(folder: Path, config: Config, path: Path | None) -> Store:
    """`path` is that of the configuration."""
    owner = owner_of(config, path)
    try:
        if not folder.exists():
            own = _earlier_folders(folder, owner if path and owner and _spells_addresses_out(path) else b"")
            _take_over(sorted(own, key=stored_records, reverse=True), folder)
        store = Store(folder, config.state_options.max_size)
    except OSError as error:
        raise StateError(f"cannot use the state folder {folder}: {error.strerror}; {WAY_OUT}") from None
    except StateError as error:
        raise type(error)(f"{error}; {WAY_OUT}") from None
    note_owner(folder, config, path)
    for earlier in _earlier_folders(folder, owner):
        if records := stored_records(earlier):
            with contextlib.suppress(StateError), lock(earlier):  # those of a running server are not left
                log.warning(
                    "records are left in the state folder of other listeners; to deliver them, name it in state.dir",
                    records=records,
                    dir=earlier,
                )
    return store


def note_owner(folder: Path, config: Config, path: Path | None) -> None:
    """Call it after a reload too, which may have changed a next hop."""
    if config.state_options.dir is None and (owner := owner_of(config, path)) != _owner_in(folder):
        with contextlib.suppress(OSError):  # a full disk must not stop the server
            replace_privately(folder / _OWNER, owner)


def _spells_addresses_out(path: Path) -> bool:
    """A file whose addresses have variables may serve many servers, and a stopped one must keep its folder."""
    try:
        listen = read(path).options.get("listen") or {}
    except SidecarError:
        return False
    listeners = [options for name, options in listen.items() if name != "admin" and isinstance(options, dict)]
    return not any("${" in str(options.get(key)) for options in listeners for key in ("address", "http_address"))


def _owner_in(folder: Path) -> bytes:
    try:
        return (folder / _OWNER).read_bytes()
    except OSError:
        return b""


def _earlier_folders(folder: Path, owner: bytes) -> list[Path]:
    """The other default folders that this server may have used before a change."""
    others = [each for each in folder.parent.glob("*") if each != folder and each.is_dir()]
    return [each for each in others if share_an_address(folder, each) or (owner and _owner_in(each) == owner)]


def _take_over(candidates: list[Path], folder: Path) -> None:
    """Rename the first that no server is using. One that is in use, and shares an address, is worth waiting for."""
    for earlier in candidates:
        try:
            with lock(earlier):
                earlier.rename(folder)
        except FolderInUse:
            if share_an_address(folder, earlier):
                raise
        else:
            sync(folder.parent)
            log.info("the state folder has moved with the listeners", was=earlier, dir=folder)
            return
