"""Commands that reach every server behind one name. Only the DNS answer is made up."""

import json
import re
import socket
import ssl

import pytest
import trustme
from click.testing import CliRunner

from sidecar.cli import main
from sidecar.net import fleet
from tests.support.forward import ForwardClient
from tests.support.programs import free_port


@pytest.fixture
def dns(monkeypatch):
    names, real = {}, socket.getaddrinfo

    def look_up(host, *rest, **options):
        return [each for address in names.get(host, [host]) for each in real(address, *rest, **options)]

    monkeypatch.setattr(socket, "getaddrinfo", look_up)
    return names


def test_each_server_has_one_url_and_a_single_server_keeps_its_name(dns):
    dns |= {"one": ["::1", "127.0.0.1"], "both": ["127.0.0.2", "::1", "127.0.0.1", "::2"], "six": ["::1", "::2"]}
    assert fleet.addresses("https://one:1/a") == ["https://one:1/a"]
    assert fleet.addresses("http://both/a") == ["http://127.0.0.1/a", "http://127.0.0.2/a"]
    assert fleet.addresses("http://six:1") == ["http://[::1]:1", "http://[::2]:1"]


def test_a_server_that_hangs_or_refuses_is_named_and_tls_checks_the_name(dns, serve, tmp_path):
    authority, pem = trustme.CA(), tmp_path / "server.pem"
    authority.issue_cert("localhost").private_key_and_cert_chain_pem.write_to_path(pem)
    tls = {"cert": str(pem), "key": str(pem)}
    port = serve({"listen": {"grpc": {}, "admin": {"tls": tls}}}).port("admin")
    dns["localhost"] = dns["other"] = ["127.0.0.1", "127.0.0.2", "127.0.0.3"]
    context = ssl.create_default_context()
    authority.configure_trust(context)

    def ask_all(url):
        def ask(base):
            connection = fleet.connect(url, base, 3, context)
            connection.request("GET", "/healthz")
            with connection.sock:
                return connection.getresponse().read()

        return fleet.ask_all(url, ask, 1)

    with socket.create_server(("127.0.0.2", port)):
        answers = ask_all(f"https://localhost:{port}")
    assert answers.answered == {f"https://127.0.0.1:{port}": b"ok\n"}
    hung, refused = answers.missing.values()
    assert hung == f"127.0.0.2:{port} did not answer in 1 seconds" and "refused" in refused
    assert "mismatch" in ask_all(f"https://other:{port}").missing[f"https://127.0.0.1:{port}"]


def test_pause_resume_top_and_report_reach_every_server_and_name_the_others(dns, serve, sink):
    port, hosts = free_port(), ["127.0.0.1", "127.0.0.2"]
    for copies, host in zip((10, 30), hosts, strict=True):
        listen = {"forward": {"to": sink.to}, "admin": {"address": f"{host}:{port}"}}
        server = serve({"listen": listen, "tenants": {"default": {"rules": [{"type": "condense"}]}}})
        with ForwardClient(server.port("forward")) as client:
            assert client.send([{"message": "cart saved"}] * copies)

    def run(*arguments):
        return CliRunner().invoke(main, [*arguments, "--address", f"fleet:{port}"])

    dns["fleet"] = hosts
    report = run("report", "--format", "json")
    assert report.exit_code == 0 and json.loads(report.stdout)["total"]["records_in"] == 40
    paused = run("pause", "default")
    assert paused.exit_code == 0 and re.fullmatch(r"default is paused until \S+ on 2 of 2 servers.\n", paused.output)

    dns["fleet"] = [*hosts, "127.0.0.3"]
    top = run("top", "--interval", "1ms").output
    assert re.search(r"default is paused until \S+ on 2 of 3 servers", top)
    assert f"Not counted: cannot reach a server at 127.0.0.3:{port}" in top
    for command, said in (["report"], "2 of the 3 servers"), (["resume", "--all"], "No tenant is paused on 2 of 3"):
        done = run(*command)
        assert done.exit_code == 1 and said in done.stdout and f"127.0.0.3:{port}" in done.stderr

    dns["fleet"] = ["127.0.0.3", "127.0.0.4"]
    assert "none of the 2 servers answered" in str(run("top").exception)
