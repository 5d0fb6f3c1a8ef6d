"""What `sidecar top` says about teams. tests/server/test_admin.py covers its table."""

import json
import re

from tests.server.test_admin import HOSTILE, MARKUP, drawn
from tests.support.forward import ForwardClient
from tests.support.relays import DEDUPLICATE
from tests.support.server import sidecar


def test_pauses_and_wrong_files_are_listed_as_text_and_do_not_fill_a_screen(serve, tmp_path):
    (teams := tmp_path / "teams").mkdir()
    for number in range(40):
        (teams / f"team{number}.yaml").write_text(json.dumps({HOSTILE: 1}))
    server = serve({"tenants_dir": str(teams), "tenants": {"bank": {"paused": True}}})
    for name in MARKUP, "--all":
        assert sidecar("pause", name, "--address", server.address("admin")).returncode == 0

    text = sidecar("top", "--interval", "1ms", "--address", server.address("admin")).stdout.decode()
    assert text.replace("\n", "").isprintable() and "bank is paused by its configuration" in text
    assert re.findall(r"(?m)^(.*) is paused until 20\S+Z$", text) == ["Every tenant", MARKUP]
    assert len(re.findall(r"The file of team\d+ is wrong", text)) == 40 == " ".join(text.split()).count(MARKUP) - 1

    screen = "\n".join(drawn(json.loads(server.admin("/status")[1]), width=80, height=24))
    assert "37 more wrong files" in screen and "bank is paused" in screen and "tenant / rule" in screen


def test_a_name_with_no_entry_of_its_own_can_be_watched_alone(start):
    relay = start("forward", {"tenants": {"default": {"rules": [DEDUPLICATE | {"summary": True}]}}})
    assert relay.send([{"k": "ours"}] * 4, "shop") and relay.send([{"k": "theirs"}] * 10, "search")
    top = ["top", "--interval", "1ms", "--address", relay.server.address("admin"), "--tenant"]
    text = sidecar(*top, "shop").stdout.decode()
    assert re.search(r"shop .* 75%", text) and "ours" in text and "theirs" not in text
    assert b"it has default, shop, search" in sidecar(*top, "shpo").stderr


def test_a_sample_starts_with_its_message_however_much_metadata_comes_before_it(serve, sink):
    tenants = {"live": {"rules": [{"type": "condense"}]}, "trial": {"rules": [{"type": "condense", "dry_run": True}]}}
    server = serve({"listen": {"forward": {"to": sink.to}}, "tenant_from": "team", "tenants": tenants})
    with ForwardClient(server.port("forward")) as client:
        assert client.send([{"labels": "x" * 500, "team": team, "message": "cart saved"} for team in tenants] * 3)
    top = sidecar("top", "--interval", "1ms", "--address", server.address("admin")).stdout.decode()
    assert re.search(r'live / condense  {"message":"cart saved"', top)
    assert re.search(r'would merge\s+{"message":"cart saved"', top)
    assert b'{"message":"cart saved"' in sidecar("report", "--address", server.address("admin")).stdout
