"""Forward's handshake: the server says HELO, the client PING, the server PONG."""

import hashlib
import hmac
import secrets
from collections.abc import Iterable
from typing import Any

import msgpack

from sidecar.errors import PeerError

Account = tuple[str, bytes]  # a user name and a password

MAX_BYTES = 4096
_HOST = b"dedup-sidecar"
_CLIENT_HOST = b"dedup-sidecar-relay"  # Fluentd refuses a peer that gives its own name


def _digest(*parts: bytes) -> bytes:
    return hashlib.sha512(b"".join(parts)).hexdigest().encode()


def _salt() -> bytes:
    return secrets.token_urlsafe(12).encode()  # Fluent Bit takes exactly 16 bytes


def _pack(*values: object) -> bytes:
    return bytes(msgpack.packb(values, use_bin_type=False))


def _read(message: bytes, name: bytes, *kinds: type) -> list[Any]:
    try:
        values = msgpack.unpackb(message, raw=True)
    except (ValueError, TypeError):
        values = None
    if not isinstance(values, list) or values[:1] != [name] or tuple(map(type, values[1:])) != kinds:
        raise PeerError(f"expected the handshake's {name.decode()}; both ends need the same shared_key")
    return values[1:]


class Refused(PeerError):
    def __init__(self, cause: str) -> None:
        super().__init__(cause)
        self.pong = _pack("PONG", False, cause, _HOST, "")


class ServerHandshake:
    def __init__(self, key: str, wants_user: bool) -> None:
        self._key, self._nonce = key.encode(), _salt()
        self._auth = _salt() if wants_user else b""
        self.helo = _pack("HELO", {"nonce": self._nonce, "auth": self._auth, "keepalive": True})

    def check(self, ping: bytes, accounts: Iterable[Account]) -> tuple[Account | None, bytes]:
        """Returns the sender's account and the PONG, or raises Refused. The account is None if no user logged in."""
        host, salt, key_digest, user, password_digest = _read(ping, b"PING", *[bytes] * 5)
        if not hmac.compare_digest(key_digest, _digest(salt, host, self._nonce, self._key)):
            raise Refused("shared_key mismatch")
        pong = _pack("PONG", True, "", _HOST, _digest(salt, _HOST, self._nonce, self._key))
        if not (self._auth and user):
            return None, pong
        known = [
            (name, password)
            for name, password in accounts
            if hmac.compare_digest(password_digest, _digest(self._auth, name.encode(), password))
            & hmac.compare_digest(user, name.encode())
        ]
        if not known:
            raise Refused("username/password mismatch")
        return known[0], pong


class ClientHandshake:
    def __init__(self, helo: bytes, key: str, username: str, password: str) -> None:
        (options,) = _read(helo, b"HELO", dict)
        self._nonce, auth = options.get(b"nonce"), options.get(b"auth") or b""
        if not isinstance(self._nonce, bytes) or not isinstance(auth, bytes):
            raise PeerError("the handshake's HELO has no nonce")
        self._key, self._salt = key.encode(), _salt()
        user = [username, _digest(auth, username.encode(), password.encode())] if auth else ["", ""]
        self.ping = _pack(
            "PING", _CLIENT_HOST, self._salt, _digest(self._salt, _CLIENT_HOST, self._nonce, self._key), *user
        )

    def check(self, pong: bytes) -> None:
        accepted, _, host, key_digest = _read(pong, b"PONG", bool, bytes, bytes, bytes)
        if not accepted:
            raise PeerError("it refused our shared_key, username or password")
        if not hmac.compare_digest(key_digest, _digest(self._salt, host, self._nonce, self._key)):
            raise PeerError("it does not know the shared_key")
