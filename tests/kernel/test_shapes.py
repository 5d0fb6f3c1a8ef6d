"""The Rust kernel remembers lines by their shape, and the Python kernel splits each one. No result may show that."""

import msgpack
import pytest

from sidecar.kernel import python
from sidecar.kernel.types import CondenseSpec, Record
from sidecar.rules.condense import vocabulary
from tests.kernel.generate import plain, randomly
from tests.kernel.test_condense import PIECES, ROOM, admit, condenser, recognizer

# Each row has pieces that look alike, and that some context tells apart.
ALIKE = [
    "0 1 7 00 07 14 50 137 123 200 404 500 503 504 511 0500 1234",
    "123456 1234567 0123456 01234567 012345678 123456789 1234567890 1234567890123456 0000000000000001",
    "-1 -3 -03 -1234567 -1073741510 -0.5 0.25 3.5 1000000000.5 1.2.3 5.1.1 10.0.0.7 10.100.200.70 5xx 7xx",
    "30ms 5s 5.5s 1m30s 2KB 3k 45% 99% 3fa8 3d abcdefgh1 abcdefg1 files2 file2 Server1 Error1 dead1 deaf1",
    "E0302 I0302 X0302 E030 0x1f 0xZ1 1x1f +0x1 +1x1 fe80::1 a1:b2 31mred 31nred ORA-1 42P01",
    "09:00:01 0:01:30.5 0:00:01.5 9:1 2026-03-02 -1-2 17/06/09 0/0/-1/20/21 0/0/1/2/9000 2026-03-02T09:00:01Z",
    "/a/7 /a/8 /b/7 /a/7?x=1 /a/7:1 /a/7.b /error/7 a/7 a/7.1 a/x7.1 curl/8.1 B/1 B/x1 HTTP/1.1 HIT/503 3/3 1/3",
    f"{'c7' * 16} {'d8' * 16} {'0' * 32} {'c7' * 15} {'c7' * 8} 00-{'c7' * 16}-{'1' * 16}-01 {'e9' * 16}-{'1' * 16}",
]
FORMS = [
    "got # items",
    "status # #",
    "status=# error #",
    "code # #=1",
    "exit code #",
    "level=# grpc_code=#",
    "# errors",
    "failed #",
    "took # ms",
    "took #\tms and #\x1b[0m s",
    "elapsed=# size=# id=#",
    "at #,# on Mar #",
    "# # a line from klog",
    "<#> syslog",
    "# Internal #",
    "# Bad Gateway",
    'GET # HTTP/1.1" # # # #',
    'agent "# #" #',
    'agent "curl/8.1 (#) #" #',
    "trace_id=# ms span #",
    "#: # #=#",
    "\x1b[# x",
    "\tat a.b(#) #",
    'a\\n# "#"',
    '{"status":"#","time":"#","duration":"#","trace_id":"#"}',
]


def outcome(kernel, given):
    options = CondenseSpec(errors=1000, outliers=3, within_ns=10**9, sample_threshold=2**55, values=3)
    ours = condenser(kernel, options)
    return plain([admit(kernel, ours, given), ours.dump(), ours.drain(ROOM, ROOM)])


def filled(random, form, choices):
    first, *rest = form.split("#")
    return first + "".join(random.choice(own) + text for own, text in zip(choices, rest, strict=True))


def times(bodies, copies):
    return [Record(msgpack.packb(body), 0, position=1) for body in bodies for _ in range(copies)]


@pytest.mark.slow
@pytest.mark.parametrize("form", FORMS, ids=ascii)
def test_a_known_shape_hides_no_difference(native, form):
    """Each line comes often enough to be remembered, so it is there to be mistaken for any later one."""
    parts, pieces = form.split("#"), " ".join(ALIKE).split()
    for place in range(1, len(parts)):
        for other in ("503", "E0302") if place == 2 else ("7",):
            lines = [other.join(parts[:place]) + piece + other.join(parts[place:]) for piece in pieces]
            given = times([{"log": line} for line in lines], 4)
            assert outcome(native, given) == outcome(python, given)


@randomly(20)
def test_kernels_agree_on_lines_that_differ_only_in_their_numbers(native, random):
    words = random.choices([*PIECES, *FORMS, *"#" * 40], k=random.randrange(1, 6))
    form = "".join(word + random.choice([" ", " ", "", ":", ".", "="]) for word in words)
    choices = [random.sample(random.choice(ALIKE).split(), 3) for _ in range(form.count("#"))]
    name, values = random.choice(["status", "time", "trace_id", "error", "took"]), [0, 1, 200, 503, 0.5, "", "c7" * 16]
    values = random.sample(values, 2)
    given = times([{"log": filled(random, form, choices), name: random.choice(values)} for _ in range(100)], 2)
    assert outcome(native, given) == outcome(python, given)


def test_tenants_that_share_a_shape_share_nothing_else(kernel):
    tokenizer = kernel.Tokenizer(vocabulary.WORDS, vocabulary.STEMS, vocabulary.UNITS)
    given = times([{"log": "the order was paid " * 9, "pin": pin} for pin in (13, 11, 12, 14)], 3)

    def listed(hidden):
        ours = kernel.Condenser(CondenseSpec(values=3), tokenizer, recognizer(kernel))
        ours.hide(hidden)
        admit(kernel, ours, given)
        return [msgpack.unpackb(summary)["values"] for summary in ours.drain(ROOM, ROOM).read((b"dedup",))]

    assert [listed([]), listed([b"pin"]), listed([])] == [[["pin: 11 … 14"]], [[]], [["pin: 11 … 14"]]]
