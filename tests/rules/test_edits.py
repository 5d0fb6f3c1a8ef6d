"""`copy`, `remove`, `fingerprint`, and the conditions that every rule takes."""

import hashlib
import json
import uuid

import msgpack
import pytest

from sidecar.chunk import Chunk, Origin, Record, pack
from sidecar.rules.fingerprint import Fingerprint
from tests.support.rules import exactly, fed, sidecar

RECORDS = [{"a": 1}, {"a": 1.0}, {"a": "1"}, {"a": True}, {"a": None}, {}, {"a": "error 1", "b": 2}]
A_IS_ONE, HAS_B = {"field": "a", "equals": 1}, {"field": "b", "exists": True}


@pytest.mark.parametrize(
    ("options", "chosen"),
    [
        ({"when": A_IS_ONE}, [0, 1]),
        ({"unless": A_IS_ONE}, [2, 3, 4, 5, 6]),
        ({"when": {"field": "a", "equals": None}}, [4]),
        ({"when": {"field": "a", "in": ["1", True]}}, [2, 3]),
        ({"when": {"field": "a", "in": []}}, []),
        ({"when": {"field": "a", "exists": False}}, [5]),
        ({"when": {"field": "a", "matches": "1$"}}, [2, 6]),
        ({"when": {"any": [A_IS_ONE, HAS_B]}}, [0, 1, 6]),
        ({"when": {"all": [{"field": "a", "matches": "1"}, HAS_B]}}, [6]),
        ({"when": {"field": "a", "matches": "1"}, "unless": HAS_B}, [2]),
    ],
    ids=str,
)
def test_conditions_choose_records_and_keep_their_order(options, chosen):
    out, _ = fed([{"type": "copy", "from": "$TAG", "to": "seen", **options}], RECORDS)
    assert exactly(out) == exactly([{**r, "seen": ""} if i in chosen else r for i, r in enumerate(RECORDS)])


def test_copy_overwrites_makes_its_way_and_leaves_a_record_without_the_source():
    out, stats = fed(
        [{"type": "copy", "from": "a[1]", "to": "b.c"}], [{"a": [0, None]}, {"a": [0, 1], "b": {"c": 5}}, {}]
    )
    assert (out, stats.errors) == ([{"a": [0, None], "b": {"c": None}}, {"a": [0, 1], "b": {"c": 1}}, {}], 0)


def test_remove_takes_its_paths_in_order():
    rule = {"type": "remove", "fields": ["a[0]", "a[0]", 'b["x.y"]', "absent.c"]}
    assert fed([rule], [{"a": [1, 2, 3], "b": {"x.y": 1, "x": 2}}])[0] == [{"a": [3], "b": {"x": 2}}]


@pytest.mark.parametrize("secret", ["pin{}", r"a\n{}", 0, {"token": ["x\n", "t{}"]}], ids=str)
def test_remove_takes_a_fields_examples_out_of_a_summary(secret):
    def record(n):
        value = json.loads(json.dumps(secret).replace("{}", str(7700 + n % 3))) or 7700 + n % 3
        return {"log": f"payment accepted after {1 + n % 2} ms " + "=" * 200, "secret": value}

    rules, records = [{"type": "condense"}, {"type": "remove", "fields": ["secret"]}], list(map(record, range(9)))
    assert "7702" in str(fed(rules[:1], records)[0][-1]["dedup"]["values"])
    assert fed(rules, records)[0][-1]["dedup"]["values"] == ["after: 1 ms … 2 ms"]


def test_a_fingerprint_is_sha256_and_concatenates_several_fields():
    (one,), _ = fed([{"type": "fingerprint", "fields": ["a"]}], [{"a": "x"}])
    (two,), _ = fed([{"type": "fingerprint", "fields": ["b", "a"]}], [{"a": "x", "b": 2}])
    assert one["fingerprint"] == hashlib.sha256(b"x").hexdigest()
    assert two["fingerprint"] == hashlib.sha256(b"|a|x|b|2|").hexdigest()


def test_a_normalized_fingerprint_is_shared_by_near_duplicates():
    logs = ["retry 1", "retry 22", "stop 1"]
    out, _ = fed([{"type": "fingerprint", "fields": "log", "normalize": "numbers"}], [{"log": log} for log in logs])
    assert [record["log"] for record in out] == logs
    assert out[0]["fingerprint"] == out[1]["fingerprint"] != out[2]["fingerprint"]


LINES = [
    "E0302 09:00:01.000001 1 sync.go:41] pod sync done",
    "<11>Mar 2, 2026 9:00:00 PM level=3 The \x1b[32mready\x1b[0m",
    "pod6f1c2a9e-0b7d-4c3e-9a51-2d8e7f4b6c10 6f1c2a9e-0b7d-4c3e-9a51-2d8e7f4b6c10",
    "read 1,024 rows, loss 1e-3 +5 -1.5 in 850ms",
    "dial [::1]:80 fe80::1%eth0 10.0.0.1 00-1A-2B-3C-4D-5E 00:1a:2b:3c:4d:5e",
    "cart-7d9f8c6b5-xk2lp veth9f3a1c0 01HQ3K5Z8XJ7M2N4P6R8T0V1WY 512KiB",
]


def fingerprints(records, **options):
    return [record.get("fingerprint") for record in fed([{"type": "fingerprint", **options}], records)[0]]


@pytest.mark.parametrize("odd", [{}, {"odd": b"x"}], ids=["in the kernel", "in the rule"])
@pytest.mark.parametrize("names", [[], ["log"], ["log", "odd"], ["in"], ["in.level"], ["in.level", "odd"]], ids=str)
def test_a_masked_fingerprint_keeps_severities_apart(names, odd):
    def record(level, pid):
        return {"log": f"<{level}>job {pid} ended", "in": {"level": level, "pid": pid}, **odd}

    records = [record("11", "1"), record("11", "2"), record("14", "1")]
    first, repeat, other = fingerprints(records, fields=names, normalize="numbers")
    assert first == repeat != other
    first, other = fingerprints([{"level": level, **odd} for level in "36"], normalize="numbers")
    assert first != other


@pytest.mark.parametrize("odd", [{}, {"odd": b"x"}], ids=["in the kernel", "in the rule"])
def test_a_fingerprint_of_a_whole_record_does_not_mask_its_resource(odd):
    origins = [Origin(context=pack({"resource": {"pod": pod}})) for pod in ("web-1", "web-2")]
    chunk = Chunk([Record(pack({"body": "up", **odd}), origin=origin) for origin in origins])
    first, other = Fingerprint(normalize=("numbers",)).edit(chunk).chunk.read((b"fingerprint",))
    assert first != other


@pytest.mark.parametrize("names", [["a.b"], ["a.b", "c"]], ids=str)
@pytest.mark.parametrize("values", [[1, 2], [b"1", b"2"], [[1], [2]]], ids=str)
def test_a_flat_key_gets_the_fingerprint_of_the_nested_field(names, values):
    flat = fingerprints([{"a.b": value} for value in values], fields=names)
    assert flat == fingerprints([{"a": {"b": value}} for value in values], fields=names)
    assert flat[0] != flat[1]


def test_the_masked_text_of_a_fingerprint_stays_the_same():
    """Users store these digests as ids."""
    masks = ["timestamps", "uuids", "ips", "hex", "numbers", "ansi", "ids", "durations", "sizes"]
    masked = [
        b"E\xfc \xf8 sync.go:\xf8] pod sync done",
        b"<11>\xfc level=3 The ready",
        b"pod\xfa \xfa",
        b"read \xf8 rows, loss \xf8 \xf8 \xf8 in \xfd",
        b"dial \xfb:\xf8 \xfb \xfb \xf8 \xf8",
        b"cart-\xf8 veth\xf8 \xf8 \xfe",
    ]
    digests = fingerprints([{"log": line} for line in LINES], fields="log", normalize=masks)
    assert digests == [hashlib.sha256(text).hexdigest() for text in masked]


def test_a_fingerprint_leaves_out_what_it_ignores_and_the_record_keeps_it():
    records = [{"m": "x", "ts": 1, "k8s": {"pod": "a", "ns": "n"}}, {"m": "x", "k8s.pod": "b", "k8s": {"ns": "n"}}]
    out, _ = fed([{"type": "fingerprint", "ignore": ["ts", "k8s.pod"]}], records)
    assert out == [{**record, "fingerprint": hashlib.sha256(b"|k8s|ns|n|m|x|").hexdigest()} for record in records]


def test_records_with_unusual_values_get_their_fingerprints_among_the_others():
    values = ["x", b"x", 1.5, float("inf"), {1: "x"}, msgpack.Timestamp(0), [1, None, True]]
    texts = [b"x", b"x", b"1.5", b"inf", b"1|x", b"1970-01-01T00:00:00.000Z", b"1||true"]
    digests = fingerprints([{"v": value, "ts": 1} for value in values], ignore="ts")
    assert digests == [hashlib.sha256(b"|v|%b|" % text).hexdigest() for text in texts]


@pytest.mark.parametrize("options", [{"fields": ["a"]}, {"fields": ["a", "b"]}, {"fields": "a", "concatenate": True}])
def test_a_record_with_none_of_a_fingerprints_fields_gets_no_digest_and_is_counted(options):
    out, stats = fed([{"type": "fingerprint", **options}], [{"a": None}, {"c": 1}])
    assert ("fingerprint" in out[0], out[1], stats.missing) == (True, {"c": 1}, 1)


@pytest.mark.parametrize("names", ["mesage", "[mesage, hots]"])
def test_a_fingerprint_of_a_mistyped_field_gets_a_warning_that_names_it(tmp_path, names):
    (tmp_path / "c.yaml").write_text(f"tenants: {{t: {{rules: [{{type: fingerprint, fields: {names}}}]}}}}")
    status, _, errors = sidecar("run", "-c", tmp_path / "c.yaml", stdin=b'{"message": 1}\n{"message": 2}\n')
    assert (status, 'the field mesage of "fields" is never present' in errors) == (0, True)


def test_the_uuid_method_gives_each_record_its_own():
    out, _ = fed([{"type": "fingerprint", "method": "uuid"}], [{"a": 1}] * 2)
    first, second = (uuid.UUID(record["fingerprint"]) for record in out)
    assert first != second and first.version == 4
