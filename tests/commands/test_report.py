"""`sidecar report`, against real servers and a real Prometheus."""

import base64
import contextlib
import csv
import http.server
import io
import json
import subprocess
import threading
import urllib.parse
import urllib.request
from decimal import Decimal

import pytest

from sidecar.server.savings import Savings
from sidecar.server.status_schema import NameReport, Repeat
from tests.support.process import request, stub_for
from tests.support.programs import eventually, free_port, require
from tests.support.rules import sidecar
from tests.support.server import local

DIRECT = {"no_proxy": "127.0.0.1"}
HOUR, DAY, END = 3600, 86_400, 1_700_000_000
BEGIN = END - 30 * DAY


def config():
    return {"tenant_from": "team", "tenants": {"default": {"rules": [{"type": "deduplicate", "summary": True}]}}}


def send(server, team, count, log="disk full"):
    stub_for(server).Process(request([{"team": team, "log": log}] * count))


def report(*arguments, env=None):
    status, out, err = sidecar("report", *arguments, env=DIRECT | (env or {}))
    assert (status, err) == (0, "")
    return out


def received(*arguments):
    found = json.loads(report(*arguments, "--format", "json"))["tenants"]
    assert all(each["bytes_in"] >= each["records_in"] for each in found)
    return {each["tenant"]: each["records_in"] for each in found}


def test_a_servers_report_has_each_name_with_its_money_and_patterns(serve):
    server = serve(config())
    address = "--address", server.address("admin")
    assert report(*address).splitlines()[-1].split() == ["(total)", "0", "0", "0", "B", "0", "B", "0", "B", "0.0%"]
    send(server, "search", 2)
    send(server, "shop", 100)
    size = len(request([{"team": "shop", "log": "disk full"}]).chunk)
    price = "--price", 10**8  # a tenth for each byte
    found = json.loads(report(*address, *price, "--format", "json"))
    assert found["tenants"][0] == {
        "tenant": "shop",
        "records_in": 100,
        "records_out": 1,
        "bytes_in": 100 * size,
        "bytes_out": size,
        "bytes_saved": 99 * size,
        "share_saved": 0.99,
        "cost": size / 10,
        "money_saved": 99 * size / 10,
        "forecast_bytes_saved": 99 * size,
        "forecast_share_saved": 0.99,
        "forecast_money_saved": 99 * size / 10,
        "left": [],
        "top": [{"repeats": 100, "pattern": '{"log":"disk full","team":"shop"}'}],
    }
    assert (found["total"]["records_in"], found["total"]["records_out"]) == (102, 2)
    out = report(*address, *price, "--tenant", "shop")
    assert out.splitlines()[3].split()[-3:] == ["99.0%", f"{size / 10:.2f}", f"{9.9 * size:.2f}"]
    assert "search" not in out and '100  {"log":"disk full"' in out
    rows = list(csv.DictReader(io.StringIO(report(*address, "--format", "csv", "--top", 0))))
    assert [(row["tenant"], row["records_in"]) for row in rows] == [("shop", "100"), ("search", "2")]
    assert list(rows[0])[-3:] == ["share_saved", "forecast_bytes_saved", "forecast_share_saved"]
    assert 'no records of "shpo"' in sidecar("report", *address, "--tenant", "shpo")[2]


def test_a_dry_run_gives_each_name_its_own_forecast(serve):
    server = serve(config() | {"tenants": {"default": {"rules": [{"type": "deduplicate", "dry_run": True}]}}})
    address = "--address", server.address("admin")
    send(server, "shop", 100)
    send(server, "search", 2)
    found = json.loads(report(*address, "--format", "json"))["tenants"]
    shares = [(each["tenant"], each["share_saved"], each["forecast_share_saved"]) for each in found]
    assert shares == [("shop", 0, 0.99), ("search", 0, 0.5)]
    assert report(*address).splitlines()[3].endswith("99.0%")
    top = sidecar("top", "--interval", "1ms", "--tenant", "search", *address, env=DIRECT)[1]
    assert "50%" in next(line for line in top.splitlines() if "forecast (dry run)" in line)


@pytest.mark.parametrize(
    ("text", "cell"),
    [
        *((text, f"'{text}") for text in ("=1+1", "+1", "-1", "@SUM(1)", "  =1", '"=1', "\uff1d1")),
        ("a;=1", "a;'=1"),
        ("\t=1\r\n=2", r"\t=1\r\n=2"),
        ("\x1b[2J\x9b\x7f\u202e", r"\x1b[2J\x9b\x7f\u202e"),
        ('web-1, "é"', 'web-1, "é"'),
    ],
)
def test_names_and_records_stay_text(text, cell):
    counts = NameReport(received=1, received_bytes=10**9, emitted=1, emitted_bytes=3 * 10**9, top=[Repeat(2, text)])
    savings = Savings("a server", 0, 1, {text: counts}, Decimal("0.5"), 2)
    (row,) = csv.DictReader(io.StringIO(savings.as_csv()))
    assert (row["tenant"], row["pattern_1"], row["pattern_2"], row["money_saved"]) == (cell, cell, "", "-1.000000")
    assert json.loads(savings.as_json())["tenants"][0]["tenant"] == text
    assert (savings.as_table() + savings.as_csv() + savings.as_json()).replace("\n", "").isprintable()


def ask(url, query):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with contextlib.suppress(OSError), opener.open(f"{url}/api/v1/query?query={urllib.parse.quote(query)}") as answer:
        return json.load(answer)["data"]["result"]


@contextlib.contextmanager
def prometheus(folder, targets=()):
    job = {"job_name": "logs/side.car", "scrape_interval": "200ms", "static_configs": [{"targets": list(targets)}]}
    (folder / "prometheus.yml").write_text(json.dumps({"scrape_configs": [job]}))
    address = local(free_port())
    command = [require("prometheus"), "--config.file=prometheus.yml", "--storage.tsdb.path=data"]
    command += ["--storage.tsdb.retention.time=100y", f"--web.listen-address={address}"]
    with (folder / "log").open("wb") as log, subprocess.Popen(command, cwd=folder, stderr=log) as process:
        try:
            eventually(lambda: ask(f"http://{address}", "vector(1)"))
            yield f"http://{address}"
        finally:
            process.kill()


def test_prometheus_adds_up_replicas_and_those_that_are_gone(serve, tmp_path):
    first, second = serve(config()), serve(config())

    def scraped(count):
        eventually(lambda: ask(url, f"sum(sidecar_name_received_records_total) == {count}"))

    send(first, "shop", 400)
    send(second, "shop", 20)
    send(second, '=a "b"\\', 3)
    with prometheus(tmp_path, [first.address("admin"), second.address("admin")]) as url:
        scraped(423)
        second.kill()
        status, out, err = sidecar("report", "--prometheus", url, "--since", "30d", "--format", "json", env=DIRECT)
    assert status == 0 and "no scrape from the start of the period" in err
    size = len(request([{"team": "shop", "log": "disk full"}]).chunk)
    shop, odd = json.loads(out)["tenants"]
    assert [shop[key] for key in ("records_in", "records_out", "bytes_in", "bytes_out")] == [
        420,
        2,
        420 * size,
        2 * size,
    ]
    assert (odd["tenant"], odd["records_in"]) == ('=a "b"\\', 3)


OLD, STEP = BEGIN - 90 * DAY, 600


def run(started, first, last):
    """The scrapes of a process that counts a record each second: their time, its start and its count."""
    return [(at, started, at - started) for at in range(first + 7, last, STEP)]


MIDDLE = BEGIN + 10 * DAY + 5 * HOUR
RESTARTED = run(MIDDLE - 2 * DAY, MIDDLE - 2 * DAY, MIDDLE), run(MIDDLE, MIDDLE, MIDDLE + 2 * DAY)
STEADY = run(OLD, BEGIN - HOUR, END + HOUR)
# Each story is a replica: the records that the period should get, and its scrapes.
STORIES = {
    "steady": (30 * DAY, STEADY),
    "scraped at each day's end": (30 * DAY, [(at, OLD, at - OLD) for at in range(BEGIN - 7, END, 4 * HOUR)]),
    "outage": (30 * DAY, [each for each in STEADY if abs(each[0] - BEGIN - DAY) > 3 * HOUR]),
    "new name": (70, [(BEGIN - 9, OLD, None), *((BEGIN + STEP * n, OLD, 70) for n in range(1, 300))]),
    "dropped name": (75, [(BEGIN + DAY * n, OLD, count) for n, count in enumerate([0, 70, 70, 5, None])]),
    "short pod": (40, [(MIDDLE, MIDDLE - 5, 40)]),
    "restart": (sum(each[-1][2] for each in RESTARTED), [*RESTARTED[0], *RESTARTED[1]]),
    "crash loop": (150, [(MIDDLE + 60 * n, MIDDLE + 60 * n - 5, 50) for n in range(3)]),
    "scraped late": (END - MIDDLE - STEP, run(OLD, MIDDLE, END + HOUR)),
}
FAULTS = {"balanced": (0, [(BEGIN + 15 * n, OLD + n % 2, 5) for n in range(1, 5)])}


@pytest.fixture(scope="module")
def history(tmp_path_factory):
    """A Prometheus with a month of scrapes. One target has a label `name` of its own."""
    folder, starts, counters = tmp_path_factory.mktemp("history"), [], []
    for story, (_, scrapes) in (STORIES | FAULTS).items():
        labels = f'job="a+b",instance="{story}",good="{story in STORIES}",name="pod"'
        labels, name = (labels, "exported_name") if "name" in story else (labels.rpartition(",")[0], "name")
        for at, started, count in scrapes:
            starts.append(f"process_start_time_seconds{{{labels}}} {started} {at}\n")
            starts.append(f"sidecar_build_info{{{labels}}} 1 {at}\n")
            for metric in ("received_records", "received_bytes") if count is not None else ():
                counters.append(f'sidecar_name_{metric}_total{{{labels},{name}="{story}"}} {count} {at}\n')
    (folder / "scrapes").write_text("".join([*starts, *counters, "# EOF\n"]))
    command = [require("promtool"), "tsdb", "create-blocks-from", "--max-block-duration=2000h", "openmetrics"]
    subprocess.run([*command, "scrapes", "data"], cwd=folder, check=True, capture_output=True)
    with prometheus(folder) as url:
        yield url


def test_a_month_has_all_that_was_scraped(history):
    arguments = "--prometheus", history, "--selector", '{good="True"}'
    month = received(*arguments, "--since", BEGIN, "--until", f"{END}.000000000")
    assert month == {story: count for story, (count, _) in STORIES.items()}


@pytest.mark.parametrize(
    ("path", "arguments", "words"),
    [
        ("", ["--selector", 'instance="balanced"'], "several servers answer at balanced"),
        ("", ["--selector", 'instance="none"'], "has no sidecar_name_ counters"),
        ("", ["--selector", "a=b"], "parse error"),
        ("/graph", [], "without /graph"),
    ],
)
def test_what_prometheus_cannot_answer_is_named(history, path, arguments, words):
    status, out, err = sidecar("report", "--prometheus", history + path, "--since", BEGIN, *arguments, env=DIRECT)
    assert (status, out) == (1, "") and words in err


def test_a_status_with_nan_is_refused(serve):
    status = json.dumps(json.loads(serve(config()).admin("/status")[1]) | {"uptime_seconds": float("nan")})

    class Other(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(status.encode())

    with http.server.HTTPServer(("127.0.0.1", 0), Other) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        assert "is not a sidecar's admin listener" in sidecar("report", "--address", local(server.server_port))[2]


def test_a_password_or_token_is_sent_and_never_shown():
    seen = []

    class Login(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            seen.append(self.headers["Authorization"])
            self.send_response(401 if len(seen) == 1 else 200)
            self.end_headers()
            self.wfile.write(b"<html>")

    with http.server.HTTPServer(("127.0.0.1", 0), Login) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        address = local(server.server_port)
        refused = sidecar("report", "--prometheus", f"http://me:p%40ss@{address}", env=DIRECT)[2]
        odd = sidecar("report", "--prometheus", f"http://{address}", env=DIRECT | {"PROMETHEUS_TOKEN": "t0ken\n"})[2]
        server.shutdown()
    assert seen == [f"Basic {base64.b64encode(b'me:p@ss').decode()}", "Bearer t0ken"]
    assert refused.startswith(f"Error: http://{address} answered HTTP 401") and "does not answer as Prometheus" in odd


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--since", "30d"], "need --prometheus"),
        (["--price", "$0.50"], "with no currency"),
        (["--price", "nan"], "with no currency"),
        (["--prometheus", "{address}"], "must look like http://"),
        (["--prometheus", "http://{address}"], "Connection refused"),
        (["--prometheus", "http://{address}", "--until", "soon"], "--until"),
        (["--prometheus", "http://{address}", "--since", "1h", "--until", "2h"], "earlier than --until"),
        (["--address", "{address}"], "cannot reach a server"),
    ],
)
def test_a_wrong_argument_is_named(arguments, words):
    address = local(free_port())
    status, out, err = sidecar("report", *(each.format(address=address) for each in arguments), env=DIRECT)
    assert status != 0 and out == "" and words in err
