"""Which lines the built-in masks take for repeats."""

import csv
import os
from collections import defaultdict
from pathlib import Path
from random import Random

import pytest

from sidecar.rules.normalize import masks_for
from tests.support.rules import fed

USUAL = ("timestamps", "uuids", "ips", "hex", "numbers")
EVERY = (*USUAL, "ansi", "ids", "durations", "sizes")
UUID = "6f1c2a9e-0b7d-4c3e-9a51-2d8e7f4b6c10"


def kept(masks, records, **options):
    return fed([{"type": "deduplicate", "normalize": list(masks), **options}], records)[0]


def lines(template, values):
    return [{"log": template.replace("@", value)} for value in values.split(" | ")]


@pytest.mark.parametrize(
    ("masks", "template", "values"),
    [
        ("timestamps", "I@ 09:00:01.000001 1 a.go:1] ok", "0302 | 1130 | 20261130"),
        ("timestamps", "E@ 1 a.go:1] no", "0302 09:00:01.000001 | 1130 23:59:59.999999"),
        ("timestamps", "@ E Tag: x", "03-02 09:00:01.120 | 11-30 10:00:01.000 | 26-03-02 09:00:01"),
        ("timestamps", "at @ x", "Mar 2, 2026 9:00:00 AM | Mar 2, 2026 9:00:00 PM | 25.03.2026 09:00:00 | 25-03-2026"),
        ("timestamps", "at @ x", "20260302T090001Z | 2026-03-02T09:00Z | 2026-03-02T09:00:01Z | 20260302-9:00:01"),
        ("timestamps", "at @ x", "2026-03-02 09:00:00+01 | 2026-03-02 10:01 | 02-MAR-26 9:00:00 am | 9:00:00pm"),
        ("timestamps", "at @ x", "Monday, March 2, 2026 9:00:00 AM | Friday 3 April 2026 | 2026-Apr-02 09:00:00"),
        ("timestamps", "E@ 09:00:01.000001 1 a.go:1 no", "260302 | 271130"),
        ("durations", "took @.", "5s | 5 h | 1 month | 2 years"),
        ("sizes", "wrote @", "1 MBytes | 5 kbytes"),
        ("ansi", "@", "ready | \x1b[32mready\x1b[0m | \x1b[1;38;5;196mre\x1b[mady\x1b(B | \x1b[2K\x1b[?25lready"),
        ("ansi", "@", r"ready | \u001b[32mready\u001b[0m | #033[31mready#033[0m | \033[1mready\e[0m | ^[[0mready"),
        ("ansi", "@", "ready | \x1b]0;title\x07ready | \x1b]8;;http://a/\x1b\\ready\x1b]8;;\x1b\\"),
        ("ansi ips", "from @", "10.0.0.1 | \x1b[36m10.0.0.2\x1b[0m"),
        ("uuids", "pod@.slice", f"{UUID} | aa1c2b9e-1c7d-4d3e-8b51-3d8e7f4b6caf | {UUID.replace('-', '_')}"),
        ("uuids", "k8s@", f"{UUID} | {UUID.upper()} | 00000000-0000-0000-0000-000000000000"),
        ("ids", "link veth@ up", "9f3a1c0 | c41be07 | 1234567 | abcdef12"),
        ("ids", "link cali@ up", "1a2b3c4d5e6 | ef0123abcde"),
        (
            "ids",
            "evicting cart-@",
            "7d9f8c6b5-xk2lp | 7d9f8c6b5-qwz4m | 5b6c7d8f94-bcdfg | 66b45c-24567 | 7d9f8c6b5-abc12",
        ),
        ("ids", "pod kube-proxy-@ died", "xk2lp | qwzvm | 9t7rn"),
        ("ids", "/var/log/pods/shop_backup-@_x", "29540700-xk2lp | 29540760-qwz4m"),
        ("ids", "scaled cart-@ up", "7d9f8c6b5 | 5bb6c7d8f9"),
        ("ids", "job @ done", "01HQ3K5Z8XJ7M2N4P6R8T0V1WY | 01HQ3K6A9YB3C5D7E9F1G2H4JK | 01arzndektsvrrffqgggggffav"),
        ("ids", "job @ done", "2NxUvQkLmPzRtYwBcDfGhJsAeIo | clh3am8x20000qzrmn831i7rn | 0123456789abcdef0"),
        ("ids", "charge ch_@", "3MqLiJ2eZvKYlo2C1xAbCdEf | 1Nf7kP9sXwQa4BtZ8mLpRr0y"),
        ("durations", "took @.", "850ms | 1m3.5s | 1.2s | 12µs | 12μs | 7us | 40ns | 2h45m | 3d | 1d2h | 1,250ms | 0s"),
        ("durations", "took @.", "1.2 s | 850 ms | 1 second | 5 seconds | 3 min | 1h 2m 3s | 1 minute, 5 seconds"),
        ("durations", "took @.", "5s | PT1M3.5S | 0,5s | 1.5e-05s | 20msec | 2 days | 15 milliseconds"),
        ("sizes", "wrote @/s", "512KiB | 1.5MiB | 12 kB | 3GB | 512B | 1 byte | 1,024 bytes | 256Mi | 4k | 2G | 1.2kb"),
        ("sizes", "wrote @", "512b | 0 B | 1.16 KB | 10 Mbps | 1,5 MB"),
        ("numbers", "read @ rows", "999 | 1,024 | 1,234,567.89 | 1.234,5 | 1,00,000 | -5 | +5"),
        ("numbers", "loss @", "0.5 | 1e-3 | 1E+06 | 2.5e10 | -1.2345e-03"),
        ("numbers", "@", "a,200,404,500 | a,200,4,5"),
        ("numbers", "battery_level=@", "20 | 30 | 87"),
        ("numbers", "level=@", "0.5 | 1.25 | 87 | 1234"),
        ("numbers", "pid <@> left", "11 | 14"),
        ("ips", "peer @ left", "::1 | fe80::1 | fe80:: | 2001:db8:: | ::ffff:10.0.0.1 | 10.0.0.2 | 64:ff9b::1.2.3.4"),
        ("ips", "peer @ left", "fe80::1%eth0 | fe80::2%12 | 0:0:0:0:0:ffff:10.0.0.1 | 0:0:0:0:0:0:0:1 | ::ffff:a00:1"),
        ("ips", "route @/64", "2001:db8:1:: | fd00:: | 10.0.0.0"),
        ("ips", "dial @:80", "[::1] | [2001:db8::7] | [::] | 10.0.0.1 | [fe80::1%eth0] | [::ffff:10.0.0.1] | ::"),
        ("ips", "from unknown[@]: x", "::1 | 10.0.0.1 | 2001:db8::7"),
        ("ips numbers", "dial @", "[::1]:80 | [2001:db8::7]:443"),
        (
            "hex",
            "nic @ up",
            "00-1A-2B-3C-4D-5E | AA-BB-CC-DD-EE-FF | aa:bb:cc:dd:ee:ff | 001a.2b3c.4d5e | aabb.ccdd.eeff",
        ),
        ("hex", "E@ x", "0302 | 1130"),
    ],
)
def test_lines_that_differ_only_in_what_is_masked_are_repeats(masks, template, values):
    records = lines(template, values)
    for chosen in (masks.split(), {*masks.split(), *USUAL}, EVERY):
        assert kept(chosen, records, fields=["log"]) == records[:1], chosen


@pytest.mark.parametrize(
    ("template", "values"),
    [
        ("@0302 09:00:01.000001 1 sync.go:41] pod sync done", "I | W | E | F | D | C"),
        ("@20260302 09:00:01.000001 1 sync.cc:41] done", "I | W | E | F"),
        ("@260302 09:00:01.000001 1 sync.go:41 done", "I | W | E | F"),
        ("Msg 208, Level @, State 1", "16 | 20"),
        ("level:   @ x", "3 | 6"),
        ("CEF:0|Acme|Gate|1.0|100|worm stopped|@|src=10.0.0.1", "3 | 10"),
        ("SEV@ opened", "0 | 1 | 3"),
        ("[@0302 09:00:01.000001] x", "I | E | F"),
        ("a.py:1:1: @501 x", "E | F | W"),
        ("03-02 09:00:01.120  1702  2395 @ Tag: x", "V | D | I | W | E | F"),
        ("<@>Mar  2 09:00:00 host app: x", "3 | 11 | 14 | 134"),
        ("<@>1 2026-03-02T09:00:00Z host app - - - x", "11 | 14"),
        ("2026-03-02T09:00:00Z stdout F <@>started", "3 | 6"),
        ("@,339,5140900,-;usb 1-1: reset", "3 | 6"),
        ('{"level":@,"msg":"x"}', '30 | 50 | "30" | "50" | 400'),
        (r"{\"severity_number\": @}", "9 | 17"),
        ("msg=x level=@", "-4 | 0 | 4 | 8"),
        ("log.level=@ PRIORITY=6", "3 | 6"),
        ("Error: 18456, Severity: @.", "14 | 20"),
        ("<Level>@</Level>", "2 | 4"),
        ("%LINK-@-UPDOWN: Interface Gi0/1", "3 | 5"),
        ("%ASA-@-106023: x", "2 | 4"),
        ("%@|1772442000.120|FAIL|x", "3 | 7"),
        ("@ x", "ERROR | ERROR2 | ERROR4 | DEBUG1 | DEBUG5"),
        ("evicting @-7d9f8c6b5-xk2lp", "cart | bank"),
        ("port web-@ up", "https | httpd | grpcs | admin | nginx | redis"),
        ("job-20260302-@", "start | error | part1 | disk1"),
        ("tar -@", "xvzfp | czvfp"),
        ("@9f3a1c0 up", "veth | tap"),
        (f"@{UUID}", "pod | node | task"),
        ("threw @", "Log4j2LoggingSystem | Http2ConnectionError | X509CertificateExpired | 404NotFoundException"),
        ("saw @", "InterfaceAdded | InterfaceDead | Interfaceadded"),
        ("in Pool<T>::@", "add | dec | a1"),
        ("in ::@()", "add | dec"),
        ("in @::~Pool", "db | ac"),
        ("limit @", "5s | 5MB | 5 rows | 5 max"),
    ],
)
def test_lines_that_say_different_things_are_all_kept(template, values):
    records = lines(template, values)
    for chosen in (["hex"], ["numbers"], ["ids"], USUAL, EVERY):
        assert kept(chosen, records, fields=["log"]) == records, chosen


@pytest.mark.parametrize("name", ["PRIORITY", "level", "log.level", "SeverityNumber"])
def test_a_severity_in_a_field_of_its_own_is_not_masked(name):
    records = [{"in": {name: level, "pid": pid}} for level, pid in (("3", "1"), ("6", "2"), ("6", "3"))]
    assert kept(EVERY, records) == kept(EVERY, records, fields=[f'in["{name}"]', "in.pid"]) == records[:2]


def test_a_uuid_takes_no_letter_of_its_prefix():
    records = lines(f"@{UUID}", "nodeA | nodeB")
    assert kept(EVERY, records) == records


def test_other_masks_apply_to_a_severity_that_is_a_word():
    assert kept(["case", "numbers"], [{"level": "ERROR"}, {"level": "error"}]) == [{"level": "ERROR"}]


def test_random_ids_of_a_known_form_are_all_repeats():
    random = Random(0)

    def some(alphabet, length):
        return "".join(random.choices(alphabet, k=length))

    def line():
        pod = f"cart-{some('456789bcdf', random.randint(8, 10))}-{some('bcdfghjklmnpqrstvwxz2456789', 5)}"
        uuid = "-".join(some("0123456789abcdef", length) for length in (8, 4, 4, 4, 12))
        ulid = "01" + some("0123456789ABCDEFGHJKMNPQRSTVWXYZ", 24)
        return f"{pod} req-{uuid} pod{uuid} {ulid} cali{some('0123456789abcdef', 11)}"

    assert len(kept(EVERY, [{"log": line()} for _ in range(2000)])) == 1


@pytest.mark.skipif("LOGHUB" not in os.environ, reason="LOGHUB does not name a copy of loghub")
def test_all_masks_merge_no_more_kinds_of_event_than_the_usual_ones_on_loghub():
    samples = sorted(Path(os.environ["LOGHUB"]).glob("*/*_2k.log_structured.csv"))
    assert samples
    for sample in samples:
        rows = list(csv.DictReader(sample.read_text().splitlines()))
        merged = []
        for masks in (masks_for(USUAL), masks_for(EVERY)):
            kinds = defaultdict(set)
            for row in rows:
                kinds[masks.apply(row["Content"].encode())].add(row["EventId"])
            merged.append({frozenset(each) for each in kinds.values() if len(each) > 1})
        assert merged[1] <= merged[0], sample.name
