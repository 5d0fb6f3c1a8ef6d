"""Listening on an address, with TLS that follows reloads, and connecting to a next hop."""

import asyncio
import contextlib
import errno
import os
import re
import select
import socket
import ssl
from collections.abc import Callable
from pathlib import Path
from typing import Any

from sidecar.config.listeners import OutputOptions, ServerTls
from sidecar.errors import SidecarError
from sidecar.options.values import Address


def cause_of(error: OSError) -> str:
    if isinstance(error, ssl.SSLError):
        return f"TLS: {getattr(error, 'verify_message', None) or getattr(error, 'reason', None) or 'it failed'}"
    if isinstance(error, TimeoutError):
        return "cannot connect in time"
    return os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror or type(error).__name__


def cannot_listen(address: Address, error: OSError) -> SidecarError:
    return SidecarError(f"cannot listen on {address}: {cause_of(error)}")


def check_free(address: Address) -> None:
    """gRPC does not say why it cannot bind, and both it and asyncio take a Unix socket away from a live process."""
    try:
        if address.port is not None:
            family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
            socket.create_server((address.host, address.port), family=family).close()
            return
        with socket.socket(socket.AF_UNIX) as probe, contextlib.suppress(FileNotFoundError, ConnectionRefusedError):
            probe.settimeout(1)
            probe.connect(address.host)
            raise OSError(errno.EADDRINUSE, "")
    except OSError as error:
        raise cannot_listen(address, error) from None


async def listen(
    address: Address, protocol: Callable[[], asyncio.BaseProtocol], tls: Callable[[], ServerTls | None]
) -> asyncio.Server:
    check_free(address)
    loop, first = asyncio.get_running_loop(), tls()
    context = first.context if first else None

    def use_current(connection: ssl.SSLObject | ssl.SSLSocket, _name: str | None, _context: object) -> None:
        if current := tls():
            connection.context = current.context

    if context:
        context.sni_callback = use_current
    try:
        if address.port is None:
            return await loop.create_unix_server(protocol, address.host, ssl=context, backlog=1024)
        return await loop.create_server(protocol, address.host, address.port, ssl=context, backlog=1024)
    except OSError as error:
        raise cannot_listen(address, error) from None


async def connect(to: OutputOptions, protocol: asyncio.BaseProtocol) -> asyncio.BaseTransport:
    """Over a Unix socket, the name to expect in a certificate is `localhost`, as it is for gRPC and HTTP."""
    loop, address = asyncio.get_running_loop(), to.address
    name = "localhost" if address.port is None else address.host
    tls: dict[str, Any] = {"ssl": to.tls.context, "server_hostname": to.tls.server_name or name} if to.tls else {}
    if address.port is None:
        return (await loop.create_unix_connection(lambda: protocol, address.host, **tls))[0]
    return (await loop.create_connection(lambda: protocol, address.host, address.port, **tls))[0]


def system_authorities(extra_file: str | None) -> bytes:
    """The certificates that OpenSSL trusts by default, and those in `extra_file`, as PEM."""
    paths = ssl.get_default_verify_paths()
    files = [Path(name) for name in (paths.cafile, extra_file) if name]
    for folder in filter(None, os.environ.get(paths.openssl_capath_env, paths.openssl_capath).split(os.pathsep)):
        files += Path(folder).glob("[0-9a-f]" * 8 + ".[0-9]*")  # in a folder, it trusts only files named by hash
    found: set[bytes] = set()
    for file in files:
        with contextlib.suppress(OSError):
            found.update(re.findall(rb"-----BEGIN CERTIFICATE-----[^-]+-----END CERTIFICATE-----", file.read_bytes()))
    return b"".join(certificate + b"\n" for certificate in sorted(found))


def peer_has_closed(transport: asyncio.BaseTransport | None) -> bool:
    """It asks the operating system, which knows before the event loop has read up to the end."""
    if transport is None or transport.is_closing():
        return True
    poll = select.poll()
    poll.register(transport.get_extra_info("socket").fileno(), getattr(select, "POLLRDHUP", select.POLLHUP))
    return bool(poll.poll(0))


def peer_name(transport: asyncio.BaseTransport | None) -> str:
    peer = transport.get_extra_info("peername") if transport else None
    return str(Address(*peer[:2])) if isinstance(peer, tuple) else "unix"
