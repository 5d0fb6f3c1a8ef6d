"""Real Fluent Bit and real Vector, from the files in examples/."""

import json

import pytest

from tests.support.programs import eventually
from tests.support.relays import Authority

FORWARD, OTLP, NATIVE, FLUENT = "fluent-bit/forward", "fluent-bit/otlp", "vector/native", "vector/fluent"
ROUTES = {  # the sender, the folder with the sidecar and the receiver, and the receiver's port
    "forward": (f"{FORWARD}/sender.yaml", FORWARD, 24224),
    "otlp-http": (f"{OTLP}/sender.yaml", OTLP, 4318),
    "otlp-grpc": (f"{OTLP}/sender-grpc.yaml", OTLP, 4318),
    "vector": (f"{NATIVE}/sender.yaml", NATIVE, 6000),
    "fluent-bit-to-vector": (f"{FORWARD}/sender.yaml", FLUENT, 24224),
}


def lines(start, stop):
    return [f"order {number} was declined" for number in range(start, stop)]


def run(pipeline, route, sender=None, sidecar=None, receiver=None):
    """Returns the three of them. The arguments change their files."""
    source, folder, port = ROUTES[route]
    next_hop = pipeline.shipper(f"{folder}/receiver.yaml", port, change=receiver)
    server = pipeline.sidecar(f"{folder}/sidecar.yaml", sidecar)
    return pipeline.shipper(source, change=sender), server, next_hop


@pytest.mark.parametrize("route", ROUTES)
def test_each_line_arrives_once_and_none_is_missing_when_the_next_hop_is_killed(pipeline, route):
    pipeline.write(lines(0, 2000) * 3)
    _, server, receiver = run(pipeline, route)
    eventually(lambda: server.metric("received_records_total") >= 6000, 60)
    pipeline.wait_for(lines(0, 2000))
    assert sorted(pipeline.lines()) == sorted(lines(0, 2000))

    frames = server.metric("sent_frames_total")
    pipeline.write(lines(2000, 30_000) * 2)
    eventually(lambda: server.metric("sent_frames_total") > frames, 60)
    receiver.kill()
    pipeline.write(lines(30_000, 32_000) * 2)
    eventually(lambda: server.metric("retries_total"), 60)
    receiver.start()
    pipeline.wait_for(lines(0, 32_000))
    assert not server.logged("asks for no acknowledgements")


@pytest.mark.parametrize("compression", ["gzip", "zstd"])
def test_fluent_bit_with_the_handshake_a_token_mutual_tls_and_compression(pipeline, tmp_path, compression):
    files = Authority().files(tmp_path, "ca", "cert", "key")
    tls = {"tls": "on", "tls.ca_file": files["ca"], "tls.crt_file": files["cert"], "tls.key_file": files["key"]}

    def sender(config):
        login = {"shared_key": "near", "username": "default", "password": "token"}
        config["pipeline"]["outputs"][0] |= tls | login | {"compress": "gzip"}

    def sidecar(config):
        config["tenants"]["default"]["token"] = "token"
        config["listen"]["forward"] |= {"tls": files, "shared_key": "near"}
        login = {"shared_key": "far", "username": "relay", "password": "secret"}
        config["listen"]["forward"]["to"] |= login | {"tls": files, "compression": compression}

    def receiver(config):
        login = {"shared_key": "far", "security.users": "relay secret", "tls.verify_client_cert": "on"}
        config["pipeline"]["inputs"][0] |= tls | login

    pipeline.write(lines(0, 100) * 2)
    run(pipeline, "forward", sender, sidecar, receiver)
    pipeline.wait_for(lines(0, 100))
    assert sorted(pipeline.lines()) == sorted(lines(0, 100))


def test_fluent_bit_sends_a_token_over_otlp_and_takes_grpc_from_the_sidecar(pipeline):
    def sender(config):
        config["pipeline"]["outputs"][0] |= {"header": "Authorization Bearer token", "compress": "zstd"}

    def sidecar(config):
        config["tenants"]["default"]["token"] = "token"
        config["listen"]["otlp"]["to"] |= {"protocol": "grpc", "compression": "gzip"}

    pipeline.write(lines(0, 100) * 2)
    run(pipeline, "otlp-http", sender, sidecar)
    pipeline.wait_for(lines(0, 100))
    assert sorted(pipeline.lines()) == sorted(lines(0, 100))


@pytest.mark.parametrize("namespace", [False, True])
def test_vector_reads_edited_and_released_events_over_mutual_tls_and_gzip(pipeline, tmp_path, namespace):
    files = Authority().files(tmp_path, "ca", "cert", "key")
    tls = {"enabled": True, "ca_file": files["ca"], "crt_file": files["cert"], "key_file": files["key"]}
    tls["alpn_protocols"] = ["h2"]  # gRPC demands it, and Vector offers none by default

    def sender(config):
        config["schema"] = {"log_namespace": namespace}
        sink = config["sinks"]["sidecar"]
        sink |= {"tls": tls, "compression": "gzip"}
        sink["routing"]["endpoints"] = [sink["routing"]["endpoints"][0].replace("http", "https")]

    def sidecar(config):
        config["listen"]["vector"]["tls"] = files
        config["listen"]["vector"]["to"] |= {"tls": files, "compression": "gzip"}
        config["tenants"]["default"]["rules"] = [
            {"type": "copy", "from": "message", "to": "copied.text"},
            {"type": "aggregate", "keep": ["message", "copied"], "count_field": "n", "max_count": 2, "window": "1h"},
        ]

    def receiver(config):
        config["schema"] = {"log_namespace": namespace}
        config["sources"]["sidecar"]["tls"] = tls | {"verify_certificate": True}

    pipeline.write(["same"] * 2)
    run(pipeline, "vector", sender, sidecar, receiver)
    (record,) = eventually(pipeline.records, 60)
    extra = set() if namespace else {"timestamp", "source_type"}
    assert record.keys() == {"message", "copied", "n"} | extra
    assert (record["message"], record["copied"], record["n"]) == ("same", {"text": "same"}, 2)


def test_vector_with_zstd_is_never_acknowledged_and_the_log_says_why(pipeline):
    pipeline.write(["line"])
    sender, server, _ = run(pipeline, "vector", lambda config: config["sinks"]["sidecar"].update(compression="zstd"))
    eventually(lambda: "Retrying after error" in sender.log, 60)
    assert "use gzip" in eventually(lambda: server.logged("refused a sender"))[0]["cause"]
    assert server.metric("received_records_total") == 0


@pytest.mark.parametrize("keep_log", [True, False])
def test_inside_log_finds_the_fields_that_fluent_bit_has_merged(pipeline, keep_log):
    def merging(config):
        """With `dummy_meta`, the filter asks no API server."""
        options = {"merge_log": True, "keep_log": keep_log, "dummy_meta": True, "kube_url": "http://127.0.0.1:1"}
        config["pipeline"]["filters"] = [{"name": "kubernetes", "match": "*", **options}]

    def exempting(config):
        exempt = {"inside": "log", "field": "kind", "equals": "audit"}
        config["tenants"]["default"] = {"exempt": exempt, "rules": [{"type": "condense"}]}

    def kinds():
        return [record["kind"] for record in pipeline.records()]

    pipeline.write(json.dumps({"kind": kind, "msg": "signed in"}) for kind in ["audit", "access"] * 78)
    pipeline.write([json.dumps({"kind": "last", "msg": "the server has stopped"})])
    run(pipeline, "forward", merging, exempting)
    eventually(lambda: "last" in kinds(), 60)
    assert kinds().count("audit") == 78 and kinds().count("access") < 10
    assert all(("log" in record) == keep_log for record in pipeline.records())
