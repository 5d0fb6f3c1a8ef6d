"""The records on which `condense` is timed: container logs with many kinds of line."""

import itertools
import random
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import msgpack

from bench.samples import Line, container_log, read_loghub
from bench.workload import CHUNK_RECORDS, SPAN_SECONDS, START_SECONDS
from sidecar.times import SECOND

_NAMES = ("cart", "checkout", "search", "catalog", "billing", "mailer", "ledger", "gateway")
_FORMS = (
    '10.0.{n}.{ms} - - [01/Jan/2026:00:00:{s:02} +0000] "GET /{name}/{id} HTTP/1.1" {status} {size} "-" "curl/8.5.0"',
    'level=info ts=2026-01-01T00:00:{s:02}Z caller=flush.go:88 msg="chunk flushed" tenant={name} took={ms}ms',
    '{{"level":"info","ts":17672256{s:02}.{ms},"msg":"request done","path":"/{name}","status":{status},"id":"{id:x}"}}',
    'I0101 00:00:{s:02}.{id:06} 1 sync.go:{n}] "Finished syncing" pod="shop/{name}-{id:x}" duration="{ms}ms"',
    "2026-01-01 00:00:{s:02},{ms:03} WARN [pool-{n}] com.shop.Client: call to {name} failed after {ms} ms, retrying",
    "Jan  1 00:00:{s:02} node-1 sshd[{size}]: Accepted publickey for {name} from 10.0.{n}.{ms} port {size} ssh2",
)


def _generated(seed: int) -> list[str]:
    draw = random.Random(seed)
    return [
        draw.choice(_FORMS).format(
            name=draw.choice(_NAMES),
            status=draw.choices((200, 304, 404, 500), (90, 5, 4, 1))[0],
            id=draw.randrange(10**6),
            size=draw.randrange(65536),
            ms=draw.randrange(256),
            n=draw.randrange(40),
            s=number * SPAN_SECONDS // 2000,
        )
        for number in range(2000)
    ]


@dataclass(frozen=True)
class TextWorkload:
    """Sixteen containers take turns to send a chunk. Each has 2,000 lines, and starts again when they run out."""

    records: int
    loghub: str = ""  # a copy of loghub. Without one, the lines are generated
    tenants: int = 1  # with more than one, the records of a chunk take turns to be from each namespace

    @cached_property
    def containers(self) -> dict[str, list[str]]:
        if not self.loghub:
            return {f"app{number}": _generated(number) for number in range(16)}
        return {name: [line.text for line in lines] for name, lines in read_loghub(Path(self.loghub)).items()}

    def chunks(self) -> Iterator[tuple[str, list[str]]]:
        turns = itertools.cycle([(name, itertools.cycle(lines)) for name, lines in self.containers.items()])
        for name, lines in itertools.islice(turns, self.records // CHUNK_RECORDS):
            yield name, list(itertools.islice(lines, CHUNK_RECORDS))

    def entries(self, before: bytes, after: bytes) -> list[bytes]:
        """As `Workload.entries`."""
        chunks = []
        for number, (name, lines) in enumerate(self.chunks()):
            time_ns = START_SECONDS * SECOND + number * CHUNK_RECORDS * SPAN_SECONDS * SECOND // self.records
            head = before + struct.pack(">BBII", 0xD7, 0, *divmod(time_ns, SECOND)) + after
            record = container_log(name, Line("", time_ns))
            records = [record]
            if self.tenants > 1:
                pods = (record["kubernetes"] | {"namespace_name": f"team{each}"} for each in range(self.tenants))
                records = [record | {"kubernetes": pod} for pod in pods]
            pairs = zip(itertools.cycle(records), lines)
            chunks.append(b"".join(head + msgpack.packb(each | {"log": line}) for each, line in pairs))
        return chunks
