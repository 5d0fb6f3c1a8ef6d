"""Who is reading, and which tenants they may see."""

import hashlib
import hmac
import ipaddress
import time
from typing import NamedTuple

from aiohttp import web

from sidecar.config.names import TenantResolver, fits
from sidecar.config.options import DEFAULT_TENANT, Config
from sidecar.engine.stats import NameCounts
from sidecar.errors import ConfigError, Forbidden, Unauthenticated
from sidecar.net.transport.http_server import is_local
from sidecar.options.values import Address
from sidecar.text import printable

COOKIE, SESSION_SECONDS = "sidecar_session", 12 * 3600


class Reader(NamedTuple):
    name: str  # for the log
    tenants: tuple[str, ...] | None  # entries or single names; None is all of them


def _signature(token: str, expires: str) -> str:
    return hmac.new(token.encode(errors="replace"), f"session {expires}".encode(errors="replace"), "sha256").hexdigest()


def _is_same(one: str, other: str) -> bool:
    """It takes the same time however much of them matches."""
    return hmac.compare_digest(*(hashlib.sha256(each.encode(errors="replace")).digest() for each in (one, other)))


def session_for(token: str) -> str:
    """A cookie that does not reveal the token. It outlasts a restart, and ends when the token is changed."""
    expires = str(int(time.time()) + SESSION_SECONDS)
    return f"{expires}.{_signature(token, expires)}"


def is_cross_site(request: web.Request) -> bool:
    """A browser sends one of these headers with every POST or DELETE. Other clients have no cookie to misuse."""
    if site := request.headers.get("Sec-Fetch-Site"):
        return site not in ("same-origin", "none")
    origin = request.headers.get("Origin")
    return origin is not None and origin.partition("://")[2] != request.host


class Access:
    def __init__(self, config: Config, listen: Address) -> None:
        """Raises ConfigError if everyone who could reach `listen` would see every tenant, and should not."""
        self._resolver, self._proxy = TenantResolver(config), config.web.proxy
        self._patterns = {
            name: ("*",) if name == DEFAULT_TENANT else each.match for name, each in config.tenants.items()
        }
        owners: dict[str, list[str]] = {}
        for name, tenant in config.tenants.items():
            if tenant.read_token:
                owners.setdefault(tenant.read_token.strip(), []).append(name)
        self._readers = {token: Reader(", ".join(names), tuple(names)) for token, names in owners.items()}
        if config.listen.admin_token:
            self._readers[config.listen.admin_token] = Reader("(admin)", None)
        self.has_tokens = bool(self._readers)
        self._is_open = not (self._readers or self._proxy)
        remedy = "set listen.admin.token, a tenant's read_token or web.proxy"
        if self._is_open and not listen.is_local:
            raise ConfigError(f"anyone who can reach {listen} could read every record; {remedy}")
        if self._is_open and listen.port is not None and any(tenant.tokens for tenant in config.tenants.values()):
            raise ConfigError(f"tenants have tokens, so they must not read one another's records; {remedy}")

    def reader(self, request: web.Request) -> Reader:
        if self._is_open:
            if not is_local(request):  # another site's name may have been pointed at this machine
                raise Forbidden("With no token configured, the address must be localhost or 127.0.0.1.")
            return Reader("(local)", None)
        scheme, _, token = request.headers.get("Authorization", "").partition(" ")
        bearer = self.owner_of(token.strip()) if scheme.lower() == "bearer" else None
        if reader := bearer or self._in_session(request.cookies.get(COOKIE, "")) or self._through_proxy(request):
            return reader
        raise Unauthenticated("This needs a token, or a sign-in through the proxy.")

    def owner_of(self, shown: str) -> Reader | None:
        owners = [reader for token, reader in self._readers.items() if _is_same(shown, token)]
        return owners[0] if owners else None

    def may_see(self, reader: Reader, name: str) -> bool:
        """The names that servers have no room to count may be of any entry."""
        if reader.tenants is None:
            return True
        label, _ = self._resolver.look_up(name)
        return name != NameCounts.OTHER and (name in reader.tenants or label in reader.tenants)

    def tenants_to_search(self, reader: Reader, asked: tuple[str, ...]) -> tuple[str, ...]:
        """The result is empty, which means all, only for a reader who may see all. A search must check `may_see`.

        A name that fits the reader's patterns is never refused, since that would show that another entry has it.
        """
        if reader.tenants is None:
            return asked
        patterns = [pattern for entry in reader.tenants for pattern in self._patterns.get(entry, ())]
        others = [name for name in asked if name not in reader.tenants and not any(fits(name, p) for p in patterns)]
        if others or not reader.tenants:
            raise Forbidden("You may not read that tenant's records.")
        return asked or reader.tenants

    def _in_session(self, cookie: str) -> Reader | None:
        expires, _, shown = cookie.partition(".")
        for token, reader in self._readers.items():
            if _is_same(shown, _signature(token, expires)) and int(expires) > time.time():
                return reader
        return None

    def _through_proxy(self, request: web.Request) -> Reader | None:
        if not (self._proxy and request.remote):
            return None
        peer = ipaddress.ip_address(request.remote.removeprefix("::ffff:"))
        if not any(peer in network for network in self._proxy.networks):
            return None
        # A header that comes twice was added to, not replaced, so the reader may have written one of them.
        lists = request.headers.getall(self._proxy.tenants_header, [])
        if len(lists) != 1:
            return None
        names = tuple(sorted({printable(name.strip()) for name in lists[0].split(",")} - {""}))
        user = printable(request.headers.get(self._proxy.user_header, "someone"))
        return Reader(f"{user} (proxy)", None if "*" in names else names)
