"""Reads the live servers' counters, and the retained records that they have not uploaded."""

import contextlib
import errno
import http.client
import io
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO, TYPE_CHECKING, TypeVar
from urllib.parse import urlencode, urlsplit

import msgspec

from sidecar.config.options import Config
from sidecar.errors import SidecarError
from sidecar.net import fleet
from sidecar.options.values import Address
from sidecar.server.retained_files import MOST_BYTES
from sidecar.server.status_schema import ServerReport
from sidecar.state.bucket import StoredObject, Unreachable

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

T = TypeVar("T")

_TIMEOUT_SECONDS = 5
_READ_AHEAD_BYTES = 256 << 10


class Servers:
    """Its calls block. Each returns what the servers gave, and a sentence for each that gave nothing."""

    def __init__(self, url: str, token: str) -> None:
        self._url, self._token = url, token

    def reports(self) -> tuple[list[ServerReport], list[str]]:
        """A server with two addresses counts once."""
        reports, missing = self._ask_all(Server.status)
        return list({each.started_ns: each for each in reports.values()}.values()), missing

    def folders(self) -> tuple[list["Server"], list[str]]:
        listings, missing = self._ask_all(Server.files)
        return [self._server(base) for base in listings], missing

    def _ask_all(self, ask: Callable[["Server"], T]) -> tuple[dict[str, T], list[str]]:
        try:
            answers = fleet.ask_all(self._url, lambda base: ask(self._server(base)), _TIMEOUT_SECONDS)
        except SidecarError as error:
            return {}, [sentence(str(error))]
        return answers.answered, [sentence(why) for why in answers.missing.values()]

    def _server(self, base: str) -> "Server":
        return Server(self._url, base, self._token)


def sentence(text: str) -> str:
    """A URL or a path keeps its case."""
    return (text[:1].upper() + text[1:] if text.partition(" ")[0].isalpha() else text).rstrip(".") + "."


class Server:
    """One server's admin listener. For a search, it is a place that can only be read."""

    def __init__(self, named_url: str, url: str, token: str) -> None:
        self.url, self._named_url = url, named_url
        self._headers = {"Authorization": f"Bearer {token}".encode()} if token else {}

    def status(self) -> ServerReport:
        return self._decoded("/status", ServerReport)

    def files(self) -> list[StoredObject]:
        return self._decoded("/retained?list=files", list[StoredObject])

    def folders(self, prefix: str = "") -> list[str]:
        return self._decoded(f"/retained?{urlencode({'list': 'folders', 'key': prefix})}", list[str])

    def objects(self, prefix: str = "") -> Iterator[StoredObject]:
        return iter(self._decoded(f"/retained?{urlencode({'list': 'objects', 'key': prefix})}", list[StoredObject]))

    def open(self, key: str, size: int) -> IO[bytes]:
        return io.BufferedReader(_File(self, key, size), _READ_AHEAD_BYTES)

    def upload(self, path: Path, key: str) -> None:
        raise io.UnsupportedOperation

    def delete(self, keys: Iterable[str]) -> None:
        raise io.UnsupportedOperation

    def read(self, key: str, start: int, size: int) -> bytes:
        return self._get(f"/retained?{urlencode({'key': key, 'start': start, 'size': min(size, MOST_BYTES)})}")

    def _decoded(self, path: str, form: type[T]) -> T:
        try:
            return msgspec.json.decode(self._get(path), type=form)
        except msgspec.DecodeError:
            raise Unreachable(f"{self.url} is not the admin listener of this release") from None

    def _get(self, path: str) -> bytes:
        try:
            with contextlib.closing(fleet.connect(self._named_url, self.url, _TIMEOUT_SECONDS)) as connection:
                connection.request("GET", path, headers=self._headers)
                response = connection.getresponse()
                body = response.read()
        except (OSError, http.client.HTTPException) as error:
            cause = getattr(error, "strerror", None) or "it was silent"
            raise Unreachable(f"the server at {self.url} did not answer: {cause}") from None
        if response.status == 410:
            raise FileNotFoundError(errno.ENOENT, "a file has gone", self.url)
        if response.status != 200:
            hint = "; it and sidecar web need the same listen.admin.token" if response.status == 403 else ""
            raise Unreachable(f"the server at {self.url} answered HTTP {response.status}{hint}")
        return body


class _File(io.RawIOBase):
    def __init__(self, server: Server, key: str, size: int) -> None:
        self._server, self._key, self._size = server, key, size
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._size}[whence]
        return self._position

    def readinto(self, buffer: "WriteableBuffer") -> int:
        view = memoryview(buffer)
        data = self._server.read(self._key, self._position, len(view))
        view[: len(data)] = data
        self._position += len(data)
        return len(data)


def own_url(config: Config) -> str | None:
    """That of the server on this machine."""
    admin = config.listen.admin
    if admin is None or admin.address.port is None:
        return None
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(admin.address.host, admin.address.host)
    return f"http{'s' if admin.tls else ''}://{Address(host, admin.address.port)}"


def checked_url(text: str) -> str:
    try:
        parts = urlsplit(text.strip().rstrip("/"))
        if parts.scheme in ("http", "https") and parts.hostname and parts.port and not (parts.path or parts.username):
            return f"{parts.scheme}://{parts.netloc}"
    except ValueError:
        pass
    raise SidecarError("--servers must look like http://sidecar-headless:9464")
