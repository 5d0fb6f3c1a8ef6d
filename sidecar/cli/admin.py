"""Calling a running server's admin listener."""

import contextlib
import copy
import http.client
import json
import os
import socket
import ssl
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import click

from sidecar.cli.options import Command, Parsed
from sidecar.errors import SidecarError
from sidecar.net import fleet
from sidecar.options.values import Address
from sidecar.text import printable

T = TypeVar("T")

_PEM = click.Path(exists=True, dir_okay=False, path_type=Path)
_OPTIONS: list[Callable[[Any], Any]] = [
    click.option(
        "--address",
        type=Parsed("address", Address.parse),
        default="127.0.0.1:9464",
        show_default=True,
        envvar="SIDECAR_ADMIN",
        show_envvar=True,
        help="The admin listener. Its token, if it has one, goes in SIDECAR_ADMIN_TOKEN.",
    ),
    click.option("--ca", type=_PEM, help="Speak TLS, and trust this authority."),
    click.option("--cert", type=_PEM, help="Our certificate, for mutual TLS."),
    click.option("--key", type=_PEM, help="Its key."),
]


def admin_options(command: Command) -> Command:
    """Adds the options that `Admin` takes to a command."""
    for option in reversed(_OPTIONS):
        command = option(command)
    return command


def fail_if_missing(missing: list[str], answered: int) -> None:
    """Call it last, so that the user still gets what the other servers said."""
    for why in missing:
        click.echo(printable(f"warning: {why}"), err=True)
    if missing:
        raise SidecarError(f"{len(missing)} of {len(missing) + answered} servers did not answer")


class Admin:
    def __init__(self, address: Address, ca: Path | None, cert: Path | None, key: Path | None) -> None:
        self.address = address
        self._tls = None
        if (cert and not ca) or (key and not cert):
            raise SidecarError("--cert needs --ca, and --key needs --cert")
        try:
            if ca:
                self._tls = ssl.create_default_context(cafile=ca)
                self._tls.check_hostname = False  # its certificate names a service, and we call it on loopback
            if self._tls and cert:
                self._tls.load_cert_chain(cert, key, password="")
        except OSError:
            raise SidecarError("--ca, --cert and --key must be PEM files, and the key not encrypted") from None

    def ask_all(self, ask: Callable[["Admin"], T]) -> tuple[dict[str, T], list[str]]:
        """Asks every server behind our address. Returns the answers by address, and why each other server gave none."""
        if self.address.port is None:
            return {str(self.address): ask(self)}, []

        def ask_one(base: str) -> T:
            one = copy.copy(self)
            one.address = Address.parse(base.removeprefix("//"))
            return ask(one)

        answers = fleet.ask_all(f"//{self.address}", ask_one)
        missing = list(answers.missing.values())
        if not answers.answered:
            first, *others = missing
            raise SidecarError(f"none of the {len(missing)} servers answered; the first: {first}" if others else first)
        return {base.removeprefix("//"): each for base, each in answers.answered.items()}, missing

    def call(self, method: str, path: str, timeout_seconds: float = 10) -> Any:
        with self._response(method, path, timeout_seconds) as response:
            return json.load(response, parse_constant=int)  # NaN is no JSON, and `int` refuses it

    def lines(self, path: str, timeout_seconds: float) -> Iterator[bytes]:
        with self._response("GET", path, timeout_seconds) as response, contextlib.suppress(http.client.IncompleteRead):
            yield from response

    @contextlib.contextmanager
    def _response(self, method: str, path: str, timeout_seconds: float) -> Iterator[http.client.HTTPResponse]:
        """The token is no flag, since other users can see a command's flags."""
        token = os.environ.get("SIDECAR_ADMIN_TOKEN", "").strip()
        if not token.isprintable():
            raise SidecarError("SIDECAR_ADMIN_TOKEN has a character that a token cannot have")
        connection = http.client.HTTPConnection("localhost", timeout=timeout_seconds)
        try:
            connection.sock = self._connect(timeout_seconds)
            connection.request(method, path, headers={"Authorization": f"Bearer {token}".encode()} if token else {})
            response = connection.getresponse()
            if response.status != 200:
                is_ours = (
                    response.status in (400, 403, 429, 503) and response.headers.get_content_type() == "text/plain"
                )
                hint = f": {response.read(200).decode(errors='replace').strip()}" if is_ours else ""
                if token and "SIDECAR_ADMIN_TOKEN" in hint:
                    hint += ", which now has another"
                raise SidecarError(f"{self.address} answered HTTP {response.status}{hint}")
            yield response
        except OSError as error:
            raise SidecarError(f"cannot reach a server at {self.address}: {error.strerror or error}") from None
        except (http.client.HTTPException, ValueError):
            raise SidecarError(f"{self.address} is not a sidecar's admin listener, or it wants --ca") from None
        finally:
            connection.close()

    def _connect(self, timeout_seconds: float) -> socket.socket:
        if self.address.port is None:
            plain = socket.socket(socket.AF_UNIX)
            plain.settimeout(timeout_seconds)
            plain.connect(self.address.host)
        else:
            plain = socket.create_connection((self.address.host, self.address.port), timeout_seconds)
        return self._tls.wrap_socket(plain) if self._tls else plain
