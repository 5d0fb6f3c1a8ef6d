"""Who is shown tenants' records by the admin listener."""

import pytest

from tests.support.process import request, stub_for
from tests.support.relays import Authority
from tests.support.server import sidecar
from tests.support.state import COLLECT

_HOLDING = {"type": "deduplicate", "fields": ["k"], "summary": True}
_TRYING = {"type": "deduplicate", "fields": ["k"], "normalize": ["numbers"], "dry_run": True}


@pytest.mark.parametrize(
    ("token", "guard", "shown"),
    [(None, "", True), ("t", "", False), ("t", "tls", False), ("t", "mutual tls", True), ("t", "unix", True)],
)
def test_with_tokens_samples_need_a_unix_socket_or_a_client_certificate(serve, tmp_path_factory, token, guard, shown):
    folder, admin, options = tmp_path_factory.mktemp("admin"), {}, []
    if guard == "unix":
        admin["address"] = f"unix:{folder}/s"
    elif guard:
        files = Authority().files(folder, "ca", "cert", "key")
        admin["tls"] = files | ({} if guard == "mutual tls" else {"ca": None})
        options = [f"--{name}={path}" for name, path in files.items()]
    tenants = {"bank": {"token": token, "rules": [_TRYING, _HOLDING, COLLECT]}}
    server = serve({"listen": {"grpc": {}, "admin": admin}, "tenants": tenants})
    records = [{"k": "private 1"}, {"k": "private 2"}, {"k": "private 2"}]
    stub_for(server).Process(request(records, tenant="bank"), metadata=[("authorization", "Bearer t")])
    text = sidecar("top", "--once", "--interval", "1ms", "--address", server.address("admin"), *options).stdout
    assert b"bank" in text
    assert (b"private" in text, b"would merge" in text) == (shown, shown)


def test_a_reload_that_brings_the_first_token_hides_the_samples(serve):
    server = serve({"tenants": {"bank": {"rules": [_TRYING, _HOLDING]}}})
    stub_for(server).Process(request([{"k": "private 1"}, {"k": "private 2"}] * 2, tenant="bank"))
    assert "private" in server.admin("/status")[1]
    server.config["tenants"]["bank"]["token"] = "t"
    server.reload()
    code, text = server.admin("/status")
    assert code == 200 and "bank" in text and "private" not in text
