"""Asks every server behind one DNS name, such as the pods of a headless Service."""

import http.client
import socket
import ssl
import threading
import urllib.parse
from collections.abc import Callable
from concurrent.futures import Future, wait
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from sidecar.errors import SidecarError

T = TypeVar("T")


@dataclass
class Answers(Generic[T]):
    """Both are by base URL."""

    answered: dict[str, T] = field(default_factory=dict)
    missing: dict[str, str] = field(default_factory=dict)  # why each of the others gave no answer


def addresses(url: str) -> list[str]:
    """Returns a base URL for each address of the URL's host. A host with only one keeps its name.

    A server with both an IPv4 and an IPv6 address must not be asked twice, so only one family counts.
    """
    parts = urllib.parse.urlsplit(url)
    try:
        found = socket.getaddrinfo(parts.hostname, None, type=socket.SOCK_STREAM)
    except OSError as error:
        raise SidecarError(f"cannot reach a server at {parts.hostname}: {error.strerror}") from None
    ipv4 = {f"{address[0]}" for family, *_, address in found if family == socket.AF_INET}
    ipv6 = {f"[{address[0]}]" for family, *_, address in found if family == socket.AF_INET6}
    hosts = sorted(ipv4 if len(ipv4) >= len(ipv6) else ipv6)
    if len(hosts) <= 1:
        return [url]
    port = "" if parts.port is None else f":{parts.port}"
    return [parts._replace(netloc=host + port).geturl() for host in hosts]


def ask_all(url: str, ask: Callable[[str], T], timeout_seconds: float = 10) -> Answers[T]:
    """Calls `ask` with each of `addresses(url)` at once, each on a thread, and blocks until the time limit at most.

    A server is missing if `ask` is late, or raises SidecarError, OSError or HTTPException. A late call is left behind,
    so `ask` needs a timeout of its own.
    """

    def call(base: str, future: Future[T]) -> None:
        try:
            future.set_result(ask(base))
        except Exception as error:
            future.set_exception(error)

    futures: dict[str, Future[T]] = {base: Future() for base in addresses(url)}
    for base, future in futures.items():  # An executor's threads would keep the process from exiting.
        threading.Thread(target=call, args=(base, future), daemon=True).start()
    wait(futures.values(), timeout_seconds)
    answers = Answers[T]()
    for base, future in futures.items():
        place = urllib.parse.urlsplit(base).netloc
        if not future.done():
            answers.missing[base] = f"{place} did not answer in {timeout_seconds:g} seconds"
            continue
        try:
            answers.answered[base] = future.result()
        except SidecarError as error:
            answers.missing[base] = str(error)
        except (OSError, http.client.HTTPException) as error:
            answers.missing[base] = f"cannot reach a server at {place}: {getattr(error, 'strerror', None) or error}"
    return answers


def connect(
    url: str, base: str, timeout_seconds: float, tls: ssl.SSLContext | None = None
) -> http.client.HTTPConnection:
    """Connects to `base`, one of `addresses(url)`. The Host header and TLS use the name in `url`."""
    named, found = urllib.parse.urlsplit(url), urllib.parse.urlsplit(base)
    port = named.port or (443 if named.scheme == "https" else 80)
    connection = http.client.HTTPConnection(named.hostname or "", port, timeout_seconds)
    connection.sock = socket.create_connection((found.hostname, port), timeout_seconds)
    if named.scheme == "https":
        context = tls or ssl.create_default_context()
        connection.sock = context.wrap_socket(connection.sock, server_hostname=named.hostname)
    return connection
