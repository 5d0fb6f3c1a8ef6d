"""`run`, `top`, `report`, `explain`, `/status` and `/metrics` say what `condense` has left, and why."""

import json
import re

import pytest

from tests.engine.test_breakdown import codes, steady
from tests.support.forward import ForwardClient
from tests.support.rules import sidecar

NAME = "[red]mail\x1b[2J"
RECORDS = [*steady(), *({"service": NAME, "log": "sent a letter", "ticket\x07": code} for code in codes())]


def check(text):
    assert text.replace("\n", "").isprintable()
    assert re.search(
        r"\[red\]mail\\x1b\[2J .* 100.0%  first lines 100%\n +It saves little: .*ticket\\x07.*`ignore", text
    )
    assert re.search(r"cart .* summaries \d+%", text)


def test_run_ends_with_the_breakdown(tmp_path):
    (path := tmp_path / "in.jsonl").write_text("".join(json.dumps(record) + "\n" for record in RECORDS))
    check(sidecar("run", path)[2])


@pytest.mark.parametrize("has_token", [False, True])
def test_a_server_gives_reasons_to_all_and_sources_to_those_who_may_see_samples(serve, sink, has_token):
    tenants = {"default": {"rules": [{"type": "condense", "dry_run": True}]}}
    tenants |= {"bank": {"token": "a-token-of-sufficient-length"}} if has_token else {}
    listen = {"forward": {"to": sink.to, "trusted": True}}
    server = serve({"listen": listen, "tenant_from": "team", "tenants": tenants})
    address = "--address", server.address("admin")
    with ForwardClient(server.port("forward")) as client:
        assert client.send([record | {"team": "shop"} for record in RECORDS])
    assert sidecar("drain", *address)[0] == 0

    status, metrics = server.admin("/status")[1], server.admin("/metrics")[1]
    name = json.loads(status)["names"]["shop"]
    sent_bytes = name["left"][0]["total"]["sent_bytes"]
    assert sum(sent_bytes.values()) == name["dry_run_forecast_bytes"]
    assert all(server.metric("rule_sent_bytes_total", reason=key) == size for key, size in sent_bytes.items())
    assert "mail" not in str(metrics) and ("mail" in str(status)) == ("ticket" in str(status)) == (not has_token)

    top = "top", "--interval", "1ms", "--tenant", "shop"
    for command, hiding in (top, ["--no-samples"]), (["report"], ["--top", 0]):
        hidden = sidecar(*command, *address, *hiding)[1]
        assert re.search(r"shop / condense \(dry run\) .* first lines", hidden) and "mail" not in hidden
        if not has_token:
            check(sidecar(*command, *address)[1])


def test_explain_gives_each_records_reason(tmp_path):
    (config := tmp_path / "c.yaml").write_text("tenants: {default: {rules: [{type: condense}]}}")
    lines = [f"served in {20 + n % 5} ms" for n in range(80)] + ["served in 9000 ms"] + ["ERROR disk is full"] * 2
    out = sidecar("explain", "-c", config, *lines)[1].split("\n\n")
    assert "kept, as the first of its pattern" in out[0] and "dropped and counted" in out[79]
    assert "kept, as an outlier" in out[80] and "kept, as an error" in out[82]
