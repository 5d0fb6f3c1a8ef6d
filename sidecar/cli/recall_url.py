"""`sidecar recall --url`, which has `sidecar web` do the search."""

import contextlib
import http.client
import json
import os
import urllib.error
import urllib.request
from collections.abc import Callable, Iterator
from typing import Any
from urllib.parse import urlencode, urlsplit

from sidecar.errors import SidecarError
from sidecar.offline.output import write_out
from sidecar.offline.recall.query import Query
from sidecar.times import LATEST_NS, SECOND, rfc3339

_TOKEN = "SIDECAR_READ_TOKEN"  # it is no flag, since other users can see a command's flags


class RemoteRecall:
    def __init__(self, url: str, say: Callable[[str], None]) -> None:
        self._url, self._say = url.strip().rstrip("/"), say
        self._token = os.environ.get(_TOKEN, "").strip()
        self.problems: list[str] = []
        if not self._url.startswith(("http://", "https://")) or any(mark in self._url for mark in "?#@"):
            raise SidecarError("--url must look like https://logs.example.com, with no search after it")
        if not self._token.isprintable():
            raise SidecarError(f"{_TOKEN} has a character that a token cannot have")

    def run(self, query: Query, where: tuple[str, ...], count: bool, send: bool) -> None:
        found = self._finished(f"searches?{_parameters(query, where)}")
        with contextlib.suppress(BrokenPipeError):  # `head` has all that it wants
            if count:
                write_out(b"%d\n" % found["records"])
            elif not found["records"]:
                held = " The records that are held are from {} to {}.".format(*found["held"]) if found["held"] else ""
                self._say(f"No record matches{' in what could be read' if self.problems else ''}.{held}")
            elif send:
                sent = self._finished(f"searches/{found['id']}/send")
                already = f" Another {sent['already']:,} had been sent before." if sent["already"] else ""
                self._say(f"Sent {sent['sent']:,} records.{already}")
            else:
                for chunk in self._call("GET", f"searches/{found['id']}/records"):
                    write_out(chunk)

    def _finished(self, path: str) -> dict[str, Any]:
        """Starts a search or a send, and waits for its end."""
        status = self._status("POST", path)
        try:
            while not status["done"]:
                status = self._status("GET", f"searches/{status['id']}")
        except KeyboardInterrupt:
            self._status("DELETE", f"searches/{status['id']}")
            raise
        for problem in status["problems"]:
            if problem not in self.problems:
                self.problems.append(problem)
                self._say(f"Error: {problem}")
        return status

    def _status(self, method: str, path: str) -> dict[str, Any]:
        with contextlib.suppress(ValueError):
            if isinstance(status := json.loads(b"".join(self._call(method, path))), dict) and "done" in status:
                return status
        raise SidecarError(f"{self._url} is not sidecar web, or a proxy in front of it wants a sign-in")

    def _call(self, method: str, path: str) -> Iterator[bytes]:
        try:
            request = urllib.request.Request(f"{self._url}/api/{path}", method=method)
            if self._token:
                request.add_unredirected_header("Authorization", f"Bearer {self._token}".encode().decode("latin-1"))
            with urllib.request.urlopen(request, timeout=30) as response:
                while chunk := response.read(1 << 16):
                    yield chunk
                if response.length:
                    raise SidecarError(f"the connection to {self._url} broke off")
        except urllib.error.HTTPError as error:
            raise SidecarError(self._refusal(error)) from None
        except (OSError, ValueError, http.client.HTTPException) as error:
            raise SidecarError(f"cannot reach {self._url}: {getattr(error, 'reason', error)}") from None

    def _refusal(self, error: urllib.error.HTTPError) -> str:
        if error.code == 401:
            return f"{urlsplit(self._url).netloc} needs a tenant's read_token, in {_TOKEN}"
        try:
            return str(json.loads(error.read(4096))["error"])
        except (ValueError, LookupError, TypeError, OSError):
            return f"{self._url} answered HTTP {error.code}"


def _parameters(query: Query, where: tuple[str, ...]) -> str:
    """Times are read here, since one with no zone is in this machine's."""
    lists = {"tenant": query.tenants, "grep": query.greps, "where": where, "id": [f"{each:012x}" for each in query.ids]}
    pairs = [(name, value) for name, values in lists.items() for value in values]
    for name, time_ns in (("since", query.since_ns), ("until", query.until_ns)):
        if abs(time_ns) != LATEST_NS:
            pairs.append((name, rfc3339(time_ns, "seconds").replace("Z", f".{time_ns % SECOND:09}Z")))
    return urlencode([*pairs, ("trace", query.trace)])
