"""The keys that replicas share, in Valkey or Redis. Any fault here costs duplicates, never a record."""

import asyncio
import contextlib
import time
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import msgspec

from sidecar import log
from sidecar.errors import ConfigError
from sidecar.state.pauses import LONGEST_NS, Pause

_RETRY_SECONDS = 1.0  # after a fault, chunks do not wait for the store for this long
_SLOW_SECONDS = 5.0  # for connecting and writing, which no chunk waits for
_MAX_UNWRITTEN = 100_000
_WRITTEN_AT_ONCE = 1000
_READY_CONNECTIONS = 3  # to each node, made beforehand: a TLS handshake can take longer than a chunk waits
_PAUSES = b"dedup:pauses"
_Target = tuple[str, dict[str, Any]]  # a URL, and the library's options


def _pause(member: bytes) -> Pause:
    """What cannot be read counts as a pause that ended long ago."""
    try:
        return msgspec.json.decode(member, type=Pause)
    except msgspec.DecodeError:
        return Pause("", 0, 0)


def _key(prefix: bytes, digest: bytes) -> bytes:
    """`prefix` names the tenant, the listener and the rule.

    The braces put a rule's keys in 16 slots of a cluster: enough to spread them, and few enough to ask in bulk.
    """
    return b"dedup:{%x:%b}:%b" % (digest[0] >> 4, prefix, digest)


class SharedKeys:
    def __init__(self, url: str, ca: bytes | None, timeout_seconds: float) -> None:
        try:
            import valkey.asyncio
        except ImportError:
            raise ConfigError("state.shared needs the valkey extra: pip install 'dedup-sidecar[valkey]'") from None
        self._library: Any = valkey.asyncio
        self._target: _Target = "", {}
        self._client: Any = None
        self._sound = False  # connected, with no fault since
        self._resting_until = 0.0  # after a look-up that was too slow
        self._asking: set[asyncio.Task[Any]] = set()
        self._unwritten: list[tuple[bytes, int, int]] = []
        self._work = asyncio.Event()
        self.hits = self.faults = 0
        self.configure(url, ca, timeout_seconds)

    def configure(self, url: str, ca: bytes | None, timeout_seconds: float) -> None:
        """Connects anew if the store, its password or its authorities have changed. A bad URL changes nothing."""
        options: dict[str, Any] = {"socket_timeout": _SLOW_SECONDS, "socket_connect_timeout": _SLOW_SECONDS}
        if url.startswith(("rediss", "valkeys")):
            options |= {"ssl_check_hostname": True, "ssl_ca_data": ca and ca.decode(errors="replace")}
        try:
            self._library.Valkey.from_url(url, **options)
        except (ValueError, TypeError):
            raise ConfigError("state.shared is not a URL such as redis://host:6379") from None
        self._timeout = timeout_seconds
        if self._target != (url, options):
            self._target, self._sound = (url, options), False
            self._work.set()

    @property
    def up(self) -> bool:
        return self._sound and time.monotonic() >= self._resting_until

    async def look_up(self, questions: Iterable[tuple[str, Sequence[bytes]]]) -> dict[bytes, int]:
        """The times of the records delivered under these digests, in one round trip. Nothing, if the store is slow."""
        slots: dict[tuple[str, int], list[bytes]] = {}
        for prefix, digests in questions:
            for digest in digests:
                slots.setdefault((prefix, digest[0] >> 4), []).append(digest)
        if not slots or not self.up:
            return {}
        try:
            pipeline = self._client.pipeline(transaction=False)
            for (prefix, _), digests in slots.items():
                pipeline.execute_command("MGET", *(_key(prefix.encode(), digest) for digest in digests))
            # A slow one is left to finish. Cancelling it would cost its connection, and so make the next one slow too.
            self._asking.add(asking := asyncio.create_task(pipeline.execute()))
            asking.add_done_callback(self._answered)
            await asyncio.wait([asking], timeout=self._timeout)
            if not asking.done():
                self._resting_until = time.monotonic() + _RETRY_SECONDS
                self._count_fault("TimeoutError")
                return {}
            if asking.cancelled() or asking.exception():
                return {}
            known = {
                digest: int.from_bytes(value, signed=True)
                for digests, values in zip(slots.values(), asking.result(), strict=True)
                for digest, value in zip(digests, values, strict=True)
                if value is not None and len(value) == 8
            }
        except Exception as error:  # the library's faults have no common base
            self._fault(error)
            return {}
        self.hits += len(known)
        return known

    def _answered(self, asking: "asyncio.Task[Any]") -> None:
        self._asking.discard(asking)
        if not asking.cancelled() and (error := asking.exception()):
            self._fault(error)

    def publish(self, prefix: str, window_ns: int, keys: Iterable[tuple[bytes, int]]) -> None:
        """Tell the others that records with these digests and times have been delivered."""
        if self._sound and len(self._unwritten) < _MAX_UNWRITTEN:
            life_ms, name = max(window_ns // 10**6, 1), prefix.encode()
            self._unwritten += [(_key(name, digest), time_ns, life_ms) for digest, time_ns in keys]
            self._work.set()

    async def exchange_pauses(self, ours: Mapping[str, Pause]) -> list[Pause] | None:
        """Add our pauses to the store, and return its own, or None if it is down."""
        if not self._sound:
            return None
        try:
            client, oldest_ns = self._client, time.time_ns() - LONGEST_NS
            theirs = {member: _pause(member) for member in await client.smembers(_PAUSES)}
            if new := [each for each in set(ours.values()) - set(theirs.values()) if each.set_ns > oldest_ns]:
                await client.sadd(_PAUSES, *map(msgspec.json.encode, new))
            old = [m for m, each in theirs.items() if each.set_ns <= oldest_ns or each < ours.get(each.name, each)]
            await client.srem(_PAUSES, b"", *old)  # Always write, since a demoted primary still answers reads.
        except Exception as error:
            if isinstance(error, self._library.ResponseError) and not isinstance(error, self._library.ReadOnlyError):
                log.warning("the shared store refuses to keep pauses", cause=type(error).__name__)  # keys still work
            elif client is self._client:
                self._fault(error)
            return None
        return list(theirs.values())

    async def run(self) -> None:
        """Keep a connection, and write what is published, until cancelled."""
        try:
            while True:
                try:
                    await self._write_until_a_fault()
                except Exception as error:
                    self._fault(error)
                self._unwritten.clear()
                await self._disconnect()  # the library's cluster client never frees a connection that was cancelled
                await asyncio.sleep(_RETRY_SECONDS)
        finally:
            await self._disconnect()

    async def _connect(self, url: str, options: dict[str, Any]) -> Any:
        client = self._library.Valkey.from_url(url, **options)
        ping = client.ping
        try:
            if await self._is_cluster(client):
                await client.aclose()
                client = self._library.ValkeyCluster.from_url(url, require_full_coverage=False, **options)
                await client.initialize()
                ping = partial(client.ping, target_nodes=client.PRIMARIES)
            await asyncio.gather(*(ping() for _ in range(_READY_CONNECTIONS)))
        except BaseException:
            await client.aclose()
            raise
        log.info("connected to the shared store")
        return client

    async def _is_cluster(self, client: Any) -> bool:
        """Every user may say HELLO, whereas `-@dangerous` takes INFO away."""
        try:
            hello = await client.execute_command("HELLO")
        except self._library.ResponseError:  # Redis before 6.2, or a proxy
            return bool((await client.info("cluster")).get("cluster_enabled"))
        facts = hello if isinstance(hello, dict) else dict(zip(hello[::2], hello[1::2], strict=True))
        is_cluster: bool = facts.get(b"mode") == b"cluster"
        if facts.get(b"role") == b"replica" and not is_cluster:  # its name may not lead to the new primary yet
            raise self._library.ReadOnlyError
        return is_cluster

    async def _disconnect(self) -> None:
        client, self._client, self._sound = self._client, None, False
        for asking in self._asking:
            asking.cancel()
        with contextlib.suppress(Exception):
            await client.aclose()

    async def _write_until_a_fault(self) -> None:
        target = self._target
        self._client = await self._connect(*target)
        self._sound = target is self._target
        while self._sound:
            if not self._unwritten:
                self._work.clear()
                await self._work.wait()
                continue
            pipeline = self._client.pipeline(transaction=False)
            for key, time_ns, life_ms in self._unwritten[:_WRITTEN_AT_ONCE]:
                pipeline.execute_command("SET", key, time_ns.to_bytes(8, signed=True), "PX", life_ms)
            del self._unwritten[:_WRITTEN_AT_ONCE]
            await pipeline.execute()

    def _fault(self, error: BaseException) -> None:
        self._sound = False
        self._work.set()
        self._count_fault(type(error).__name__)

    def _count_fault(self, cause: str) -> None:
        self.faults += 1
        log.warning("the shared store is slow or down; carrying on alone", cause=cause)
