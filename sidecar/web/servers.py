"""Reads the live servers' counters and the retained records that they have not uploaded, and sends through them."""

import asyncio
import contextlib
import errno
import http.client
import io
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, TypeVar
from urllib.parse import urlencode, urlsplit

import msgspec

from sidecar.chunk import raw
from sidecar.config.options import Config
from sidecar.delivery.batches import Part
from sidecar.delivery.failure import Failure, Fault
from sidecar.errors import SidecarError
from sidecar.net import fleet
from sidecar.net.outputs.sender import CallLink
from sidecar.options.values import Address
from sidecar.server.next_hop_proxy import MOST_SECONDS, Answer, Frame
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

    def read(self, key: str, length: int, start: int, size: int) -> bytes:
        query = {"key": key, "length": length, "start": start, "size": min(size, MOST_BYTES)}
        return self._call(f"/retained?{urlencode(query)}")

    def send(self, frame: Frame) -> Answer:
        form: Any = Answer
        answer: Answer = self._decoded("/retained", form, msgspec.msgpack.encode(frame))
        return answer

    def _decoded(self, path: str, form: type[T], posted: bytes | None = None) -> T:
        try:
            return msgspec.json.decode(self._call(path, posted), type=form)
        except msgspec.DecodeError:
            raise Unreachable(f"{self.url} is not the admin listener of this release") from None

    def _call(self, path: str, posted: bytes | None = None) -> bytes:
        try:
            with contextlib.closing(fleet.connect(self._named_url, self.url, _TIMEOUT_SECONDS)) as connection:
                if posted:
                    connection.sock.settimeout(MOST_SECONDS + _TIMEOUT_SECONDS)
                connection.request("POST" if posted else "GET", path, posted, self._headers)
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


class ProxySender:
    """Sends to a listener's next hop through one of the servers. After a failure, it tries the next server."""

    def __init__(self, servers: Iterable[Server], listener: str, protocol: str) -> None:
        self._servers, self._listener, self._protocol = deque(servers), listener, protocol

    async def connect(self) -> CallLink:
        if not self._servers:
            raise Failure(Fault.UNREACHABLE, "only a server can reach it, and none answered")
        return CallLink(self._call)

    async def close(self) -> None:
        """Each call has a connection of its own."""

    async def _call(self, tag: bytes, parts: list[Part]) -> None:
        for tenant, packed in parts:
            frame = Frame(self._listener, self._protocol, raw(tenant), tag, packed)
            try:
                answer = await asyncio.to_thread(self._servers[0].send, frame)
            except (Unreachable, OSError) as error:
                answer = Fault.UNREACHABLE, str(error), 0
            if answer:
                self._servers.rotate(-1)
                raise Failure(*answer)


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
        data = self._server.read(self._key, self._size, self._position, len(view))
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
