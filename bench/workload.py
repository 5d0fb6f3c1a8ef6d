"""The benchmark's records, in each protocol's form. They are built from packed pieces, since there are a million."""

import json
import random
import struct
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import msgpack

from sidecar.peers import otlp_pb2, vector_pb2

CHUNK_RECORDS = 1000
START_SECONDS, SPAN_SECONDS = 1_767_225_600, 50  # all within one window of 60 s
_PATHS = ("cart", "checkout", "search", "catalog/items", "account/orders", "inventory/reserve")


class Row(NamedTuple):
    time_ns: int
    time: str
    source: int  # index into `Workload.sources`
    log: str


def _line(number: int) -> str:
    return (
        f"upstream request failed: GET /api/v2/{_PATHS[number % len(_PATHS)]}/{number:08} status={500 + number % 4} "
        f"attempt={1 + number % 3} peer=10.{number % 200}.{number % 97}.{number % 251}:8443 "
        f"trace={number * 0x9E3779B97F4A7C15 % 2**64:016x} reason=connection reset"
    )


def _field(number: int, payload: bytes) -> bytes:
    """A protobuf field of fewer than 16,384 bytes."""
    size = len(payload)
    return bytes([number << 3 | 2, size] if size < 128 else [number << 3 | 2, size & 127 | 128, size >> 7]) + payload


@dataclass(frozen=True)
class Workload:
    records: int = 1_000_000
    lines: int = 100_000  # drawn evenly; 0 makes every record's line its own
    tenants: int = 1

    @cached_property
    def sources(self) -> list[dict[str, Any]]:
        """All the fields but `time` and `log`."""
        return [
            {
                "stream": "stderr",
                "kubernetes": {
                    "namespace_name": f"shop{index % self.tenants}",
                    "pod_name": f"checkout-7d9f8b6c5d-{index:05}",
                    "container_name": "app",
                    "labels": {"app": "checkout", "tier": "web"},
                },
                "level": "error",
            }
            for index in range(max(self.tenants, 20))
        ]

    @cached_property
    def numbers(self) -> list[int]:
        """Each record's line. Tenants take turns, and each has its own lines."""
        if not self.lines:
            return list(range(self.records))
        draw, each = random.Random(1).randrange, self.lines // self.tenants
        return [draw(each) * self.tenants + index % self.tenants for index in range(self.records)]

    @cached_property
    def distinct(self) -> list[str]:
        return sorted(map(_line, set(self.numbers)))

    def source_of(self, line: str) -> dict[str, Any]:
        return self.sources[int(line.partition(" status=")[0][-8:]) % len(self.sources)]

    def chunks(self) -> Iterator[list[Row]]:
        """A line always comes from the same source, so that every key finds the same repeats."""
        lines = [_line(number) for number in range(self.lines)]
        for start in range(0, self.records, CHUNK_RECORDS):
            offset_ns = start * SPAN_SECONDS * 10**9 // self.records
            time_ns, time = START_SECONDS * 10**9 + offset_ns, f"2026-01-01T00:00:{offset_ns / 1e9:012.9f}Z"
            yield [
                Row(time_ns, time, number % len(self.sources), lines[number] if lines else _line(number))
                for number in self.numbers[start : start + CHUNK_RECORDS]
            ]

    def _encoded(
        self, head: Callable[[Row], bytes], middles: list[bytes], join: Callable[[bytes, str], bytes]
    ) -> list[bytes]:
        chunks = []
        for rows in self.chunks():
            first = head(rows[0])
            chunks.append(b"".join([join(first + middles[row.source], row.log) for row in rows]))
        return chunks

    def entries(self, before: bytes = b"\x92", after: bytes = b"") -> list[bytes]:
        """`[time, record]` end to end. Other bytes before and after the time give the other shapes."""

        def head(row: Row) -> bytes:
            stamp = struct.pack(">BBII", 0xD7, 0, *divmod(row.time_ns, 10**9))
            return before + stamp + after + b"\x85\xa4time" + msgpack.packb(row.time)

        middles = [msgpack.packb(source)[1:] + b"\xa3log" for source in self.sources]
        return self._encoded(head, middles, lambda start, log: b"%b\xd9%c%b" % (start, len(log), log.encode()))

    def json_lines(self) -> list[bytes]:
        middles = [json.dumps(source, separators=(",", ":"))[1:-1].encode() for source in self.sources]
        return self._encoded(
            lambda row: b'{"time":"%b",' % row.time.encode(),
            middles,
            lambda start, log: b'%b,"log":"%b"}\n' % (start, log.encode()),
        )

    def vector_requests(self) -> list[bytes]:
        def value(item: Any) -> vector_pb2.Value:
            if isinstance(item, str):
                return vector_pb2.Value(text=item.encode())
            return vector_pb2.Value(object=vector_pb2.Object(fields=fields(item)))

        def fields(members: dict[str, Any]) -> list[vector_pb2.Field]:
            return [vector_pb2.Field(key=key.encode(), value=value(item)) for key, item in members.items()]

        def head(row: Row) -> bytes:
            seconds, nanos = divmod(row.time_ns, 10**9)
            stamp = vector_pb2.Value(instant=vector_pb2.Instant(seconds=seconds, nanos=nanos))
            return vector_pb2.Log(fields=[vector_pb2.Field(key=b"timestamp", value=stamp)]).SerializeToString()

        def join(start: bytes, log: str) -> bytes:
            return _field(1, _field(1, start + _field(1, b"\n\x03log" + _field(2, _field(1, log.encode())))))

        return self._encoded(head, [vector_pb2.Log(fields=fields(s)).SerializeToString() for s in self.sources], join)

    def otlp_requests(self) -> list[bytes]:
        """The line is the body, and the other fields are attributes."""

        def pairs(members: dict[str, Any]) -> list[otlp_pb2.Pair]:
            return [otlp_pb2.Pair(key=key.encode(), value=value(item)) for key, item in members.items()]

        def value(item: Any) -> otlp_pb2.Value:
            if isinstance(item, str):
                return otlp_pb2.Value(string_value=item.encode())
            return otlp_pb2.Value(kvlist_value=otlp_pb2.Pairs(values=pairs(item)))

        logs = self._encoded(
            lambda row: otlp_pb2.Log(time_unix_nano=row.time_ns).SerializeToString(),
            [otlp_pb2.Log(attributes=pairs(source)).SerializeToString() for source in self.sources],
            lambda start, log: _field(2, start + _field(5, _field(1, log.encode()))),
        )
        resource = otlp_pb2.Resource(attributes=pairs({"service.name": "checkout"}))
        outers = (otlp_pb2.ResourceLogs(resource=resource, scope_logs=[otlp_pb2.ScopeLogs.FromString(x)]) for x in logs)
        return [otlp_pb2.Export(resource_logs=[outer]).SerializeToString() for outer in outers]
