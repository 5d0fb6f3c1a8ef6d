"""`sidecar run` lets no removed or overwritten value out, whatever the mix of lines."""

import json

import pytest

from sidecar.config.convert import convert
from sidecar.config.options import Tenant
from sidecar.kernel.types import Bounds
from sidecar.offline.formats import Decoder
from sidecar.offline.formats.hidden import HiddenFields
from tests.support.rules import sidecar

REMOVE = {"type": "remove", "fields": ["password", "contraseña"]}
HASH = {"type": "fingerprint", "fields": ["password"], "target": "password"}
OVERWRITE = {"type": "copy", "from": "log", "to": "password"}
TEXT = b"starting\n\nlistening\nready\n"
FILES = {
    "text": TEXT * 3,
    "jsonl": b'{"log":"up"}\n' * 9,
    "cri": b"2026-03-02T09:00:00Z stdout P a\n2026-03-02T09:00:00Z stdout F b\n" * 4,
    "tap": b'{"time":null,"tenant":"t","tag":"","record":{"log":"up"}}\n' * 9,
    "otlp": b'{"resourceLogs":[{"scopeLogs":[{"logRecords":[{"body":{"stringValue":"up"}}]}]}]}\n' * 9,
}
UNREADABLE = [
    b'{"password":"hunter2","log":"cut sh',
    b'ort","password": "hunter2"}',
    b'INFO {"password":"hunter2"}',
    b'INFO "{\\"password\\":\\"hunter2\\"}"',
    b'  "password" : "hunter2",',
    b'[{"password":"hunter2"}]',
    b'{"contrase\\u00f1a":"hunter2"',
    b'{"key":"password","value":{"stringValue":"hunter2"}',
    b'{"password":"hunter2","deep":' + b"[" * 2000 + b"]" * 2000 + b"}",
]


def run(tmp_path, rule, content, *arguments):
    (tmp_path / "c.yaml").write_text(json.dumps({"tenants": {"t": {"rules": [rule]}}}))
    (tmp_path / "in").write_bytes(content)
    return sidecar("run", "-q", "-c", "c.yaml", *arguments, "in", cwd=tmp_path)


def test_json_lines_among_text_lose_the_field_and_stay_json(tmp_path):
    objects = b'{"log":"a","password":"hunter2"}\r\n {"pass\\u0077ord":"hunter2"}{"n":2,"password":NaN}\n{"n": 1}\n'
    kept = b'{"log":"a"}\r\n{}\n{"n":2}\n{"n": 1}\n'
    text = TEXT * 10_000  # more than the start of the file, which decides its format
    assert run(tmp_path, REMOVE, text + objects + TEXT) == (0, (text + kept + TEXT).decode(), "")


@pytest.mark.parametrize("rule", [HASH, OVERWRITE], ids=["fingerprint", "copy"])
def test_a_json_line_among_text_has_its_field_overwritten(tmp_path, rule):
    status, out, _ = run(tmp_path, rule, TEXT + b'{"log":"a","password":"hunter2"}\n')
    assert status == 0 and "hunter2" not in out and list(json.loads(out.splitlines()[-1])) == ["log", "password"]


@pytest.mark.parametrize("kind", FILES)
@pytest.mark.parametrize("line", UNREADABLE, ids=range(len(UNREADABLE)))
def test_an_unreadable_line_with_the_field_is_left_out_of_any_format(kind, line):
    def read(content):
        decoder = Decoder(None, b"", Bounds(), HiddenFields(convert({"rules": [REMOVE]}, Tenant).rules))
        out = b"".join(decoder.encode(chunk) for _, chunk in decoder.chunks("in", iter([content])))
        return out, decoder.withheld.count

    clean, _ = read(FILES[kind] * 2)
    assert read(FILES[kind] + line + b"\n" + FILES[kind]) == (clean, 1)


def test_a_line_that_is_left_out_is_named_and_fails_the_run(tmp_path):
    content = TEXT + UNREADABLE[0] + b"\n" + TEXT
    status, out, err = run(tmp_path, REMOVE, content)
    assert (status, out) == (1, (TEXT * 2).decode()) and "in line 5." in err and "hunter2" not in err
    assert run(tmp_path, REMOVE, content, "--format", "text") == (0, content.decode(), "")
    assert run(tmp_path, REMOVE | {"dry_run": True}, content) == (0, content.decode(), "")


def test_text_among_json_passes_unless_a_rule_hides_log(tmp_path):
    content = FILES["jsonl"] + b"login hunter2\n"
    assert run(tmp_path, REMOVE, content) == (0, content.decode(), "")
    assert run(tmp_path, {"type": "remove", "fields": ["log"]}, content)[:2] == (1, "{}\n" * 9)
