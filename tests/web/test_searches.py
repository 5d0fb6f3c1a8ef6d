"""The API and `recall --url`: what they find, and what they say when they cannot find it all."""

import copy
import json
import os
import signal
import socket
import ssl
import subprocess
import sys
import urllib.request
from datetime import UTC, datetime
from pathlib import Path

import pytest
import trustme

from sidecar.chunk import Packed
from sidecar.delivery.failure import Fault
from sidecar.server.next_hop_proxy import Frame
from sidecar.web.servers import Server
from tests.support.programs import eventually, free_port
from tests.support.recall import recall
from tests.support.relays import DEDUPLICATE, PROTOCOLS, Relay
from tests.support.server import sidecar
from tests.support.web import ADMIN, BANK, RULES, SHOP, asking, drop, guarded

AS_SHOP = {"SIDECAR_READ_TOKEN": SHOP}
THREE_ADDRESSES = """
import socket
real, names = socket.getaddrinfo, {"servers": ["127.0.0.1", "127.0.0.2", "127.0.0.3"]}
socket.getaddrinfo = lambda host, *a, **k: [each for ip in names.get(host, [host]) for each in real(ip, *a, **k)]
"""


@pytest.mark.parametrize(
    "flags",
    [
        [],
        ["--grep", "order 10[0-4]", "--where", "http.status=500"],
        ["--since", "2026-03-02 10:00:10", "--until", "2026-03-02 10:00:12"],
    ],
)
def test_recall_url_prints_what_recall_prints_at_the_server(site, flags):
    zone = {"TZ": "CET-1"}
    local = recall("-c", site.server.path, "--tenant", "shop", *flags, cwd=site.server.folder, env=zone)
    assert local and recall("--url", site.url, *flags, env=AS_SHOP | zone) == local


def test_recall_url_counts_and_sends(site):
    assert recall("--url", site.url, "--grep", "order 101", "--count", env=AS_SHOP) == [10]
    for said in ("Sent 10 records.", "Sent 0 records. Another 10 had been sent before."):
        done = sidecar("recall", "--url", site.url, "--grep", "order 101", "--send", env=AS_SHOP)
        assert (done.returncode, done.stderr.decode().strip()) == (0, said)
    orders = [each["log"] for each in site.sink.records if "order" in each["log"]]
    assert sorted(orders) == [f"order 101{n} paid" for n in range(10)]
    assert [each["reader"] for each in site.logged("send")] == ["shop", "shop"]


def test_recall_url_says_what_is_wrong(site):
    for arguments, env, said in [
        ([site.url], {}, "needs a tenant's read_token, in SIDECAR_READ_TOKEN"),
        ([site.url, "--tenant", "bank"], AS_SHOP, "may not read"),
        ([f"http://127.0.0.1:{free_port()}"], {}, "cannot reach"),
        ([f"http://{site.server.address('admin')}"], {}, "answered HTTP 404"),
        (["logs.example"], {}, "must look like"),
    ]:
        done = sidecar("recall", "--url", *arguments, env=env)
        assert done.returncode == 1 and said in done.stderr.decode()


@pytest.mark.parametrize("query", ["since=soon", "id=xyz", "where=%3D", "since=1h&until=2h", "trace=%00"])
def test_a_wrong_query_is_explained(site, query):
    assert site.call(f"/api/searches?{query}", SHOP, "POST").json["error"].startswith(query.partition("=")[0])
    assert 'aria-invalid="true"' in site.call(f"/?{query}", SHOP).text


@pytest.mark.parametrize("query", ["grep=%FF%00(", "grep=order&page=0", "grep=order&page=999999999", "search=x"])
def test_an_odd_url_still_gives_a_page(site, query):
    assert site.call(f"/?{query}", SHOP).status == 200


def test_an_edited_url_does_not_show_the_old_results(site):
    job = site.finished("/api/searches?grep=1007", SHOP)["id"]
    assert "<mark>1007" in site.call(f"/?grep=1007&search={job}", SHOP).text
    assert "1007" not in site.call(f"/?grep=1008&search={job}", SHOP).text


def test_with_no_folder_to_write_in_a_record_is_still_sent_only_once(site, web):
    bare = web(site.config | {"retain": {"dir": f"{os.devnull}/retained"}}, *asking(site.server))
    job = bare.finished("/api/searches", BANK)["id"]
    assert [bare.finished(f"/api/searches/{job}/send", BANK)["sent"] for _ in range(2)] == [1, 0]


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_a_next_hop_on_loopback_is_the_servers_and_not_that_of_the_pages(tmp_path, web, protocol):
    config = {"retain": {"dir": "retained"}, "tenants": {"default": {"rules": [DEDUPLICATE]}}}
    relay = Relay(tmp_path, protocol, config)
    relay.server.config["listen"]["admin"]["token"] = ADMIN
    relay.server.write_config()
    relay.start()
    try:
        assert relay.send([{"k": 1, "n": n} for n in range(5)])
        elsewhere = copy.deepcopy(relay.server.config)
        for listener in elsewhere["listen"].values():
            if "to" in listener:
                listener["to"]["address"] = f"127.0.0.1:{free_port()}"
        site = web(elsewhere, *asking(relay.server))
        sent = site.finished(f"/api/searches/{site.finished('/api/searches', ADMIN)['id']}/send", ADMIN)
        assert (sent["sent"], sent["problems"]) == (4, [])
        assert sorted(record["n"] for record in relay.received()) == [0, 1, 2, 3, 4]
        as_admin = {"Authorization": f"Bearer {ADMIN}"}
        assert [relay.server.admin("/retained", "POST", headers=each)[0] for each in ({}, as_admin)] == [403, 400]
    finally:
        relay.stop()


def test_a_server_tells_the_pages_why_its_next_hop_took_nothing(serve):
    config = guarded()
    config["listen"]["forward"] = {"to": {"address": f"127.0.0.1:{free_port()}"}}
    url = f"http://{serve(config).address('admin')}"
    for listener, said in [("forward", "refused"), ("grpc", "no such listener")]:
        fault, cause, _ = Server(url, url, ADMIN).send(Frame(listener, "forward", b"shop", b"tag", Packed(b"", 0)))
        assert fault is Fault.UNREACHABLE and said in cause.lower()


def test_savings_are_those_of_report(site):
    flags = ["--address", site.server.address("admin"), "--format", "json", "--price", "2000000", "--top", "5"]
    report = json.loads(sidecar("report", *flags, env={"SIDECAR_ADMIN_TOKEN": ADMIN}).stdout)
    shown = site.call("/api/savings", ADMIN).json
    assert len(report["tenants"]) == 4 and (shown["tenants"], shown["total"]) == (report["tenants"], report["total"])


def test_a_dry_run_shows_its_forecast(serve, web):
    server = serve(guarded(tenants={"shop": {"rules": [RULES[0] | {"dry_run": True}]}}))
    drop(server, "shop", [(datetime.now(UTC), {"log": "the first is gone"})] * 3)
    text = web(server.config).call("/savings", ADMIN).text
    assert "Would save" in text and "75.0%" in text


def test_a_search_stops_at_its_size_and_cannot_be_sent(site, web):
    small = web(site.config | {"web": {"max_size": "2KB"}}, *asking(site.server))
    status = small.finished("/api/searches", SHOP)
    assert 0 < status["records"] < 20 and "web.max_size" in status["problems"][0]
    assert small.call(f"/api/searches/{status['id']}/send", SHOP, "POST").status == 400
    assert sidecar("recall", "--url", small.url, env=AS_SHOP).returncode == 1


def test_a_search_stops_at_its_time(site, web):
    status = web(site.config | {"web": {"timeout": "1us"}}, *asking(site.server)).finished("/api/searches", SHOP)
    assert "web.timeout" in status["problems"][0]


def test_a_search_stops_while_it_lists_even_if_there_is_nothing_to_read(web, tmp_path):
    (tmp_path / "2026-03-02T09").mkdir()
    site = web(guarded(retain={"dir": str(tmp_path)}, web={"timeout": "1us"}))
    assert "web.timeout" in site.finished("/api/searches", SHOP)["problems"][0]


def test_the_pages_and_recall_work_over_tls(site, web, tmp_path):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(ca := tmp_path / "ca")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem := tmp_path / "pem")
    secure = web(site.config | {"web": {"tls": {"cert": str(pem), "key": str(pem)}}}, *asking(site.server))
    url, context = secure.url.replace("http", "https"), ssl.create_default_context(cafile=ca)
    assert recall("--url", url, "--count", env=AS_SHOP | {"SSL_CERT_FILE": str(ca)}) == [121]
    assert b"certificate verify failed" in sidecar("recall", "--url", url, env=AS_SHOP).stderr
    context.set_alpn_protocols(["h2", "http/1.1"])  # as a browser does
    plain = socket.create_connection(("127.0.0.1", int(url.rpartition(":")[2])))
    with context.wrap_socket(plain, server_hostname="127.0.0.1") as connection:
        assert connection.selected_alpn_protocol() != "h2"


def test_one_reader_gets_only_half_of_the_searches_and_a_silent_server_is_named(web):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        address = f"127.0.0.1:{silent.getsockname()[1]}"
        site = web(guarded(web={"max_searches": 2}), "--servers", f"http://{address}")
        answers = [site.call("/api/searches", token, "POST") for token in (SHOP, SHOP, BANK, ADMIN)]
        assert [each.status for each in answers] == [200, 429, 200, 429]
    path = f"/api/searches/{answers[0].json['id']}"
    eventually(lambda: site.call(path, SHOP).json["done"])
    assert address in site.call(path, SHOP).json["problems"][0]
    assert address in site.call("/savings", SHOP).text


def test_every_server_behind_a_name_counts_and_one_that_is_down_is_named(serve, web, tmp_path):
    """Only the DNS answer is made up."""
    port = free_port()
    for number in (2, 1):
        config = guarded()
        config["listen"]["admin"]["address"] = f"127.0.0.{number}:{port}"
        drop(serve(config), "shop", [(datetime(2026, 3, number, tzinfo=UTC), {"log": f"at server {number}"})])
    (tmp_path / "sitecustomize.py").write_text(THREE_ADDRESSES)
    path = os.pathsep.join([str(tmp_path), str(Path(__file__).parents[2])])
    site = web(config, "--servers", f"http://servers:{port}", env={"PYTHONPATH": path})
    found, savings = site.finished("/api/searches", SHOP), site.call("/api/savings", SHOP).json
    lines = site.call(f"/api/searches/{found['id']}/records", SHOP).text.splitlines()
    assert [json.loads(line)["record"]["log"] for line in lines] == ["at server 1", "at server 2"]
    assert (savings["servers"], savings["total"]["records_in"]) == (2, 4)
    down = f"The server at http://127.0.0.3:{port} did not answer: Connection refused."
    assert found["problems"] == savings["problems"] == [down]


def test_the_bucket_and_the_live_server_give_each_record_once(serve, web, s3):
    server = serve(guarded(retain={"dir": "retained", "url": s3.url}), s3.env)
    drop(server, "shop", [(datetime.now(UTC), {"log": "uploaded"})])
    server.stop()
    assert list(s3.files.rglob("*.zst"))
    drop(server.start(), "shop", [(datetime.now(UTC), {"log": "live"})])
    lines = web(server.config, *asking(server), env=s3.env).records("grep=uploaded|live", SHOP)
    assert [line["record"]["log"] for line in lines] == ["uploaded", "live"]


def test_a_compacted_bucket_gives_each_reader_the_same_records(serve, web, s3):
    server = serve(guarded(retain={"dir": "retained", "url": s3.url}), s3.env)
    for tenant in ("shop", "shop-eu", "bank"):
        drop(server, tenant, [(datetime.now(UTC), {"log": f"order {n} of {tenant}"}) for n in range(3)])
    server.stop()
    site = web(server.config, *asking(server.start()), env=s3.env)
    before = site.records("grep=order", SHOP)
    assert sidecar("compact", "--all", "--dir", s3.url, env=s3.env).returncode == 0
    assert list(s3.files.rglob("*.parquet")) and not list(s3.files.rglob("*.zst"))
    assert len(before) == 6 and site.records("grep=order", SHOP) == before
    job = site.finished("/api/searches", BANK)["id"]
    page = site.call(f"/?search={job}", BANK).text
    assert "order 2 of bank" in page and "shop" not in page and "Records are held from" in page


def test_a_damaged_files_name_is_shown_only_to_the_admin(serve, web):
    server = serve(guarded())
    drop(server, "bank", [(datetime.now(UTC), {"log": "x"})])
    server.stop()
    (file,) = (server.folder / "retained").rglob("*.zst")
    file.write_bytes(bytes(file.stat().st_size))
    site = web(server.config | {"retain": {"dir": str(server.folder / "retained")}})
    assert file.name in site.finished("/api/searches", ADMIN)["problems"][0]
    (problem,) = site.finished("/api/searches", SHOP)["problems"]
    assert "could not be read" in problem and file.name not in problem


def test_a_live_servers_file_can_be_read_to_its_end_after_it_has_moved(serve):
    server, content = serve(guarded()), os.urandom(3 << 20)
    (path := server.folder / "retained/large").write_bytes(content)
    url = f"http://{server.address('admin')}"
    with Server(url, url, ADMIN).open("large", len(content)) as file:
        start = file.read(10)
        path.unlink()
        assert start + file.read(len(content)) == content
    path.write_bytes(b"rewritten")
    assert Server(url, url, ADMIN).open("large", 9).read(9) == b"rewritten"
    with pytest.raises(FileNotFoundError):
        Server(url, url, ADMIN).open("other", 1).read(1)


def test_the_demo_ends_with_a_page_that_has_its_records():
    command = [sys.executable, Path(__file__).parents[2] / "examples/demo/demo.py", "--web"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as demo:
        try:
            url = next(line for line in demo.stdout if line.startswith("Open ")).split()[1]
            assert "GET /cart 200" in eventually(lambda: _finished_page(url))
            assert "<h2>shop" in _finished_page(url.partition("?")[0] + "savings")
        finally:
            demo.send_signal(signal.SIGINT)
    assert demo.returncode == 0


def _finished_page(url):
    with urllib.request.urlopen(url) as response:
        text = response.read().decode()
    return "" if "<progress" in text else text
