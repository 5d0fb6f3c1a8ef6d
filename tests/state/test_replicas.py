"""Replicas that share keys through a real Valkey."""

import contextlib
import itertools
import signal

import pytest

from tests.support.forward import ForwardClient, frame
from tests.support.programs import eventually, free_port
from tests.support.relays import Authority
from tests.support.state import DEDUPLICATE, keyed, relay, send
from tests.support.valkey import Valkey, join

SHARED = DEDUPLICATE | {"window": "1h", "shared": True}


@pytest.fixture
def valkey(tmp_path):
    started = []

    def start(*options, **more):
        started.append(Valkey(tmp_path / f"valkey{len(started)}", *options, **more).start())
        return started[-1]

    yield start
    for each in started:
        each.kill()


@pytest.fixture
def replicas(serve, sink):
    """The timeout is long unless a test says otherwise, so that a busy machine is not taken for a dead store."""

    def start(count, url, **state):
        state = {"shared": url, "shared_timeout": "20s"} | state
        servers = [serve(relay(sink, SHARED, state=state, tenant_from="t")) for _ in range(count)]
        eventually(lambda: all(server.metric("shared_up") for server in servers))
        return servers

    return start


def keys_in(stores):
    return sum(int(store.ask("dbsize")) for store in stores)


def copies_per_key(servers, sink, name, stores):
    """Twenty chunks of 100 keys, each sent six times, round-robin. The repeats come once the stores have the keys."""
    turns, before = itertools.cycle(servers), len(sink.records)
    chunks = [keyed(*(f"{name} {chunk} {n}" for n in range(100))) for chunk in range(20)]
    for _ in range(6):
        for chunk in chunks:
            assert send(next(turns), chunk)
        eventually(lambda: not stores or keys_in(stores) == 2000)
    records = sink.records[before:]
    assert len({record["k"] for record in records}) == 2000
    assert all(keys_in([store]) for store in stores)
    print(f"{name}: {len(records) / 2000} copies a key")
    return len(records) / 2000


def test_three_replicas_put_out_one_copy_and_lose_nothing_when_one_of_them_or_the_store_dies(valkey, replicas, sink):
    store = valkey()
    servers = first, second, third = replicas(3, store.url)
    assert copies_per_key(servers, sink, "single", [store]) == 1
    assert send(first, [{"k": "single 0 0", "t": "another"}]) and sink.records[-1].get("t") == "another"

    # A replica dies in mid-chunk: its output has left, but is not acknowledged.
    sink.frames.clear()
    seen, sink.policy = sink.seen, lambda *_: "hold"
    with ForwardClient(first.port("forward")) as client:
        client.write(frame(keyed("a", "b")))
        eventually(lambda: sink.seen > seen)
        first.kill()
        assert client.read() is None
    sink.policy = lambda *_: "ack"
    assert send(second, keyed("a", "b")) and sink.records == keyed("a", "b")

    # The store dies in mid-chunk: it is asked, and never answers.
    store.process.send_signal(signal.SIGSTOP)
    with ForwardClient(third.port("forward")) as client:
        client.write(frame(keyed("c")))
        with pytest.raises(TimeoutError):
            client.read(timeout=0.2)
        store.kill()
        assert client.read() == {"ack": "id"}
    assert send(second, keyed("c", "c")) and sink.records[2:] == keyed("c", "c")

    eventually(lambda: second.metric("shared_faults_total") and not second.metric("shared_up"))
    store.start()
    eventually(lambda: second.metric("shared_up") and third.metric("shared_up"))
    assert send(second, keyed("d"))
    eventually(lambda: store.ask("dbsize") == "1")
    assert send(third, keyed("d")) and sink.records[4:] == keyed("d")


def test_a_key_that_is_not_yet_delivered_passes_once_at_each_replica_that_gets_it_and_no_more(valkey, replicas, sink):
    store = valkey()
    *racing, late = servers = replicas(4, store.url)
    sink.policy = lambda *_: "hold"
    with contextlib.ExitStack() as stack:
        clients = [stack.enter_context(ForwardClient(server.port("forward"))) for server in racing * 3]
        for number, client in enumerate(clients):
            client.write(frame(keyed("a", "a"), chunk=str(number)))
        eventually(lambda: all(server.metric("received_records_total") == 6 for server in racing))
        eventually(lambda: sink.seen == 3)
        assert keys_in([store]) == 0
        sink.release()
        assert all(client.read() == {"ack": str(number)} for number, client in enumerate(clients))
    eventually(lambda: keys_in([store]) == 1)
    assert all(send(server, keyed("a")) for server in servers) and late.metric("shared_hits_total") == 1
    assert sink.records == keyed("a") * len(racing)


@pytest.mark.parametrize(("size", "query"), [(1, ""), (3, ""), (3, "?protocol=3")])
def test_a_user_without_the_dangerous_commands_shares_keys(valkey, replicas, sink, size, query):
    bus_ports = [free_port() for _ in range(size)]
    nodes = [valkey("--cluster-enabled", "yes" if size > 1 else "no", "--cluster-port", port) for port in bus_ports]
    if size > 1:
        join(nodes, bus_ports)
    for node in nodes:
        assert node.ask("acl", "setuser", "logs", "on", ">sesame", "~dedup:*", "+@all", "-@dangerous") == "OK"
    first, second = replicas(2, nodes[0].url.replace("//", "//logs:sesame@") + query)
    assert send(first, keyed(*range(100)))
    eventually(lambda: keys_in(nodes) == 100)
    assert send(second, keyed(*range(101))) and sink.records == keyed(*range(101))
    assert not any(node.ask("acl", "log") for node in nodes)


def test_a_store_that_does_not_know_hello_is_still_used(valkey, replicas, sink):
    store = valkey("--rename-command", "HELLO", "GOODBYE")
    (server,) = replicas(1, store.url)
    assert send(server, keyed("a"))
    eventually(lambda: keys_in([store]) == 1)


def test_without_sharing_each_replica_puts_out_its_own_copy(serve, sink):
    servers = [serve(relay(sink, SHARED | {"shared": False}, state=False)) for _ in range(3)]
    assert copies_per_key(servers, sink, "unshared", []) == 3


def test_a_stalled_store_is_not_waited_for_and_its_late_answers_are_not_taken_for_others(valkey, replicas, sink):
    store = valkey()
    (first,), (second,) = replicas(1, store.url), replicas(1, store.url, shared_timeout="50ms")
    assert send(first, keyed("a"))
    eventually(lambda: store.ask("dbsize") == "1")
    assert 0 < int(store.ask("eval", "return redis.call('ttl', redis.call('randomkey'))", 0)) <= 3600
    store.process.send_signal(signal.SIGSTOP)
    assert send(second, keyed("a")) and second.metric("shared_faults_total")
    store.process.send_signal(signal.SIGCONT)
    eventually(lambda: second.metric("shared_up"))
    assert send(second, keyed("b")) and sink.records == keyed("a", "a", "b")


def test_a_look_up_needs_no_new_connection_and_a_slow_one_costs_none(valkey, replicas, sink):
    """Otherwise a store whose TLS handshake outlasts the timeout would never be used."""
    store = valkey()
    (server,) = replicas(1, store.url, shared_timeout="50ms")

    def connections():
        return {line.split()[0] for line in store.ask("client", "list").splitlines() if "cmd=client" not in line}

    before = connections()
    store.ask("client", "pause", 500)
    assert send(server, keyed("a"))
    eventually(lambda: store.ask("dbsize") == "1" and server.metric("shared_up"))
    assert connections() == before


@pytest.mark.parametrize("guarded", [False, True], ids=["plain", "tls and a password"])
def test_a_cluster_of_three_and_the_loss_of_a_node(valkey, replicas, sink, tmp_path, guarded):
    files = Authority().files(tmp_path, "ca", "cert", "key")
    guard = {"tls": files, "password": "sesame"} if guarded else {}
    bus_ports = [free_port() for _ in range(3)]
    options = ["--cluster-enabled", "yes", "--tls-cluster", "yes" if guarded else "no"]
    nodes = [valkey(*options, "--cluster-port", port, **guard) for port in bus_ports]
    join(nodes, bus_ports)
    servers = replicas(3, nodes[0].url, shared_ca=files["ca"])
    assert copies_per_key(servers, sink, "cluster", nodes) == 1
    nodes[1].kill()
    sink.frames.clear()
    assert send(servers[0], keyed(*range(100)) * 2) and sink.records == keyed(*range(100))


def test_tls_and_a_password_which_reload_and_are_never_logged(valkey, replicas, serve, sink, tmp_path):
    (other := tmp_path / "other").mkdir()
    files, stranger = Authority().files(tmp_path, "ca", "cert", "key"), Authority().files(other, "ca")["ca"]
    store = valkey(tls=files, password="sesame")
    (first,) = replicas(1, store.url, shared_ca=files["ca"])
    assert send(first, keyed("a"))
    eventually(lambda: store.ask("dbsize") == "1")

    for wrong in ({"shared": store.url.replace("sesame", "sesame2")}, {"shared_ca": stranger}):
        sink.frames.clear()
        second = serve(relay(sink, SHARED, state=first.config["state"] | wrong))
        eventually(lambda second=second: second.metric("shared_faults_total"))
        assert not second.metric("shared_up") and send(second, keyed("b"))
        second.config["state"] = first.config["state"]
        second.reload()
        eventually(lambda second=second: second.metric("shared_up"))
        assert send(second, keyed("a")) and sink.records == keyed("b")
        assert "sesame" not in second.stderr + first.stderr

    first.config["state"] = first.config["state"] | {"shared_ca": stranger}  # trust that is withdrawn ends at once
    first.reload()
    eventually(lambda: first.metric("shared_faults_total") and not first.metric("shared_up"))
