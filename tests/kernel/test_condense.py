"""Both kernels condense the same input in the same way, however it is chunked."""

import itertools

import msgpack
import pytest

from sidecar.kernel import python
from sidecar.kernel.types import CondenseSpec, Origin, Record
from sidecar.rules.condense import vocabulary
from tests.kernel.generate import SECOND, mapping, plain, randomly
from tests.support.traces import LINES

ROOM = 1 << 30
WORDS = r"""
    alice bob carol dave erin frank user from to failed ok not up error status code level GET HTTP/1.1 Mar ms KB
    0 1 7 200 404 503 137 -3 0.25 0x1f 3/3 0/3 eth0 10.0.0.7 fe80::1 09:00:01 2026-03-02 E0302 <11> /a/b /a/7?x=1 a.b
    curl/8.1 Größe 日本 linkDown time id msg = = : " " ' ( ) [ ] { } , . .. \n \t \" \ at
    2xx 5.1.1 -1073741510 %ASA-2-1 100% 0/1200 eth3_down k8s.pod.uid returned rows class bytes main.run
"""
PIECES = [*WORDS.split(), "\n", "\t", "\n\t", "\x1b[31m", "\x1b", "\r"]
FIELDS = ["log", "message", "msg", "level", "status", "error", "time", "host", "ms", "user", "severity_number", ""]
FIELDS += ["source", "k8s.pod.name"]


def sentence(random):
    return [random.choice(PIECES) + random.choice([" ", " ", ""]) for _ in range(random.randrange(12))]


def bodies(random):
    """Records that resemble each other, with stack traces and records of any shape among them."""
    sentences = [sentence(random) for _ in range(3)]
    fields = random.sample(FIELDS, random.randrange(3))
    while True:
        if (draw := random.random()) < 0.05:
            yield mapping(random)
        elif draw < 0.1:
            start = random.randrange(4) * 7
            yield from (msgpack.packb({"log": line}) for line in LINES[start : start + 9])
        else:
            words = list(random.choice(sentences))
            words.insert(len(words) // 2, random.choice(PIECES[: random.choice([2, 6, 99])]) + " ")
            text = random.choice(["%s"] * 5 + ['{"msg":"%s","level":50}']) % "".join(words)
            more = {
                name: random.choice([1, 1, 1, 50, 0.5, None, True, "a", ["a", 2], {"file": 1, "level": 2}])
                for name in fields
            }
            yield msgpack.packb({"log": text} | more)


def records(random):
    times = itertools.accumulate(random.choice([0, 1, 10**6, 10**8, SECOND, -SECOND]) for _ in range(300))
    rows = enumerate(zip(bodies(random), times, strict=False))
    return [Record(body, time, body, Origin(b"ab"[: random.random() < 0.1]), place) for place, (body, time) in rows]


def spec(random):
    return CondenseSpec(
        fields=random.choice([(), (), ((b"log",), (b"user",))]),
        slots=random.choice([16, 65536]),
        window_ns=2 * SECOND,
        max_window_ns=random.choice([2, 20]) * SECOND,
        idle_ns=SECOND,
        record_clock=random.random() < 0.7,
        pass_errors=random.random() < 0.2,
        values=random.choice([0, 2]),
        summary=random.random() < 0.9,
        max_count=random.choice([0, 0, 3]),
    )


def condenser(kernel, options):
    return kernel.Condenser(options, kernel.Tokenizer(vocabulary.WORDS, vocabulary.STEMS))


def admit(kernel, condenser, part, now_ns=0, max_bytes=ROOM):
    chunk = kernel.Chunk(part)
    return condenser.admit(chunk, chunk, b"", bytes(record.position % 50 > 0 for record in part), now_ns, max_bytes)


def counts(released):
    """Each record that left, with the summary that it carries."""
    chunk, summaries = released
    by_place = {summary.place: summary[1:] for summary in summaries}
    return [(record.body, by_place.get(place)) for place, record in enumerate(chunk.records())]


@randomly(60)
def test_kernels_agree(native, random):
    options, given = spec(random), records(random)

    def play(kernel):
        ours = condenser(kernel, options)
        for step, start in enumerate(range(0, len(given), 50)):
            yield admit(kernel, ours, given[start : start + 50], step * SECOND)
            yield ours.expire(step * SECOND + 1, 5, ROOM), ours.next_due(), ours.top(3), ours.open_counts(step % 2, 2)
            yield len(ours), ours.held, ours.errors, ours.evictions
        yield ours.drain(ROOM, ROOM), ours.dump()
        (restarted := condenser(kernel, options)).load(ours.dump())
        yield admit(kernel, restarted, given[:50])

    for ours, theirs in zip(play(native), play(python), strict=True):
        assert plain(ours) == plain(theirs)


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
    assert sum(summary[0] if summary else 1 for _, summary in out) == len(given)


@pytest.mark.parametrize("record_clock", [True, False])
def test_the_summary_of_a_trace_spans_all_its_lines(kernel, record_clock):
    options = CondenseSpec((), 65536, 60 * SECOND, 60 * SECOND, SECOND, record_clock, False, 0, True, 0)
    ours, lines = (
        condenser(kernel, options),
        ["java.io.IOException: closed", "\tat a.B.c(B.java:1)", "\tat a.B.d(B.java:2)"],
    )
    for event in range(1, 9):
        for line, offset_ns, arrival_ns in zip(lines, (0, 7, -3), (0, 1, 2), strict=True):
            record = Record(msgpack.packb({"log": line}), event * SECOND + offset_ns, position=1)
            admit(kernel, ours, [record], event * SECOND + arrival_ns)
    span = (2 * SECOND - 3, 8 * SECOND + 7) if record_clock else (2 * SECOND, 8 * SECOND + 2)
    assert [summary[1:4] for summary in ours.drain(ROOM, ROOM)[1]] == [(7, *span)] * 3
