import itertools
from random import Random

import msgpack
import pytest

from sidecar.kernel import python
from sidecar.kernel.types import DROPPED, HELD, KEPT, NO_DIGEST, OPENED, RELEASED, Origin, Record, TableSpec
from tests.kernel.generate import SECOND, bodies_of, plain, randomly

ROOMY = 1 << 40


def digest(key):
    return key.to_bytes(16)


def admit(kernel, table, *copies, now=0, max_bytes=ROOMY, remote_keys=None):
    """Each copy is a key and a time in seconds."""
    records = [Record(msgpack.packb({"t": time}), time * SECOND) for _, time in copies]
    digests = b"".join(digest(key) for key, _ in copies)
    out, verdicts = table.admit(kernel.Chunk(records), digests, now * SECOND, max_bytes, remote_keys)
    return bodies_of(out), list(verdicts)


def test_a_repeat_passes_once_its_window_has_closed_and_carries_the_count(kernel):
    table = kernel.Table(TableSpec(limit=2, window_ns=10 * SECOND, count_path=(b"n",)))
    out, verdicts = admit(kernel, table, (1, 0), (1, 1), (1, 2), (0, 2), (1, 10), (1, 11))
    assert verdicts == [OPENED, KEPT, DROPPED, KEPT, DROPPED, OPENED]
    assert out == [{"t": 0, "n": 0}, {"t": 1, "n": 0}, {"t": 2}, {"t": 11, "n": 2}]


def test_a_summary_leaves_on_time_with_no_further_input(kernel):
    table = kernel.Table(TableSpec(window_ns=10 * SECOND, summary=True))
    assert admit(kernel, table, (1, 0), (1, 1), (1, 2), now=100)[0] == [{"t": 0}]
    assert (table.held, table.next_due(), len(table.expire(110 * SECOND, 9))) == (1, 110 * SECOND + 1, 0)
    out = table.expire(110 * SECOND + 1, 9)
    summary = {"count": 2, "first": "1970-01-01T00:00:01.000Z", "last": "1970-01-01T00:00:02.000Z"}
    assert (bodies_of(out), out.flagged(RELEASED)) == ([{"t": 1, "dedup": summary}], b"\1")
    assert (len(table), table.held, table.size_bytes, table.next_due()) == (0, 0, 0, None)


@randomly(40)
def test_a_summary_spans_the_earliest_and_the_latest_copy_that_it_counts(kernel, random):
    table, times = kernel.Table(TableSpec(limit=2, summary=True)), random.choices(range(60), k=random.randint(3, 8))
    admit(kernel, table, *((1, time) for time in times))
    first, last = (f"1970-01-01T00:00:{pick(times[2:]):02}.000Z" for pick in (min, max))
    for out in (table.open_counts(0, 1)[0], table.drain(9)):
        assert bodies_of(out) == [{"t": times[2], "dedup": {"count": len(times) - 2, "first": first, "last": last}}]
        assert out.times() == [times[2] * SECOND]


@pytest.mark.parametrize("record_clock", [True, False])
def test_a_summary_leaves_before_it_falls_behind_its_copies(kernel, record_clock):
    table = kernel.Table(TableSpec(summary=True, max_delay_ns=10 * SECOND, record_clock=record_clock))
    out, verdicts = admit(kernel, table, *((1, time) for time in (0, 1, 11, 12, 13, 40)))
    assert verdicts == [OPENED] + [DROPPED] * 5
    summaries = out[1:] + bodies_of(table.drain(9))
    assert [(body["t"], body["dedup"]["count"]) for body in summaries] == [(1, 2), (12, 2), (40, 1)]


def test_a_summary_that_has_waited_too_long_leaves_and_its_key_stays(kernel):
    table = kernel.Table(TableSpec(window_ns=100 * SECOND, summary=True, max_delay_ns=10 * SECOND))
    admit(kernel, table, (1, 0), (2, 0))
    admit(kernel, table, (2, 5), now=5)
    admit(kernel, table, (1, 7), (2, 7), now=7)
    assert table.next_due() == 15 * SECOND + 1
    assert [body["dedup"]["count"] for body in bodies_of(table.expire(16 * SECOND, 9))] == [2]
    assert (len(table), table.held, table.next_due()) == (2, 1, 17 * SECOND + 1)
    assert admit(kernel, table, (2, 16), now=16) == ([], [DROPPED])


def test_what_an_early_summary_counted_is_not_counted_again_after_a_dump(kernel):
    spec = TableSpec(summary=True, every=4, max_delay_ns=SECOND)
    before, after = kernel.Table(spec), kernel.Table(spec)
    admit(kernel, before, *[(1, 0)] * 3)
    assert bodies_of(before.expire(2 * SECOND, 9))[0]["dedup"]["count"] == 2
    after.load(before.dump(9), 0)
    assert admit(kernel, after, *[(1, 3)] * 3)[1] == [DROPPED, KEPT, DROPPED]
    assert bodies_of(after.drain(9))[0]["dedup"]["count"] == 2


def test_only_a_forgotten_key_passes_again_and_its_summary_leaves(kernel):
    table = kernel.Table(TableSpec(summary=True))
    admit(kernel, table, (1, 0), (2, 0), (1, 1), (2, 2), (1, 3))
    out = bodies_of(table.forget(digest(1) * 2 + digest(9) + NO_DIGEST))
    assert [(body["t"], body["dedup"]["count"]) for body in out] == [(1, 2)]
    assert (admit(kernel, table, (1, 4), (2, 4))[1], table.evictions) == ([OPENED, DROPPED], 0)


def test_a_forgotten_key_gives_its_count_to_its_next_record(kernel):
    table = kernel.Table(TableSpec(count_path=(b"n",)))
    admit(kernel, table, (1, 0), (1, 1), (1, 2))
    assert len(table.forget(digest(1) * 2)) == 0
    assert admit(kernel, table, (1, 3)) == ([{"t": 3, "n": 2}], [OPENED])


def test_a_timeout_runs_from_the_last_copy_to_arrive(kernel):
    table = kernel.Table(TableSpec(timeout_ns=10 * SECOND, summary=True))
    assert admit(kernel, table, (1, 20), (1, 29), (1, 21), (1, 32))[1] == [OPENED, DROPPED, DROPPED, OPENED]


def test_an_interval_reports_the_first_and_the_last_copy_to_arrive(kernel):
    table = kernel.Table(TableSpec(interval_ns=10 * SECOND, first_path=(b"first",), last_path=(b"last",)))
    admit(kernel, table, (1, 5), (1, 9), (1, 2))
    assert bodies_of(table.drain(9)) == [{"t": 5, "first": "1970-01-01T00:00:05Z", "last": "1970-01-01T00:00:02Z"}]


def test_a_summary_has_an_id_only_while_ids_are_wanted(kernel):
    table, key = kernel.Table(TableSpec(summary=True)), 0x00AB0C0D0E0F_FF << 72
    admit(kernel, table, (key, 0), (key, 1))
    counts = {"count": 1, "first": "1970-01-01T00:00:01.000Z", "last": "1970-01-01T00:00:01.000Z"}
    assert (table.with_ids, bodies_of(table.open_counts(0, 1)[0])[0]["dedup"]) == (False, counts)
    table.with_ids = True
    for out in (table.open_counts(0, 1)[0], table.drain(9)):
        assert list(bodies_of(out)[0]["dedup"].items()) == [*counts.items(), ("id", "00ab0c0d0e0f")]


def test_a_window_that_another_replica_opened_does_not_repeat_the_last_summary(kernel):
    table = kernel.Table(TableSpec(window_ns=10 * SECOND, summary=True))
    out, _ = admit(kernel, table, (1, 0), (1, 1), (1, 2))
    out += admit(kernel, table, (1, 12), remote_keys={digest(1): 11 * SECOND})[0] + bodies_of(table.drain(9))
    assert [body["dedup"]["count"] for body in out[1:]] == [2, 1]


def test_an_interval_holds_its_first_copy(kernel):
    table = kernel.Table(TableSpec(interval_ns=10 * SECOND, count_path=(b"n",), last_path=(b"last",)))
    assert admit(kernel, table, (1, 3), (1, 9), (1, 10)) == (
        [{"t": 3, "n": 2, "last": "1970-01-01T00:00:09Z"}],
        [HELD, DROPPED, HELD],
    )


def test_the_least_recently_seen_key_is_forgotten(kernel):
    table = kernel.Table(TableSpec(max_count=2))
    _, verdicts = admit(kernel, table, *((key, 0) for key in (1, 2, 1, 3, 1, 2)))
    assert (verdicts, table.evictions) == ([OPENED, OPENED, DROPPED, OPENED, DROPPED, OPENED], 2)


def test_a_copy_that_another_replica_delivered_covers_its_window(kernel):
    table = kernel.Table(TableSpec(window_ns=10 * SECOND))
    assert admit(kernel, table, (1, 5), (2, 11), remote_keys={digest(1): 0, digest(2): 0})[1] == [DROPPED, OPENED]


@pytest.mark.parametrize("max_bytes", [-1, 0, 1000, 50_000])
def test_a_full_table_stays_in_its_budget_and_counts_every_copy(kernel, max_bytes):
    table = kernel.Table(TableSpec(window_ns=SECOND, summary=True))
    out, _ = admit(kernel, table, *((1 + n // 3, 0) for n in range(3000)), max_bytes=max_bytes)
    assert table.size_bytes <= max(max_bytes, 0) < table.size_bytes + 30_000
    out += bodies_of(table.shrink(max_bytes // 2)) + bodies_of(table.drain(10**9))
    assert sum(body["dedup"]["count"] if "dedup" in body else 1 for body in out) == 3000


@randomly(60)
def test_kept_records_and_counts_add_up_under_any_limit(kernel, random):
    limits = {"limit_bytes": random.choice([0, 3, 20]), "every": random.choice([0, 2, 3]), "window_ns": 2 * SECOND}
    limits["max_delay_ns"] = random.choice([0, SECOND // 2])
    records, digests = some_copies(random, 80, 4, 0)
    table = kernel.Table(TableSpec(random.choice([1, 3, 99]), summary=True, **limits))
    out = bodies_of(table.admit(kernel.Chunk(records), digests, 0, ROOMY)[0]) + bodies_of(table.drain(99))
    assert sum(body["dedup"]["count"] if "dedup" in body else 1 for body in out) == 80


def test_a_key_keeps_its_used_bytes_through_a_dump(kernel):
    spec, chunk = TableSpec(limit=99, limit_bytes=1000), kernel.Chunk([Record(b"\x80", source=bytes(300))] * 2)
    before, after = kernel.Table(spec), kernel.Table(spec)
    before.admit(chunk, digest(1) * 2, 0, ROOMY)
    after.load(before.dump(9), 0)
    assert (list(after.admit(chunk, digest(1) * 2, 0, ROOMY)[1]), before.size_bytes) == ([KEPT, DROPPED], 0)


def some_spec(random):
    def maybe(*values, otherwise=0):
        return random.choice(values) if random.random() < 0.4 else otherwise

    paths = {
        name: maybe((b"n",), (b"x", b"y"), (b"t", b"y"), (b"r",), otherwise=None)
        for name in ("count_path", "first_path", "last_path")
    }
    spans = {name: maybe(2 * SECOND, 7 * SECOND) for name in ("window_ns", "timeout_ns", "retain_ns", "max_delay_ns")}
    mode = random.choice([{}, {}, {"summary": True}, {"interval_ns": 5 * SECOND}])
    return TableSpec(
        random.choice([1, 1, 3, 9]),
        maybe(3, 400),
        record_clock=random.random() < 0.7,
        max_count=maybe(4, 300),
        limit_bytes=maybe(3, 20),
        every=maybe(2, 3),
        **paths,
        **spans,
        **mode,
    )


def some_copies(random, count, keys, now_ns):
    origins = [Origin(b"a"), Origin(b"b", b"\x81\xa1r\x01", b"group", b"scope")]
    records = []
    for position in range(count):
        body, time_ns = msgpack.packb({"t": random.getrandbits(16)}), now_ns + random.randint(-3 * SECOND, 3 * SECOND)
        source = random.choice([b"\x92\0" + body, b"other"])
        records.append(Record(body, random.choice([time_ns, time_ns, None]), source, random.choice(origins), position))
    return records, b"".join(digest(random.randrange(keys)) for _ in range(count))


def live(kernel, spec, random, keys):
    """Yield all that a table does and says over a random life."""
    table, now_ns = kernel.Table(spec), random.choice([-20, 0, 1_709_251_190]) * SECOND
    for _ in range(12):
        now_ns += random.randint(0, 3 * SECOND)
        records, digests = some_copies(random, random.randrange(keys), keys, now_ns)
        remote_keys = {digest(random.randrange(keys)): now_ns - random.randint(0, 4) * SECOND for _ in range(3)}
        table.with_ids = random.random() < 0.5
        yield table.unknown(kernel.Chunk(records), digests, now_ns)
        yield table.admit(kernel.Chunk(records), digests, now_ns, ROOMY, random.choice([None, remote_keys]))
        yield table.open_counts(0, 1) if random.random() < 0.3 else None
        yield table.changed_counts(random.random() < 0.2)
        table.load_count(digest(random.randrange(2 * keys)), 1, now_ns)
        yield table.changed_counts(False)
        match random.randrange(12):
            case 0:
                yield table.shrink(0), table.size_bytes
            case 1:
                yield table.drain(random.randrange(keys), random.choice([100, 10**9]))
            case 3:
                yield table.forget(b"".join(digest(random.randrange(keys)) for _ in range(4)))
            case 2:
                yield table.drain(10**9), (saved := table.dump(random.randrange(keys)))
                table = random.choice([table, kernel.Table(spec)])
                table.load(saved * 2, now_ns)
            case _:
                yield table.expire(now_ns + SECOND, random.choice([1, keys]), random.choice([100, 10**9]))
        yield len(table), table.held, table.evictions, table.errors, table.next_due(), table.oldest(), table.top(3)
    yield table.drain(10**9), table.dump(2 * keys), table.size_bytes


@randomly(200)
def test_kernels_keep_tables_alike(native, random):
    spec, seed, keys = some_spec(random), random.random(), 700 if random.random() < 0.04 else 12
    ours, theirs = (live(kernel, spec, Random(seed), keys) for kernel in (native, python))
    for got, wanted in zip(ours, theirs, strict=True):
        assert plain(got) == plain(wanted), spec


def test_kernels_keep_a_large_table_alike(native):
    spec, keys = TableSpec(max_count=6000), [1 + n * n % 20_011 for n in range(20_000)]
    digests = b"".join(map(digest, keys)) + NO_DIGEST
    ours, theirs = (
        (table.admit(kernel.Chunk([Record(b"\x80")] * 20_001), digests, 0, ROOMY)[1], table.dump(9000))
        for kernel, table in ((native, native.Table(spec)), (python, python.Table(spec)))
    )
    assert ours == theirs


@randomly(60)
def test_the_result_does_not_depend_on_where_chunks_are_cut(kernel, random):
    spec, max_bytes = some_spec(random), random.choice([ROOMY, 2500])
    records, digests = some_copies(random, 80, 12, 0)

    def results(*cuts):
        table, out, verdicts = kernel.Table(spec), [], b""
        for start, stop in itertools.pairwise([0, *cuts, 80]):
            chunk, more = table.admit(kernel.Chunk(records[start:stop]), digests[start * 16 : stop * 16], 0, max_bytes)
            out, verdicts = out + chunk.records(), verdicts + more
        return out, verdicts, table.drain(10**9).records()

    assert results(*sorted(random.choices(range(80), k=6))) == results()
