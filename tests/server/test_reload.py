"""Reloading a real server."""

import errno
import os
import resource
import signal
import ssl
import threading
from pathlib import Path

import pytest
import yaml

from sidecar.config.load import load
from sidecar.errors import ConfigError, MachineError
from tests.support.forward import ForwardSink
from tests.support.programs import eventually, free_port
from tests.support.relays import Authority
from tests.support.server import Server
from tests.support.state import COLLECT, DEDUPLICATE, keyed, relay, send


def test_unchanged_rules_keep_their_state_and_changed_ones_let_go(serve, sink):
    server = serve(relay(sink, DEDUPLICATE, COLLECT))
    assert send(server, keyed("a"))
    server.config["tenants"]["default"]["rules"] = [DEDUPLICATE | {"name": "renamed"}, COLLECT]
    server.reload()
    assert send(server, keyed("a", "b")) and not sink.records
    server.config["tenants"]["default"]["rules"] = [DEDUPLICATE]
    server.reload()
    assert send(server, keyed("a", "c")) and sink.records == [{"ks": ["a", "b"]}, {"k": "c"}]


def test_a_changed_file_is_noticed_and_queued_output_follows_a_new_next_hop(serve, sink):
    server = serve(relay(ForwardSink(), to={"spool_after": "10ms"}))  # nothing listens there
    assert send(server, keyed("a"))
    server.config["listen"]["forward"]["to"]["address"] = sink.address
    server.write_config()
    eventually(lambda: sink.records == keyed("a"))


def test_a_bad_config_leaves_the_old_one_running_and_the_same_content_is_no_reload(serve, sink):
    server = serve(relay(sink, DEDUPLICATE))
    assert send(server, keyed("a")) and server.metric("config_ok") == 1
    good = server.path.read_text()
    for bad, complaint in {"max_sise: 1\n" + good: "max_size", good.replace("dir: state", "dir: b"): "restart"}.items():
        for content, is_ok in ((bad, 0), ("# the same options\n" + good, 1)):
            server.path.with_suffix(".draft").write_text(content)
            server.path.with_suffix(".draft").replace(server.path)
            server.process.send_signal(signal.SIGHUP)
            eventually(lambda is_ok=is_ok: server.metric("config_ok") == is_ok)
            assert send(server, keyed("a")) and sink.records == keyed("a")
        assert complaint in server.logged("the old one keeps running")[-1]["cause"]
    assert server.metric("reloads_total", result="failure") >= 2
    assert server.metric("reloads_total", result="success") == 0


def test_a_config_map_that_swaps_its_symlink_is_reloaded(serve, sink):
    server = serve(relay(sink))
    server.kill()
    server.path = mount = server.folder / "mount"

    def publish(version, rules):
        (mount / version).mkdir(parents=True)
        (mount / version / "main.yaml").write_text(yaml.safe_dump(server.config | {"tenants": {}}))
        (mount / version / "team.yaml").write_text(yaml.safe_dump({"tenants": {"default": {"rules": rules}}}))
        (mount / "..data_tmp").symlink_to(version)
        (mount / "..data_tmp").replace(mount / "..data")

    publish("..1", [])
    for name in ("main.yaml", "team.yaml"):
        (mount / name).symlink_to(f"..data/{name}")
    assert send(server.start(), keyed("a", "a")) and len(sink.records) == 2
    publish("..2", [DEDUPLICATE])
    eventually(lambda: server.metric("reloads_total", result="success") == 1)
    assert send(server, keyed("b", "b")) and sink.records == keyed("a", "a", "b")


def test_a_reload_warns_of_a_listener_that_it_opens_and_of_counts_that_it_keeps_in_memory(serve):
    listen = {"otlp": {"http_address": f"127.1:{free_port()}", "to": "stdout"}}  # loopback, but not known for it
    server = serve({"listen": listen, "state": False, "tenants": {"shop": {"token": "secret"}}})
    assert not server.logged("no authentication") and not server.logged("loses the counts")
    server.config["tenants"] = {"shop": {"rules": [{"type": "condense"}]}}
    server.reload()
    assert server.logged("no authentication")[0]["listener"] == "otlp" and server.logged("loses the counts")


def test_a_configuration_from_a_pipe_is_read_once(tmp_path, sink):
    server = Server(tmp_path, relay(sink, DEDUPLICATE))
    content = server.path.read_text()
    server.path.unlink()
    os.mkfifo(server.path)
    threading.Thread(target=server.path.write_text, args=[content], daemon=True).start()
    try:
        server.start().process.send_signal(signal.SIGHUP)
        assert send(server, keyed("a", "a")) and sink.records == keyed("a")
        # A server that watched the pipe would be waiting in `open` by now, and a writer would find a reader there.
        with pytest.raises(OSError, match=os.strerror(errno.ENXIO)):
            os.close(os.open(server.path, os.O_WRONLY | os.O_NONBLOCK))
        assert server.stop() == 0
    finally:
        server.kill()


@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="it needs Linux's prlimit")
def test_running_out_of_descriptors_is_not_blamed_on_the_configuration_and_the_reload_follows(serve, sink):
    server = serve(relay(sink))
    usual = resource.prlimit(server.process.pid, resource.RLIMIT_NOFILE)
    resource.prlimit(server.process.pid, resource.RLIMIT_NOFILE, (3, usual[1]))
    server.config["tenants"]["default"]["rules"] = [DEDUPLICATE]
    server.write_config()
    (error,) = eventually(lambda: server.logged("the old one keeps running"))
    assert "this machine" in error["message"] and os.strerror(errno.EMFILE) in error["cause"]
    resource.prlimit(server.process.pid, resource.RLIMIT_NOFILE, usual)
    eventually(lambda: server.logged("reloaded"))
    assert send(server, keyed("a", "a")) and sink.records == keyed("a")
    assert not server.metric("reloads_total", result="failure") and not server.logged("is wrong")


@pytest.mark.parametrize("reader", [(Path, "iterdir"), (Path, "read_bytes"), (ssl.SSLContext, "load_cert_chain")])
@pytest.mark.parametrize(
    ("number", "blamed"),
    [(errno.EIO, MachineError), (errno.ENFILE, MachineError), (errno.ENOENT, ConfigError), (errno.ELOOP, ConfigError)],
)
def test_a_file_that_cannot_be_read_is_blamed_on_the_machine_unless_its_path_is_wrong(
    tmp_path, monkeypatch, reader, number, blamed
):
    def fail(*_, **__):
        raise OSError(number, os.strerror(number))

    Server(tmp_path, {"listen": {"grpc": {"tls": Authority().files(tmp_path, "cert", "key")}}})
    monkeypatch.setattr(*reader, fail)
    with pytest.raises(blamed):
        load(tmp_path)
