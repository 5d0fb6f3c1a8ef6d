"""Both kernels condense the same input in the same way, however it is chunked."""

import functools
import itertools

import msgpack
import pytest

from sidecar.chunk import OURS
from sidecar.kernel import python
from sidecar.kernel.types import ALL_ERRORS, CondenseSpec, Origin, Record
from sidecar.rules import events
from sidecar.rules.condense import vocabulary
from tests.kernel.generate import SECOND, mapping, plain, randomly
from tests.support.traces import ALL_TRACES, LINES

ROOM, MS = 1 << 30, 10**6
WORDS = r"""
    alice bob carol dave erin frank user from to failed ok not up error status code level GET HTTP/1.1 Mar ms KB
    0 1 7 200 404 503 137 -3 0.25 0x1f 3/3 0/3 eth0 10.0.0.7 fe80::1 09:00:01 2026-03-02 E0302 <11> /a/b /a/7?x=1 a.b
    curl/8.1 Größe 日本 linkDown time id msg = = : " " ' ( ) [ ] { } , . .. \n \t \" \ at
    2xx 5.1.1 -1073741510 %ASA-2-1 100% 0/1200 eth3_down k8s.pod.uid returned rows class bytes main.run
    HIT/503 ERROR INFO E [error] exit took 30ms 1m30s 5.5s 0.00 007 秒 ， 。 ： код0 Иван Петров
    0/0/-1/20/21 0:01:30.5 elapsed grpc_code 14 Internal ERROR/a a.ERROR E! s priority PRI 50 0.1234567890123456789s
    Ann Lee Duration 12345678901 user order
"""
PIECES = [*WORDS.split(), "\n", "\t", "\n\t", "\x1b[31m", "\x1b", "\r"]
PIECES += [f"trace_id={'c7' * 16}", "TraceID: 12-3", "5a" * 16, f"00-{'c7' * 16}-{'1' * 16}-01", "traceId"]
FIELDS = [
    "trace_id",
    "log",
    "message",
    "msg",
    "level",
    "status",
    "error",
    "time",
    "host",
    "ms",
    "user",
    "severity_number",
    "",
]
FIELDS += ["source", "k8s.pod.name", "risk_level"]


def sentence(random):
    return [random.choice(PIECES) + random.choice([" ", " ", ""]) for _ in range(random.randrange(12))]


def bodies(random):
    """Records that resemble each other, with stack traces and records of any shape among them."""
    sentences = [sentence(random) for _ in range(3)]
    fields = random.sample(FIELDS, random.randrange(3))
    while True:
        if (draw := random.random()) < 0.04:
            yield mapping(random)
        elif draw < 0.05:
            deep = {"a": [{"b": {"c": {random.choice(FIELDS): "".join(sentence(random))}}}]}
            yield from (msgpack.packb({"log": text, "data": deep}) for text in ("failed", "", " ", ""))
        elif draw < 0.08:
            lines, pids = random.choice(list(ALL_TRACES.values())).split("\n")[:12], random.choice([0, 2, 40])
            for line in lines * random.choice([1, 4]):
                prefix = f"Jan 15 08:00:00 box app[{random.randrange(pids)}]: " if pids else ""
                yield msgpack.packb({"log": prefix + line, "_p": "P" if random.random() < 0.03 else "F"})
        elif draw < 0.1:
            start = random.randrange(4) * 7
            yield from (msgpack.packb({"log": line}) for line in LINES[start : start + 9])
        else:
            words = list(random.choice(sentences))
            words.insert(len(words) // 2, random.choice(PIECES[: random.choice([2, 6, 99])]) + " ")
            text = random.choice(["%s"] * 5 + ['{"msg":"%s","level":50}']) % "".join(words)
            more = {
                name: random.choice(
                    [1, 1, 1, 50, 0.5, None, True, "a", "c7" * 16, "a/" + "1F" * 8, ["a", 2], {"file": 1, "level": 2}]
                )
                for name in fields
            }
            yield msgpack.packb({"log": text} | more)


def source(random, body):
    """A few are Fluent entries with metadata, or only start as one does."""
    if random.random() < 0.9:
        return body
    otlp = random.choice([7, {"severity_number": random.choice([9, 17]), "trace_id": b"\xc7" * random.choice([3, 16])}])
    return (b"\x92\x92\xd7\0" + bytes(8) + msgpack.packb({"otlp": otlp}) + body)[: random.choice([5, 15, None, None])]


def records(random):
    times = itertools.accumulate(random.choice([0, 1, 10**6, 10**8, SECOND, -SECOND]) for _ in range(300))
    rows = enumerate(zip(bodies(random), times, strict=False))
    return [
        Record(body, time, source(random, body), Origin(b"ab"[: random.random() < 0.1]), place)
        for place, (body, time) in rows
    ]


def spec(random):
    return CondenseSpec(
        fields=random.choice([(), (), ((b"log",), (b"user",))]),
        part_marks=(((b"_p",), b"\xa1P", 60),),
        slots=random.choice([16, 65536]),
        window_ns=2 * SECOND,
        max_window_ns=random.choice([2, 20]) * SECOND,
        idle_ns=SECOND,
        record_clock=random.random() < 0.7,
        errors=random.choice([0, 0, 3, ALL_ERRORS]),
        outliers=random.choice([0, 3]),
        source_names=((b"host",),),
        within_ns=random.choice([0, 2, 2]) * SECOND,
        sample_threshold=random.choice([2**55, 2**56]),
        trace_names=random.choice([(), (b"user",)]),
        values=random.choice([0, 2]),
        summary=random.random() < 0.9,
        max_count=random.choice([0, 0, 3]),
    )


@functools.cache
def recognizer(kernel):
    return kernel.Recognizer(*events.condense_table())


def condenser(kernel, options):
    tokenizer = kernel.Tokenizer(vocabulary.WORDS, vocabulary.STEMS, vocabulary.UNITS)
    return kernel.Condenser(options, tokenizer, recognizer(kernel))


def admit(kernel, condenser, part, now_ns=0, max_bytes=ROOM):
    chunk = kernel.Chunk(part)
    return condenser.admit(chunk, chunk, b"", bytes(record.position % 50 > 0 for record in part), now_ns, max_bytes)


def counts(chunk):
    """Each record that left, with the summary that it carries."""
    summaries = [value and msgpack.unpackb(value) for value in chunk.read((b"dedup",))]
    return [(record.body, summary) for record, summary in zip(chunk.records(), summaries, strict=True)]


@randomly(60)
def test_kernels_agree(native, random):
    options, given = spec(random), records(random)

    def play(kernel):
        ours = condenser(kernel, options)
        for step, start in enumerate(range(0, len(given), 50)):
            yield admit(kernel, ours, given[start : start + 50], step * SECOND)
            yield ours.expire(step * SECOND + 1, 5, ROOM), ours.next_due(), ours.top(3)
            yield ours.changed_counts(step % 7 == 6), ours.open_counts(step % 2, 2) if step % 3 == 2 else None
            yield len(ours), ours.held, ours.errors, ours.evictions, ours.take_tallies()
        yield ours.drain(ROOM, ROOM), ours.dump()
        (restarted := condenser(kernel, options)).load(ours.dump())
        yield admit(kernel, restarted, given[:50])

    for ours, theirs in zip(play(native), play(python), strict=True):
        assert plain(ours) == plain(theirs)


@randomly(6)
def test_kernels_agree_on_outliers_and_on_frequent_and_rare_values(native, random):
    def body(number):
        route, user = int(random.paretovariate(0.7)), random.randrange(random.choice([3, 700]))
        took = random.lognormvariate(3, 1) * (30 if 900 < number < 1100 else 1)
        text = f"GET /{'abcdefghij'[route % 10]}{'x' * (route // 10 % 30)} for 10.0.0.{user} took {took:.1f} ms"
        return msgpack.packb({"log": text, "left": random.choice([0, -1] + [5] * 200), "usage": f"{number % 99}%"})

    given = [Record(body(n), n * SECOND // 5, position=1) for n in range(1500)]

    def play(kernel):
        ours = condenser(kernel, CondenseSpec(outliers=20))
        results = [admit(kernel, ours, given), ours.dump(), ours.forget(kernel.Chunk(given[-9:]), b"")]
        (restarted := condenser(kernel, CondenseSpec())).load(ours.dump())
        return plain([*results, ours.drain(ROOM, ROOM), admit(kernel, restarted, given[800:1000])])

    assert play(native) == play(python)


@randomly(20)
def test_chunking_changes_nothing(kernel, random):
    options, given = spec(random), records(random)

    def play(size):
        ours = condenser(kernel, options)
        parts = [admit(kernel, ours, given[start : start + size])[0] for start in range(0, len(given), size)]
        return [each for part in [*parts, ours.drain(ROOM, ROOM)] for each in counts(part)]

    assert play(len(given)) == play(random.randint(1, 20))


@randomly(30)
def test_counts_add_up_within_any_budget(kernel, random):
    ours, given, out = condenser(kernel, spec(random)._replace(summary=True)), records(random), []
    for step, start in enumerate(range(0, len(given), 50)):
        budget = random.choice([0, 3_000, 30_000, ROOM])
        out += counts(admit(kernel, ours, given[start : start + 50], step * SECOND, budget)[0])
        assert ours.size_bytes <= budget
        out += counts(ours.expire(step * SECOND, ROOM, ROOM))
    out += counts(ours.shrink(0))
    assert (ours.size_bytes, ours.held) == (0, 0)
    assert sum(summary["count"] if summary else 1 for _, summary in out) == len(given)


@pytest.mark.parametrize("record_clock", [True, False])
def test_the_summary_of_a_trace_spans_all_its_lines(kernel, record_clock):
    options = CondenseSpec(idle_ns=SECOND, record_clock=record_clock, errors=0, values=0)
    ours, lines = (
        condenser(kernel, options),
        ["java.io.IOException: closed", "\tat a.B.c(B.java:1)", "\tat a.B.d(B.java:2)"],
    )
    for event in range(1, 9):
        for line, offset_ns, arrival_ns in zip(lines, (0, 7 * MS, -3 * MS), (0, MS, 2 * MS), strict=True):
            record = Record(msgpack.packb({"log": line}), event * SECOND + offset_ns, position=1)
            admit(kernel, ours, [record], event * SECOND + arrival_ns)
    span = [f"1970-01-01T00:00:{time}Z" for time in (("01.997", "08.007") if record_clock else ("02.000", "08.002"))]
    found = [[each["count"], each["first"], each["last"]] for _, each in counts(ours.drain(ROOM, ROOM))]
    assert found == [[7, *span], [14, *span]]


def test_it_says_which_records_continue_an_event(kernel):
    lines = ["ready", "java.io.IOException: closed", "\tat a.B.c(B.java:1)", "\tat a.B.d(B.java:2)", "ready"]
    given = [Record(msgpack.packb({"log": line}), 0, position=1) for line in lines]
    assert admit(kernel, condenser(kernel, CondenseSpec()), given)[4] == bytes([0, 0, 1, 1, 0])


def learned(kernel, given):
    """What a kernel makes of these records. Each comes three times, so that some are counted."""
    ours = condenser(kernel, CondenseSpec(errors=1))
    entries = b"".join(b"\x92\x01" + body for body in given * 3)
    chunk = kernel.read_entries(entries, 0, None, b"tag", OURS)[0]
    return plain((ours.admit(chunk, chunk, b"", b"\1" * len(chunk), 0, ROOM), ours.drain(ROOM, ROOM), ours.dump()))


# Where these pieces end, and what they are, depends on the bytes around them.
EDGES = r"""
    a.b a..b a. .a 1:2 1:a 1:2:3Z 1-2-3 fe80::1:a ab:cd:x a\b a\nb a\"b /a/1.: k8s_1 job1failed 1abcd2 é1 5% k=v \
"""
ODD = ['"curl/8.1 (a) B/1:2', '"curl/8.1 (\0)', "a\0b", "a" * 70 + "1", "1:" * 70 + "1", "ab:" * 50 + "c"]


@pytest.mark.parametrize("piece", EDGES.split() + ODD, ids=lambda piece: ascii(piece[:20]))
def test_kernels_agree_wherever_a_piece_stands(native, piece):
    lines = [
        fill * before + piece + end for fill in " x" for before in (0, 1, 11, 12, 13, 250, 255) for end in ("", " 7")
    ]
    given = [msgpack.packb({"log": line}) for line in lines]
    assert learned(native, given) == learned(python, given)


@randomly(20)
def test_kernels_agree_on_long_lines_and_similar_names(native, random):
    def body():
        text = "".join(random.choices(PIECES + EDGES.split() + [" "] * 20, k=random.randrange(80)))
        names = random.sample([start + end for start in ("", "a" * 14, "a" * 15) for end in ("", "\0", "a", "ab")], 4)
        return msgpack.packb({"log": text} | {name: random.choice(PIECES) for name in names})

    given = [body() for _ in range(20)]
    assert learned(native, given) == learned(python, given)


def test_a_summary_lists_text_that_is_not_utf8(kernel):
    ours = condenser(kernel, CondenseSpec(values=2))
    lines = [b"the request was served for shop %d\xa0\xc2 " % number + b"=" * 400 for number in (6, 7, 7, 8, 9, 9)]
    admit(kernel, ours, [Record(msgpack.packb({"log": line}, use_bin_type=False), 0, position=1) for line in lines])
    [(_, summary)] = counts(ours.drain(ROOM, ROOM))
    assert (summary["count"], summary["values"]) == (5, ["shop: 7\ufffd\ufffd 9\ufffd\ufffd …"])


@pytest.mark.parametrize("name", ["_p", "attributes.logtag", "a.b", "k" * 40])
def test_a_part_is_known_in_a_record_whose_keys_were_noted(kernel, name):
    marks = ((tuple(name.encode().split(b".")), b"\xa1P", 0),)
    bodies = [{"log": "head", name: "P"}, {"log": "tail"}, {"log": "next"}]
    chunk = kernel.read_entries(b"".join(msgpack.packb([1, body]) for body in bodies), 0, None, b"", OURS)[0]
    ours = condenser(kernel, CondenseSpec(part_marks=marks))
    assert ours.admit(chunk, chunk, b"", b"\1" * 3, 0, ROOM)[4] == bytes([0, 1, 0])


def test_long_fields_that_name_sources_keep_them_apart(kernel):
    pods = [{"pod_name": "p" * 99 + name} for name in "aaba"] * 2
    given = [
        Record(msgpack.packb({"log": "ready", "kubernetes": pod}), 0, origin=Origin(tag), position=1)
        for pod, tag in zip(pods, [b"x"] * 4 + [b"y"] * 4, strict=True)
    ]
    assert admit(kernel, condenser(kernel, CondenseSpec()), given)[1] == bytes([0, 1, 0, 1] * 2)


@pytest.mark.parametrize("count", [8191, 8192])
@pytest.mark.parametrize("form", ["words", "keys"])
def test_a_record_with_too_many_tokens_is_unreadable(kernel, form, count):
    body = {"log": "a " * count} if form == "words" else {f"k{n}": [] for n in range(count + 1)}
    ours = condenser(kernel, CondenseSpec())
    admit(kernel, ours, [Record(msgpack.packb(body), 0, position=1)])
    assert ours.errors == (count == 8192)


def test_kernels_agree_in_every_state_of_the_recognizer(native):
    states = range(len(events.condense_table()[0]))
    ours, theirs = (
        [recognizer(kernel).step(state, line.encode()) for state in states for line in LINES]
        for kernel in (native, python)
    )
    assert ours == theirs
