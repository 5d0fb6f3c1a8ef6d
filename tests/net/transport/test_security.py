"""TLS and tokens, on every listener and every sender."""

import contextlib
import http.client
import signal

import grpc
import pytest

from sidecar.v1 import processor_pb2 as pb
from tests.support import calls
from tests.support.forward import ForwardClient, ForwardSink, frame
from tests.support.process import kept, released, request, stub_for
from tests.support.programs import eventually
from tests.support.relays import DEDUPLICATE, PROTOCOLS, Authority, sink_for, wrapped
from tests.support.server import Server, sidecar

OURS, THEIRS = Authority(), Authority()
LISTENERS = ["grpc", "admin", *PROTOCOLS]
COLLECT = {"type": "aggregate", "when": {"field": "v", "exists": True}, "value": "v", "target": "vs", "window": "1h"}


def reload(server):
    """After a change to a file that the configuration names."""
    before = server.metric("reloads_total", result="success")
    server.process.send_signal(signal.SIGHUP)
    eventually(lambda: server.metric("reloads_total", result="success") > before)


def address_of(server, kind):
    return server.address(kind.partition("-")[0], "http_address" if kind == "otlp-http" else "address")


def gets_in(server, kind, trusts=None, shows=None):
    tls = trusts and trusts.for_client(kind, shows)
    with contextlib.suppress(OSError, grpc.RpcError, http.client.HTTPException):
        if kind == "grpc":
            return kept(stub_for(server, tls).Process(request([{"a": 1}]), timeout=30)) == [{"a": 1}]
        if kind == "admin":
            with calls.connect(server.address("admin"), tls=tls) as connection:
                connection.sendall(b"GET /healthz HTTP/1.0\r\n\r\n")
                return b" 200 " in connection.recv(100)
        if kind == "forward":
            with ForwardClient(server.port("forward"), tls=tls) as client:
                return client.send([{"a": 1}])
        with calls.CallClient(kind, address_of(server, kind), tls=tls) as client:
            return client.send([{"body": 1}])
    return False


@pytest.mark.parametrize("mutual", [False, True], ids=["tls", "mutual"])
def test_every_listener_speaks_tls_and_reloads_its_certificates(serve, tmp_path, mutual):
    names = ["cert", "key", *["ca"] * mutual]
    tls = OURS.files(tmp_path, *names)
    relays = {name: {"tls": tls, "to": "stdout"} for name in ("forward", "vector", "otlp")}
    server = serve({"listen": {"grpc": {"tls": tls}, "admin": {"tls": tls}, **relays}})

    def let_in(*how):
        return [kind for kind in LISTENERS if gets_in(server, kind, *how)]

    assert let_in(OURS, OURS) == LISTENERS
    assert let_in() == let_in(THEIRS, OURS) == []
    assert let_in(OURS) == let_in(OURS, THEIRS) == ([] if mutual else LISTENERS)

    THEIRS.files(tmp_path, *names)  # with no signal
    eventually(lambda: server.logged("reloaded"))
    assert let_in(THEIRS, THEIRS) == LISTENERS
    assert let_in(OURS, THEIRS) == []
    assert let_in(THEIRS, OURS) == ([] if mutual else LISTENERS)


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_a_sender_checks_its_next_hop_shows_its_certificate_and_reloads_both(start, background, tmp_path, protocol):
    tls = THEIRS.files(tmp_path, "ca") | OURS.files(tmp_path, "cert", "key") | {"server_name": "localhost"}
    sink = sink_for(protocol, tls=OURS.for_server(protocol, clients=OURS))
    relay = start(protocol, {"state": {"dir": "state"}}, to={"tls": tls}, sink=sink)
    sending = background(relay.send, [{"k": 1}, {"k": 2}])

    def assert_fails():
        retries = relay.server.metric("retries_total")
        eventually(lambda: relay.server.metric("retries_total") >= retries + 2)
        assert not sink.seen and not sending.done()

    assert_fails()  # it does not trust the next hop
    OURS.files(tmp_path, "ca")
    tls["server_name"] = "other.test"
    relay.server.reload()
    assert_fails()  # nor one with another name
    THEIRS.files(tmp_path, "cert", "key")
    del tls["server_name"]
    relay.server.reload()
    assert_fails()  # the next hop does not trust it
    OURS.files(tmp_path, "cert", "key")
    reload(relay.server)
    assert sending.result()
    assert sorted(record["k"] for record in relay.received()) == [1, 2]


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_a_sender_keeps_its_output_until_its_credentials_are_right(start, serve, background, protocol):
    listener, is_forward = protocol.partition("-")[0], protocol == "forward"
    options = {"to": "stdout", "trusted": listener == "vector"} | ({"shared_key": "key"} if is_forward else {})
    next_hop = serve({"listen": {listener: options}, "tenants": {"shop": {"token": "right-secret"}}})

    def login(token):
        if is_forward:
            return {"shared_key": "key", "username": "shop", "password": token}
        return {"headers": {"Authorization": f"Bearer {token}"}}

    relay = start(protocol, to={"address": address_of(next_hop, protocol), **login("wrong-secret")})
    sending = background(relay.send, [{"k": 1}])
    eventually(lambda: next_hop.metric("refusals_total", reason="authentication") >= 2)
    assert not sending.done()
    relay.options["to"] |= login("right-secret")
    relay.server.reload()
    assert sending.result()
    assert next_hop.metric("received_records_total", tenant="shop") == 1
    assert "secret" not in relay.server.stderr + next_hop.stderr


@pytest.fixture(scope="module")
def guarded(tmp_path_factory):
    """Every listener, for the tenants `shop`, `bank` and `turning`, whose token is in a file."""
    folder = tmp_path_factory.mktemp("guarded")
    (folder / "tokens").write_text("old-secret\n")
    sinks = {"forward": ForwardSink().start(), "vector": calls.CallSink("vector").start()}
    sinks["otlp"] = calls.CallSink("otlp-grpc").start()
    listen = {name: {"to": sink.to} for name, sink in sinks.items()} | {"grpc": {}}
    listen["forward"] |= {"shared_key": "key-secret", "users": {"agent": "agent-secret"}}
    listen["vector"] |= {"trusted": True}
    tokens = {"shop": {"token": "${SHOP}"}, "bank": {"token": "bank-secret"}}
    tokens["turning"] = {"token_file": str(folder / "tokens")}
    tenants = {name: {**token, "rules": [DEDUPLICATE, COLLECT]} for name, token in tokens.items()}
    config = {"listen": listen, "tenant_from": "attributes.ns", "tenants": tenants}
    server = Server(folder, config, {"SHOP": "shop-secret"}).start()
    server.sinks = sinks
    yield server
    server.kill()
    for sink in sinks.values():
        sink.stop()
    assert "secret" not in server.stderr and '"exception"' not in server.stderr


def bearer(token):
    return [("authorization", f"Bearer {token}")] if token else []


def write(server, kind, records, user, token):
    """True if they are acknowledged. Only Forward names a user beside the token."""
    if kind == "forward":
        with ForwardClient(server.port("forward")) as client:
            return client.greet("key-secret", user, token) and client.send(records)
    if kind == "grpc":
        with contextlib.suppress(grpc.RpcError):
            return bool(stub_for(server).Process(request(records), metadata=bearer(token)).counts.received)
        return False
    with calls.CallClient(kind, address_of(server, kind)) as client:
        return client.send(records, dict(bearer(token)))


@pytest.mark.parametrize("kind", ["grpc", *PROTOCOLS])
def test_a_token_decides_the_tenant_whatever_the_records_say(guarded, kind):
    def counts():
        return [guarded.metric("rule_kept_records_total", tenant=t, rule="deduplicate") for t in ("shop", "bank")]

    (shop, bank), records = counts(), wrapped([{"k": kind}], "bank")
    assert write(guarded, kind, records, "shop", "shop-secret")
    assert counts() == [shop + 1, bank]
    assert write(guarded, kind, records, "bank", "bank-secret")  # the forged copy has not silenced this one
    assert counts() == [shop + 1, bank + 1]
    assert not write(guarded, kind, records, "bank", "guess")
    assert write(guarded, kind, records, "", "") == (kind == "vector")  # only that listener is `trusted`


@pytest.mark.parametrize(
    ("kind", "codes"), [("otlp-grpc", ["UNAUTHENTICATED", "PERMISSION_DENIED"]), ("otlp-http", [401, 403])]
)
def test_otlp_refuses_another_tenants_header_and_sends_the_tokens_tenant_onward(guarded, kind, codes):
    with calls.CallClient(kind, address_of(guarded, kind)) as client:
        claim = {"X-Scope-OrgID": "bank"}
        assert [client.call(b"", claim | dict(bearer(token))) for token in ("", "shop-secret")] == codes
        assert client.send(wrapped([{"k": f"onward {kind}"}], "bank"), dict(bearer("shop-secret")))
    headers, _ = guarded.sinks["otlp"].calls[-1]
    assert (headers["x-scope-orgid"], "authorization" in headers) == ("shop", False)


def test_the_forward_handshake(guarded):
    def greets(*credentials):
        with ForwardClient(guarded.port("forward")) as client:
            return client.greet(*credentials)

    assert not greets("other", "shop", "shop-secret")
    assert not greets("key-secret", "bank", "shop-secret")
    before = guarded.metric("received_records_total")
    with ForwardClient(guarded.port("forward")) as client:
        client.write(frame([{"skipping": "the handshake"}]))
        assert (client.read()[0], client.read()) == ("HELO", None)
    assert guarded.metric("received_records_total") == before
    bank = guarded.metric("received_records_total", tenant="bank")
    assert write(guarded, "forward", wrapped([{"k": "agent"}], "bank"), "agent", "agent-secret")
    assert guarded.metric("received_records_total", tenant="bank") == bank + 1


def test_a_caller_cannot_write_to_flush_confirm_or_read_another_tenant(guarded):
    stub, shop, bank = stub_for(guarded), bearer("shop-secret"), bearer("bank-secret")
    sent = request([{"v": "private"}, {"plain": 1}], chunk_id="1", will_confirm=True)
    answer = stub.Process(sent, metadata=bank)

    def stream(message, metadata):
        return list(stub.ProcessStream(iter([message]), metadata=metadata))

    for call, message in [
        (stub.Process, request([{"v": 1}], tenant="bank")),
        (stub.Process, pb.ProcessRequest(tenant="bank", delivered=["1"])),
        (stream, request([], tenant="bank")),
        (stub.Flush, pb.FlushRequest(tenant="bank")),
    ]:
        for metadata, code in ((shop, "PERMISSION_DENIED"), ([], "UNAUTHENTICATED")):
            with pytest.raises(grpc.RpcError) as caught:
                call(message, metadata=metadata)
            assert caught.value.code().name == code

    replays = guarded.metric("replayed_answers_total")
    stub.Process(sent, metadata=shop)  # the same id and bytes: not the other tenant's retry
    assert released(stub.Flush(pb.FlushRequest(delivered=["1"]), metadata=shop)) == [("shop", "", {"vs": ["private"]})]
    assert guarded.metric("replayed_answers_total") == replays
    assert stub.Process(sent, metadata=bank) == answer  # still unconfirmed
    assert guarded.metric("replayed_answers_total") == replays + 1
    assert released(stub.Flush(pb.FlushRequest(), metadata=bank)) == [("bank", "", {"vs": ["private"]})]


def test_a_token_opens_nothing_on_the_admin_listener(guarded):
    stub_for(guarded).Process(request([{"v": "private"}], tenant="bank"), metadata=bearer("bank-secret"))
    remote = {"Host": "sidecar.example.test", **dict(bearer("shop-secret"))}
    assert [guarded.admin(*call, remote)[0] for call in (("/status", "GET"), ("/drain", "POST"))] == [403, 403]
    assert "private" not in guarded.admin("/metrics", headers=remote)[1]
    assert released(stub_for(guarded).Flush(pb.FlushRequest(), metadata=bearer("bank-secret")))


def test_tokens_reload_and_only_a_withdrawn_one_loses_its_connection(guarded):
    def accepted(token):
        return {write(guarded, kind, wrapped([{"k": 1}]), "turning", token) for kind in ["grpc", *PROTOCOLS]}

    with ForwardClient(guarded.port("forward")) as turning, ForwardClient(guarded.port("forward")) as shop:
        assert turning.greet("key-secret", "turning", "old-secret") and shop.greet("key-secret", "shop", "shop-secret")
        (guarded.folder / "tokens").write_text("old-secret\nnew-secret\n")
        reload(guarded)
        assert accepted("old-secret") == accepted("new-secret") == {True}
        assert turning.send([])
        (guarded.folder / "tokens").write_text("new-secret\n")
        reload(guarded)
        assert (accepted("old-secret"), accepted("new-secret")) == ({False}, {True})
        assert (turning.send([]), shop.send([])) == (False, True)


@pytest.mark.parametrize(("listener", "way_out"), [("vector", '"trusted: true"'), ("forward", '"shared_key"')])
def test_a_listener_that_cannot_take_tokens_is_not_left_open_by_accident(tmp_path, listener, way_out):
    server = Server(tmp_path, {"listen": {listener: {"to": "stdout"}}, "tenants": {"shop": {"token": "secret"}}})
    done = sidecar("check", "-c", server.path)
    assert done.returncode and way_out in done.stderr.decode()
