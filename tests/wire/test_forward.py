"""Forward's frames and its handshake, against recorded traffic."""

import gzip
import hashlib
import itertools
import sys
import zlib

import msgpack
import pytest

from sidecar import kernel
from sidecar.chunk import SECOND
from sidecar.errors import LimitError, PeerError
from sidecar.kernel.types import Bounds
from sidecar.wire import handshake
from sidecar.wire.compression import inflate
from sidecar.wire.forward import ForwardCodec, Values, frames, write_frame
from tests.support import captures
from tests.support.forward import event_time, frame, packb, unpack_all, zstd

LOGS = [name for name in captures.FORWARD if name != "fwd_metrics"]
HANDSHAKES = {"fwd_handshake": ("", ""), "fwd_handshake_user": ("alice", "wonderland")}
BOUNDS = Bounds()


def values_in(data):
    ends = [0]
    while ends[-1] < len(data):
        ends.append(kernel.skip(data, ends[-1]))
    return [data[start:end] for start, end in itertools.pairwise(ends)]


def stream(name):
    """The capture's frames, without a PING."""
    return b"".join(values_in(captures.capture(name))[name in HANDSHAKES :])


def decode(pieces, bounds=BOUNDS):
    values = Values(bounds.size_bytes)
    return [each for piece in pieces for run in values.feed(piece) for each in frames(run, bounds)]


def summary(decoded):
    records = [r._replace(position=0) for each in decoded for r in each.chunk.records()]
    return records, [each.ack for each in decoded if each.ack]


@pytest.mark.parametrize("name", [*LOGS, *HANDSHAKES])
def test_a_capture_decodes_to_its_expected_file(name):
    records, acks = summary(decode([stream(name)]))
    wanted, group, ids = [], None, {}
    for line in captures.expected(name, "log", "group_start", "group_end"):
        ids[line["frame"]] = line["options"].get("chunk")
        if line["kind"] == "log":
            wanted.append((line["tag"], line["sec"] * SECOND + line["nsec"], line["metadata"], line["record"], group))
        else:
            group = line["record"] if line["kind"] == "group_start" else None

    def seen(record):
        ((head, body),) = captures.spelled(record.source)
        assert captures.spelled(record.body) == [body]
        (context,) = captures.spelled(record.origin.context) or [None]
        return record.origin.tag.decode(), record.time_ns, head[1] if isinstance(head, list) else None, body, context

    assert list(map(seen, records)) == wanted
    assert acks == [packb({"ack": chunk_id}) for chunk_id in ids.values() if chunk_id]


def test_metrics_are_written_as_they_came_but_for_the_id():
    (line,), (decoded,) = captures.expected("fwd_metrics", "metrics"), decode([stream("fwd_metrics")])
    written = write_frame(b"acme.otlp", ForwardCodec().pack(decoded.chunk), b"ours", "gzip")
    ((tag, payload, options),) = unpack_all(b"".join(written))
    assert (tag, hashlib.sha256(payload).hexdigest()) == (line["tag"], line["payload_sha256"])
    assert options == line["options"] | {"chunk": "ours"}
    assert decoded.ack == packb({"ack": line["options"]["chunk"]})


@pytest.mark.parametrize("name", [*captures.FORWARD, *HANDSHAKES])
def test_a_capture_decodes_alike_however_it_is_cut(name):
    data = stream(name)
    whole = summary(decode([data]))
    assert summary(decode(data[at : at + 1] for at in range(len(data)))) == whole
    for cut in range(len(data)):
        assert summary(decode([data[:cut], data[cut:]])) == whole


@pytest.mark.parametrize("name", [*captures.FORWARD, *HANDSHAKES])
def test_a_truncated_capture_yields_only_its_whole_frames(name):
    done = b""
    for value in values_in(stream(name)):
        before = summary(decode([done]))
        for cut in range(1, len(value)):
            assert summary(decode([done + value[:cut]])) == before
        done += value


def test_each_byte_of_a_large_frame_is_scanned_once_however_small_the_pieces(monkeypatch):
    scanned, real = [], kernel.Splitter

    class Counting:
        def __init__(self):
            self._real = real()

        def feed(self, data):
            scanned.append(len(data))
            return self._real.feed(data)

        def __getattr__(self, name):
            return getattr(self._real, name)

    monkeypatch.setattr(kernel, "Splitter", Counting)
    data = frame([{"log": "x" * 200}] * 20_000)
    (decoded,) = decode(data[at : at + 100] for at in range(0, len(data), 100))
    assert (len(decoded.chunk), sum(scanned)) == (20_000, len(data))


def test_an_oversized_frame_is_refused_at_its_header():
    with pytest.raises(LimitError, match="chunk_size"):
        decode([b"\x92\xa1t\xc6\x7f\xff\xff\xff"])


@pytest.mark.parametrize(
    ("data", "ours", "theirs"),
    [
        (frame([{"k": "x" * 2000}]), "chunk_size", "chunk_limit_size"),
        (frame([{"k": "x" * 2000}])[:100], "chunk_size", "chunk_limit_size"),
        (packb(["t", gzip.compress(bytes(2000)), {"compressed": "gzip"}]), "chunk_size", "chunk_limit_size"),
        (frame([{}] * 11), "chunk_records", "chunk_limit_records"),
    ],
    ids=["whole", "header", "inflated", "records"],
)
def test_a_refusal_for_size_names_our_option_and_fluentds(data, ours, theirs):
    with pytest.raises(LimitError, match=f"raise limits.{ours}, or .* Fluentd, set {theirs} "):
        decode([data], Bounds(size_bytes=1024, records=10))


def test_frames_before_a_bad_byte_are_kept_and_a_heartbeat_is_skipped():
    runs = Values(1000).feed(b"\xc0" + frame([{"a": 1}]) + b"\xc0\xc1")
    assert [len(each.chunk) for each in frames(next(runs), BOUNDS)] == [1]
    with pytest.raises(PeerError, match="0xc1"):
        next(runs)


def test_plain_entries_have_no_metadata_no_markers_and_no_float_time():
    for name in ("fwd_groups", "py_fluent_logger"):
        payload = b"".join(ForwardCodec("plain").pack(each.chunk).payload for each in decode([stream(name)]))
        lines = captures.expected(name, "log")
        assert [record for _, record in captures.spelled(payload)] == [line["record"] for line in lines]
        for (time, _), line in zip(unpack_all(payload), lines, strict=True):
            assert time in (line["sec"], event_time(line["sec"], line["nsec"]))
            assert not isinstance(time, float)


@pytest.mark.parametrize("seconds", [0xFFFFFFFF, 0xFFFFFFFE])
@pytest.mark.parametrize("options", [[], [{"chunk": "id"}]])
def test_a_message_with_the_time_of_a_group_marker_stays_a_record(seconds, options):
    times = [event_time(5, 0), event_time(seconds, 0), event_time(6, 0)]
    data = b"".join(packb(["tag", time, {"n": n}, *options]) for n, time in enumerate(times))
    payload = b"".join(ForwardCodec().pack(each.chunk).payload for each in decode([data]))
    assert unpack_all(payload) == [[times[0], {"n": 0}], [event_time(0xFFFFFFFD, 0), {"n": 1}], [times[2], {"n": 2}]]


def test_a_deep_record_is_sent_uncompressed_since_fluent_bit_would_acknowledge_and_lose_it():
    def options(depth):
        (decoded,) = decode([b"\x93\xa1t\x05" + b"\x81\xa1k" * depth + b"\0"])
        return unpack_all(b"".join(write_frame(b"t", ForwardCodec().pack(decoded.chunk), b"id", "gzip")))[0][2]

    assert options(60)["compressed"] == "gzip"
    assert "compressed" not in options(64)


COMPRESSORS = {"gzip": gzip.compress, "zstd": zstd.compress, "deflate": zlib.compress}


@pytest.mark.parametrize("method", COMPRESSORS)
def test_inflating_takes_several_members_up_to_the_limit_exactly(method):
    noise = hashlib.shake_128().digest(50_000)
    parts = [noise, b"", b"a" * 300_000, *[b"b"] * 1000]
    data, size = b"".join(map(COMPRESSORS[method], parts)), sum(map(len, parts))
    assert inflate(data, method, size) == b"".join(parts)
    for limit in (size - 1, 100_000, 10):
        with pytest.raises(LimitError, match="inflates past"):
            inflate(data, method, limit)


@pytest.mark.parametrize("method", COMPRESSORS)
def test_compressed_data_that_is_cut_or_followed_by_anything_else_is_refused(method):
    data = COMPRESSORS[method](b"some text " * 20)
    for damaged in [*(data[:cut] for cut in range(1, len(data))), data + b"more"]:
        with pytest.raises(PeerError, match="damaged or cut short"):
            inflate(damaged, method, 1000)


def recorded(name):
    """Fluent Bit's HELO, PING and PONG."""
    (helo, pong, _), ping = values_in(captures.capture(f"{name}_server")), values_in(captures.capture(name))[0]
    lines = captures.expected(f"{name}_server", "helo", "pong") + captures.expected(name, "ping")
    assert captures.spelled(helo + pong + ping) == [line["value"] for line in lines]
    return helo, ping, pong


@pytest.mark.parametrize("name", HANDSHAKES)
def test_the_server_checks_and_makes_the_digests_that_fluent_bit_did(name, monkeypatch):
    (helo, ping, pong), (user, password) = recorded(name), HANDSHAKES[name]
    salts = msgpack.unpackb(helo, raw=True)[1]
    monkeypatch.setattr(handshake, "_HOST", b"server.example.test")

    def check(key, accounts):
        monkeypatch.setattr(handshake, "_salt", iter([salts[b"nonce"], salts[b"auth"]]).__next__)
        return handshake.ServerHandshake(key, wants_user=True).check(ping, accounts)

    account, ours = check("example-key", [("bob", b"wonderland"), (user, password.encode())])
    assert account == ((user, password.encode()) if user else None)
    assert unpack_all(ours) == unpack_all(pong)
    with pytest.raises(handshake.Refused, match="shared_key"):
        check("other-key", [])
    if user:
        with pytest.raises(handshake.Refused, match="password"):
            check("example-key", [(user, b"other"), ("bob", b"wonderland")])


@pytest.mark.parametrize("name", HANDSHAKES)
def test_the_client_makes_and_checks_the_digests_that_fluent_bit_did(name, monkeypatch):
    helo, ping, pong = recorded(name)
    monkeypatch.setattr(handshake, "_CLIENT_HOST", b"client.example.test")
    monkeypatch.setattr(handshake, "_salt", lambda: msgpack.unpackb(ping, raw=True)[2])
    client = handshake.ClientHandshake(helo, "example-key", *HANDSHAKES[name])
    assert unpack_all(client.ping) == unpack_all(ping)
    client.check(pong)
    with pytest.raises(PeerError, match="does not know the shared_key"):
        handshake.ClientHandshake(helo, "other-key", "", "").check(pong)
    for cut in range(len(pong)):
        with pytest.raises(PeerError, match="expected the handshake's PONG"):
            client.check(pong[:cut])


def test_a_frame_is_freed_before_the_next_is_read():
    packed = packb(["app", packb([1, {"log": "x"}]), {"chunk": "a"}])
    reader = frames(packed * 2, Bounds())
    first, unshared = next(reader), object()
    assert sys.getrefcount(first) == sys.getrefcount(unshared)
    assert len(list(reader)) == 1
