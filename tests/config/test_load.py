import codecs
import json
import os
from pathlib import Path

import pytest

from sidecar.config.load import load
from sidecar.errors import ConfigError
from tests.support.server import sidecar

GOOD = """\
max_size: 8MiB
tenants:
  shop:
    match: ["shop-*"]
    rules:
      - {type: deduplicate, fields: [log], window: 60s, missing: null}
"""


def loaded(tmp_path, content, **options):
    path = tmp_path / "rules.yaml"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return load(path, **options).config


def rule(text):
    return f"tenants: {{shop: {{rules: [{{type: remove, fields: [x]}}, {text}]}}}}"


@pytest.mark.parametrize(
    "variant",
    [
        GOOD.replace("\n", "\r\n"),
        codecs.BOM_UTF8 + GOOD.encode(),
        GOOD.encode("utf-16"),
        "\n\n---\n" + GOOD.replace("\n", "  \n\n") + "---\n",
        GOOD.replace("[log]", "log").replace('["shop-*"]', "shop-*"),
        GOOD.replace("null", '"null"').replace("60s", "1 min").replace("8MiB", "8Mi"),
        GOOD.replace("deduplicate", "Deduplicate").replace("[log]", "[$log]"),
    ],
)
def test_another_way_to_save_or_spell_it_is_the_same_configuration(tmp_path, variant):
    assert loaded(tmp_path, variant) == loaded(tmp_path, GOOD)


def test_an_empty_file_has_the_usual_listeners(tmp_path):
    listen = loaded(tmp_path, "# nothing yet\n").listen.enabled()
    assert {name: str(o.address) for name, o in listen.items()} == {
        "grpc": "127.0.0.1:50051",
        "admin": "127.0.0.1:9464",
    }


def test_names_that_old_yaml_would_take_for_something_else_stay_names(tmp_path):
    config = loaded(tmp_path, "tenants: {no: {match: [0123, 1:30, 2026-01-02, 42, <<]}, 7: {}, null: {}}")
    assert list(config.tenants) == ["no", "7", "null"]
    assert config.tenants["no"].match == ("0123", "1:30", "2026-01-02", "42", "<<")


def test_anchors_and_merges_work(tmp_path):
    text = "tenants: {a: {rules: [&r {type: deduplicate, limit: 2}]}, b: {rules: [{<<: *r, limit: 3, summary: yes}]}}"
    (merged,) = loaded(tmp_path, text).tenants["b"].rules
    assert (merged.limit, merged.summary) == (3, True)


def test_variables_expand_in_values_and_stay_text(tmp_path, monkeypatch):
    monkeypatch.setenv("TOKEN", "a: [b] ${C}")
    monkeypatch.setenv("LIMIT", "3")
    text = """
    max_size: ${ABSENT:-2MiB}
    tenants: {a: {token: "${TOKEN}", match: ["$${TOKEN}"], rules: [{type: deduplicate, limit: "${env:LIMIT}"}]}}
    """
    config = loaded(tmp_path, text)
    tenant = config.tenants["a"]
    assert (config.max_size, tenant.token, tenant.match, tenant.rules[0].limit) == (
        2 << 20,
        "a: [b] ${C}",
        ("${TOKEN}",),
        3,
    )


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (
            rule("{type: deduplicate, name: retries, windows: 5s}"),
            'tenant "shop", rule "retries": unknown option "windows"; did you mean "window"?',
        ),
        (rule("{type: dedupe}"), 'tenant "shop", rule 2 (dedupe): unknown type "dedupe"; did you mean "deduplicate"?'),
        (rule("{fields: [a]}"), 'rule 2: "type" is missing'),
        (rule("{type: deduplicate, window: soon}"), 'rule 2 (deduplicate), option "window": "soon" is not a duration'),
        (rule("{type: deduplicate, limit: 0}"), 'option "limit": expected a whole number >= 1'),
        (rule("{type: deduplicate, fields: [a, 'b[']}"), 'option "fields[1]": "b[" is not a path'),
        (rule("{type: deduplicate, normalize: [uuid]}"), 'unknown value "uuid"; did you mean "uuids"?'),
        (rule("{type: deduplicate, normalize: [{pattern: '(?=a)'}]}"), 'option "normalize[0]": not a pattern'),
        (rule("{type: deduplicate, fields: [a], ignore: [b]}"), "not both"),
        (
            rule("{type: deduplicate, when: {field: a, equal: 1}}"),
            'option "when": unknown option "equal"; did you mean "equals"?',
        ),
        (rule("{type: deduplicate, window: 1s, shared: true}"), 'option "shared": it needs "state.shared"'),
        (rule("{type: copy, to: a}"), '"from" is missing'),
        ("tenant: {}", 'unknown option "tenant"; did you mean "tenants"?'),
        ("tenants: [a]", '"tenants" must be a map'),
        ("tenants: {a: {match: [x]}, b: {match: [x]}}", '"x" already belongs to "a"'),
        ("tenants: {'a-*': {}}", 'use "match"'),
        (
            "tenants: {a: {token: '${NOT_SET_ANYWHERE}'}}",
            'option "token": the environment variable NOT_SET_ANYWHERE is not set',
        ),
        ("tenants: {a: {token_file: /no/such/file}}", "cannot read /no/such/file"),
        ("listen: {forward: {address: ':1'}}", 'option "listen.forward": "to" is missing'),
        (
            "{state: no, listen: {forward: {address: ':1', to: {address: 'a:2', spool_after: 2s}}}}",
            'it needs "state.dir"',
        ),
        ("listen: {forward: {address: ':1', to: 'a:2'}}", "to: {address: ...}"),
        ("listen: {grpc: {address: 50051}}", "expected an address"),
        ("max_size: 1MiB\nmax_size: 2MiB", 'line 2: "max_size" is given twice'),
        ("tenants:\n\ta: {}", "indent with spaces, not tabs"),
        ("a: [", "line 1"),
        ("- a", "expected one map of options"),
        ("max_size: café".encode("latin-1"), "not UTF-8"),
        ("a: " + "[" * 5000, "nested too deeply"),
        ("a: &a [*a]", "nested too deeply"),
        (
            "a0: &a0 [1]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(12)),
            "counting what aliases stand for",
        ),
        (
            "a0: &a0 {x: 1}\n" + "".join(f"a{n + 1}: &a{n + 1} {{<<: [{f'*a{n},' * 9}]}}\n" for n in range(12)),
            "counting what aliases stand for",
        ),
        ("max_size: !!python/object:os.system x", "line 1"),
        ("max_size: !!bool x", "line 1"),
        ('state: {dir: "C:\\U99999999"}', "use single quotes"),
        ("tenants: {a: {token: ${X}}}", "quote a ${VAR}"),
        ("tenants: {a: {token: '${X:?unset}'}}", "a variable is ${VAR} or"),
        ("tenants: {a: {token: *hunter2}}", "line 1: no such anchor; quote a leading *"),
        ("tenants:\n  a:\n    token:\n", 'line 3: "token" is empty'),
        ('tenants: {a: {token: "\\n"}}', "its token is blank"),
        ("listen: {forward: {address: ':1', to: {address: 'a:2', tls: }}}", '"tls" is empty'),
        (rule("{type: deduplicate, when: }"), '"when" is empty'),
        ("tenants: {a: {match: 'a-*, b-*'}}", "several names need brackets"),
        *(
            (rule(f"{{type: remove, fields: '{slip}'}}"), "for a field of that very name")
            for slip in ("password, token", "labels.*", "%vector.x", "\u201clog\u201d")
        ),
        ("listen: {grpc: {address: ':1'}, admin: {address: 'localhost:1'}}", 'is taken by "grpc"'),
        ("listen: {forward: {address: ':1', to: {address: 'localhost:1'}}}", "this very listener"),
        ("listen: {forward: {address: ':1', to: {address: 'fb.${ABSENT:-}.svc:2'}}}", "not a host name"),
        ("listen: {forward: {address: ':1', to: {address: 'a:2', tls: {server_name: a..b}}}}", "not a host name"),
        (f"listen: {{grpc: {{address: 'unix:/{'a' * 107}'}}}}", "at most 107 bytes"),
    ],
    ids=lambda value: "" if len(value) > 60 else None,
)
def test_an_error_names_the_file_the_place_and_the_way_out(tmp_path, content, message):
    with pytest.raises(ConfigError) as caught:
        loaded(tmp_path, content)
    assert str(caught.value).startswith(str(tmp_path / "rules.yaml"))
    assert message in str(caught.value)


def test_rules_can_be_loaded_where_the_secrets_are_not(tmp_path):
    text = "state: {shared: '${ABSENT}'}\ntenants: {a: {token_file: /absent, rules: [{type: deduplicate}]}}"
    assert len(loaded(tmp_path, text, rules_only=True).tenants["a"].rules) == 1


def test_a_folder_is_a_file_for_each_team(tmp_path):
    (tmp_path / "00-server.yml").write_text("max_size: 1MiB")
    (tmp_path / "a.yaml").write_text("tenants: {a: {}}")
    (tmp_path / "b.json").write_text('{\n\t"tenants": {"b": {"match": "\\ud83d\\ude00"}}\n}')
    (tmp_path / ".hidden.yaml").write_text("[")
    (tmp_path / "notes.txt").write_text("[")
    config = load(tmp_path).config
    assert (config.max_size, list(config.tenants)) == (1 << 20, ["a", "b"])
    assert config.tenants["b"].match == ("\U0001f600",)

    for content, message in [
        ("tenants: {c: {rule: []}}", 'tenant "c": unknown option'),
        ("tenant: {}", "unknown option"),
        ("tenants: {a: {}}", r'tenant "a" is also given in .*a\.yaml'),
    ]:
        (tmp_path / "c.yaml").write_text(content)
        with pytest.raises(ConfigError, match=rf"c\.yaml: {message}"):
            load(tmp_path)


@pytest.mark.parametrize("content", [b"", b"\xef\xbb\xbf\r\n", b"# nothing yet\n", b"---\n", b"{}"])
def test_check_refuses_an_empty_file_or_folder(tmp_path, content):
    (tmp_path / "config.yaml").write_bytes(content)
    for path in (tmp_path, tmp_path / "config.yaml"):
        done = sidecar("check", "-c", path)
        assert (done.returncode, done.stdout) == (1, b"") and b"it is empty" in done.stderr


@pytest.mark.parametrize(
    "content",
    [
        '// ours\n{"max_tenants": 5}',
        '{\n  // ours\n  "max_tenants": 5\n}',
        '{"max_tenants": 5, // ours\n "grace": "1s"}',
        '{"max_tenants": 5 // ours\n}',
        '{"grace": "1s" // ours\n}',
        '{/* ours */ "max_tenants": 5}',
        '{"tenants": {"a": {"rules": [\n// ours\n{"type": "condense"}]}}}',
        '{"tenants": {"a": {} //ours\n}}',
        '{"max_tenants": 5}\n// ours',
    ],
)
def test_a_comment_in_json_gets_an_explanation(tmp_path, content):
    (tmp_path / "config.json").write_text(content)
    with pytest.raises(ConfigError, match="no // or"):
        load(tmp_path / "config.json")


@pytest.mark.parametrize("name", ["config.jsonc", "config.yaml", "config"])
@pytest.mark.parametrize("content", ['{\n// ours\n"grace": "1s"}', '{"tenants":\n{}// ours\n}', "\n// ours\ngrace: 1s"])
def test_such_a_comment_is_explained_whatever_the_file_is_called(tmp_path, name, content):
    (tmp_path / name).write_text(content)
    with pytest.raises(ConfigError, match="if line 2 has a comment, start it with #"):
        load(tmp_path / name)


def test_what_is_no_regular_file_can_be_refused_as_empty():
    with pytest.raises(ConfigError, match="it is empty"):
        load(Path(os.devnull), refuse_empty=True)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_json_is_read_as_json(tmp_path, encoding):
    values = [1e-07, 1e22, 'x " // y /* z # \t', "é\u0909\x7f\x85😀"]
    document = {"exempt": {"field": "a", "in": values}, "tenants": {"<<": {}}}
    text = json.dumps(document, indent="\t", ensure_ascii=False).replace("\n", "\r\n")
    (tmp_path / "config.json").write_bytes(text.encode(encoding))
    config = load(tmp_path / "config.json").config
    assert (list(config.exempt.among), list(config.tenants)) == (values, ["<<"])


def test_yaml_reads_the_exponents_that_json_writers_use(tmp_path):
    assert loaded(tmp_path, "exempt: {field: a, in: [1e-07, 1e+06, 12e34]}").exempt.among == (1e-07, 1e6, "12e34")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'{"grace": "1s", "grace": "2s"}', '"grace" is given twice'),
        (b'{"grace": "1s",\n}', "line 2, column 1: Expecting property name|trailing comma"),
        (b'{"grace": "caf\xe9"}', "offset 14: not UTF-8"),
        (b'{"grace": ' + b"1" * 5000 + b"}", "too many digits"),
        (b'{"exempt": ' + b'{"not": ' * 100 + b"1" + b"}" * 101, "nested too deeply"),
        (b"[" * 100_000, "nested too deeply"),
        (b"[]", "expected one map"),
        (b"\xef\xbb\xbf\r\n", "it is empty"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_json_gets_its_cause(tmp_path, content, message):
    (tmp_path / "config.json").write_bytes(content)
    with pytest.raises(ConfigError, match=message):
        load(tmp_path / "config.json", refuse_empty=True)
