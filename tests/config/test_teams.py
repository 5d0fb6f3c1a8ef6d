"""The files in `tenants_dir`, and `match` patterns."""

import fnmatch
import itertools
import json
import os
import random
from unittest import mock

import pytest

from sidecar.config import teams as teams_module
from sidecar.config.convert import convert
from sidecar.config.fallback import remember
from sidecar.config.load import load, read
from sidecar.config.names import TenantResolver, common_name, overlaps
from sidecar.config.options import Config
from tests.support.server import sidecar

CONDENSE = "rules: [{type: condense}]\n"
AUDIT = {"field": "audit", "exists": True}


@pytest.fixture
def platform(tmp_path):
    (tmp_path / "teams").mkdir()
    tenants = {
        "default": {"rules": [{"type": "deduplicate"}], "max_size": "8MiB", "exempt": AUDIT},
        "bank": {"match": ["bank-*", "loans"], "token": "secret", "paused": True},
    }
    (tmp_path / "config.yaml").write_text(json.dumps({"tenants_dir": str(tmp_path / "teams"), "tenants": tenants}))
    return tmp_path / "config.yaml"


def loaded(platform, teams=None, **files):
    for name, text in files.items():
        (platform.parent / "teams" / f"{name}.yaml").write_text(text)
    return load(platform, teams=teams)


def kinds(tenant):
    return [rule.kind for rule in tenant.rules]


def test_a_file_changes_the_entry_that_its_tenant_would_otherwise_get(platform):
    files = {"shop": CONDENSE + "max_size: 1MiB\nexempt: {field: a, exists: true}", "quiet": "retain: false"}
    tenants = loaded(platform, **files, bank=CONDENSE + "paused: false", **{"bank-eu": CONDENSE}).config.tenants
    assert (kinds(tenants["shop"]), tenants["shop"].max_size) == (["condense"], 1 << 20)
    assert [str(each.field) for each in tenants["shop"].exempt.any] == ["audit", "a"]
    assert (kinds(tenants["quiet"]), tenants["quiet"].max_size, tenants["quiet"].retain) == (
        ["deduplicate"],
        8 << 20,
        False,
    )
    assert (tenants["bank"].tokens, tenants["bank"].match, tenants["bank"].paused) == (
        [b"secret"],
        ("bank-*", "loans"),
        True,
    )
    assert (tenants["bank-eu"].tokens, tenants["bank-eu"].match) == ([], ())


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("rules: [{type: condnese}]", 'did you mean "condense"?'),
        ("rules: [", "line 1"),
        ("", "it is empty"),
        ("match: ['*']", 'cannot set "match"'),
        ("token: x", 'cannot set "token"'),
        ("token_file: /etc/hostname", 'cannot set "token_file"'),
        ("limits: {depth: 1}", 'cannot set "limits"'),
        ("listen: {}", 'cannot set "listen"'),
        ("tenants: {shop: {}}", 'cannot set "tenants"'),
        ("filters: []", 'unknown option "filters"; choose from rules, exempt, retain, paused, max_size, tests'),
        ("- type: condense", "such as `rules:`"),
        pytest.param(f"rules: [{'{type: condense},' * 101}]", "at most 100 rules", id="many"),
        ("max_size: 9MiB", "at most 8MiB"),
        ("exempt: {field: a, equals: '${HOME}'}", "cannot use ${VAR}"),
        ('exempt: {field: a, equals: "\\x24{HOME}"}', "cannot use ${VAR}"),
        ("rules: [{type: deduplicate, window: 1m, shared: true}]", "no shared store"),
        pytest.param("# " + "x" * 300_000, "larger than 256 KiB", id="large"),
    ],
)
def test_a_bad_file_leaves_its_tenant_its_last_good_rules_or_none(platform, text, message):
    config, _, teams = loaded(platform, shop=text, search=CONDENSE)
    assert list(teams.problems) == ["shop"] and message in teams.problems["shop"]
    assert (kinds(config.tenants["shop"]), kinds(config.tenants["search"])) == ([], ["condense"])

    good = loaded(platform, teams, shop=CONDENSE).config.tenants["shop"]
    assert not teams.problems
    assert loaded(platform, teams, shop=text).config.tenants["shop"] == good and list(teams.problems) == ["shop"]


HIDING = """\
rules:
  # remove the noise
  - {type: condense}
  - type: remove

    fields:
      - card
retain: false
"""


@pytest.mark.parametrize("form", [str.encode, lambda text: text.replace("\n", "\r\n").encode("utf-16")])
@pytest.mark.parametrize(
    ("old", "new", "is_known"),
    [
        ("condense", "condnse", True),
        ("condense", "oops", True),
        ("condense}", "condense", True),
        ("retain", "retian", True),
        ("false", "[", True),
        ("retain: false", "max_size: 1GiB", True),
        ("rules", "rule", True),
        ("rules:", "", True),
        ("type: remove", "type: remov", False),
        ("type: remove", "type:remove", False),
        ("fields", "feilds", False),
        ("- card", "- [card", False),
        ("condense}", "copy}", False),
    ],
)
def test_a_start_with_a_bad_file_still_hides_what_its_edits_hide(platform, form, old, new, is_known):
    platform.write_text(json.dumps(json.loads(platform.read_text()) | {"state": {"dir": str(platform.parent)}}))
    (file := platform.parent / "teams/shop.yaml").write_bytes(bad := form(HIDING.replace(old, new)))
    config, _, teams = load(platform)
    assert list(teams.problems) == ["shop"] and load(platform, teams=teams).config == config
    assert [rule.overwrites for rule in config.tenants["shop"].rules] == [((b"card",),)] * is_known
    assert teams.held_back == (set() if is_known else {"shop"})

    good = loaded(platform, teams, shop=HIDING).config
    file.write_bytes(bad)
    for _ in range(2):  # each start stores what the next one needs
        remember(read(platform), teams, platform.parent)
        config, _, teams = load(platform)
        assert config == good and list(teams.problems) == ["shop"] and not teams.held_back


HASHING = """\
rules:
  - type: remove
    fields:
      - card
      - password
  - type: fingerprint
    fields: [user]
    target: user
  - {type: deduplicate, fields: [fingerprint], when: {field: action, equals: copy}}
retain: false
"""


@pytest.mark.parametrize(
    ("old", "new", "is_known"),
    [
        ("retain", "retian", True),
        ("false", "[", True),
        ("when", "wehn", True),
        ("copy}}", "copy}", True),
        ("retain: false", "  - {type: dedupe, fields: [a]}", True),
        *(("      - password", f"{indent}- password", False) for indent in ("", " ", "  ", "    ", "\t")),
        *(("    target", f"{indent}target", False) for indent in ("", " ", "  ", "   ", "\t", "  - ")),
        ("type: remove", "type: redact", False),
        ("type: remove\n    fields:", "type: redact\n    fields: [", False),
        ("type: remove\n    ", "", False),
    ],
)
def test_a_slip_that_cuts_an_edit_short_is_noticed_and_a_rule_that_only_names_one_is_not(platform, old, new, is_known):
    config, _, teams = loaded(platform, shop=HASHING.replace(old, new))
    assert list(teams.problems) == ["shop"] and teams.held_back == (set() if is_known else {"shop"})
    hidden = [path for rule in config.tenants["shop"].rules for (path,) in rule.overwrites]
    assert hidden == [b"card", b"password", b"user"] * is_known


def test_check_needs_no_home(platform, monkeypatch):
    monkeypatch.setattr("platformdirs.user_state_path", mock.Mock(side_effect=RuntimeError))
    assert kinds(loaded(platform, shop=CONDENSE).config.tenants["shop"]) == ["condense"]


def test_a_teams_secret_is_not_stored(platform):
    teams = loaded(platform, shop="rules: [{type: fingerprint, key: s3cret}]", search=CONDENSE).teams
    remember(read(platform), teams, platform.parent)
    assert list(json.loads((platform.parent / teams_module.LAST_GOOD_FILE).read_text())) == ["search"]


def test_a_running_server_applies_the_edits_of_a_wrong_first_file(platform):
    teams = loaded(platform).teams
    for text in (HIDING + "oops: [", "rules: [{type: remove"):
        assert kinds(loaded(platform, teams, shop=text).config.tenants["shop"]) == ["remove"] and not teams.held_back


def test_a_wrong_first_file_changes_nothing_on_a_running_server(platform):
    before = loaded(platform, early="rules: [")
    for _ in range(2):
        tenants = loaded(platform, before.teams, late="rules: [").config.tenants
        assert (kinds(tenants["early"]), tenants["late"]) == ([], tenants["default"])
        assert list(before.teams.problems) == ["early", "late"]


@pytest.mark.parametrize("name", ["default", "loans", "shop ", "sh*", "(overflow)", "a\nb", os.fsdecode(b"\xff")])
def test_no_file_name_takes_over_the_logs_of_others(platform, name):
    config, _, teams = loaded(platform, **{name: CONDENSE})
    (problem,) = teams.problems.values()
    assert problem.isprintable() and {n: kinds(t) for n, t in config.tenants.items()} == {
        "default": ["deduplicate"],
        "bank": [],
    }


def test_two_files_for_one_tenant_a_folder_and_a_pipe_are_bad_files(platform):
    folder = platform.parent / "teams"
    (folder / "shop.json").write_text("{}")
    (folder / "folder.yaml").mkdir()
    os.mkfifo(folder / "pipe.yaml")
    (folder / "README.md").touch()
    assert sorted(loaded(platform, shop=CONDENSE).teams.problems) == ["folder", "pipe", "shop"]


def test_a_reload_parses_only_the_files_whose_content_has_changed(platform, monkeypatch):
    files = {f"team{number}": CONDENSE for number in range(20)}
    teams, parsed, parse = loaded(platform, **files).teams, [], teams_module._parse
    monkeypatch.setattr(teams_module, "_parse", lambda file, content: parsed.append(file.stem) or parse(file, content))
    (platform.parent / "teams/team0.yaml").unlink()
    del files["team0"]
    tenants = loaded(platform, teams, **files | {"team7": "rules: []"}).config.tenants
    assert parsed == ["team7"] and kinds(tenants["team7"]) == [] and "team0" not in tenants


def test_check_and_test_take_one_teams_file(platform, tmp_path):
    case = "tests: [{name: repeats, input: [{record: {a: 1}}, {record: {a: 1}}], output: [{a: 1}]}]\n"
    (file := tmp_path / "shop.yaml").write_bytes(
        f"\ufeffrules: [{{type: deduplicate}}]\r\nmax_size: 9MiB\r\n{case}".encode()
    )
    assert b"ok; tenant: shop, rules: 1" in sidecar("check", "--team", file).stdout
    assert b"1 passed" in sidecar("test", "--team", file).stdout
    assert b"at most 8MiB" in sidecar("check", "--team", file, "-c", platform).stderr
    file.write_text("limits: {depth: 1}\ntoken: x")
    for command in ("check", "test"):
        done = sidecar(command, "--team", file)
        assert done.returncode == 1 and b'cannot set "limits"' in done.stderr


@pytest.mark.parametrize("name", ["shop", "shop.yaml.txt", ".shop.yaml"])
def test_check_refuses_a_teams_file_that_the_server_would_skip(tmp_path, name):
    (tmp_path / name).write_text(CONDENSE)
    done = sidecar("check", "--team", tmp_path / name)
    assert done.returncode == 1 and b"the server skips" in done.stderr


def test_check_knows_whether_the_platform_has_a_shared_store(platform, tmp_path):
    (file := tmp_path / "shop.yaml").write_text("rules: [{type: deduplicate, window: 1m, shared: true}]")
    assert b"no shared store" in sidecar("check", "--team", file, "-c", platform).stderr
    platform.write_text("state: {shared: '${NOT_SET_ANYWHERE}'}")
    assert sidecar("check", "--team", file, "-c", platform).returncode == 0


@pytest.mark.parametrize("command", [["run", "-q"], ["explain"]])
def test_trying_rules_warns_of_a_bad_file_and_takes_one_teams_file(platform, command):
    loaded(platform, shop="rules: [{type: dedup}]", search="rules: [{type: deduplicate}]")
    platform.write_text(json.dumps(json.loads(platform.read_text()) | {"tenant_from": "team"}))
    search, lines = platform.parent / "teams/search.yaml", b'{"a": 1}\n' * 2 + b'{"audit": 1}\n' * 2

    def tried(*arguments):
        done = sidecar(*command, *arguments, stdin=lines)
        return done.stdout.count(b"result: kept" if command == ["explain"] else b"\n"), done.stderr.decode()

    kept, said = tried("-c", platform, "--tenant", "shop")
    assert kept == 4 and "a team's file is wrong" in said and 'shop.yaml: tenant "shop", rule 1' in said
    assert (tried("--team", search), tried("--team", search, "-c", platform)) == ((2, ""), (3, ""))
    assert "name it with --team" in tried("-c", search)[1]
    loaded(platform, shop="rules: [{type: remove, feilds: [a]}]")
    kept, said = tried("-c", platform)
    assert kept == 0 and "no telling which fields to hide" in said
    loaded(platform, bank="rules: [{type: remove, feilds: [a]}]")
    assert [tried("-c", platform, "--tenant", name)[0] for name in ("bank-eu", "search")] == [0, 3]


def test_check_names_every_bad_file_and_a_missing_folder(platform):
    loaded(platform, shop="x: 1", search="y: 1")
    done = sidecar("check", "-c", platform)
    assert (done.returncode, done.stdout) == (1, b"") and b"shop.yaml" in done.stderr and b"search.yaml" in done.stderr
    (platform.parent / "teams").rename(platform.parent / "gone")
    assert b'option "tenants_dir"' in sidecar("check", "-c", platform).stderr


def test_check_warns_when_two_entries_match_the_same_name(tmp_path):
    tenants = {"shop": {"match": ["shop-*"]}, "search": {"match": ["*-prod", "find"]}, "bank": {"match": ["bank"]}}
    (tmp_path / "config.yaml").write_text(json.dumps({"tenants": tenants}))
    done = sidecar("check", "-c", tmp_path / "config.yaml")
    (warning,) = done.stderr.decode().splitlines()
    assert done.returncode == 0 and '"shop-*" of "shop"' in warning and '"*-prod"' in warning


@pytest.mark.parametrize("seed", range(20))
def test_look_ups_and_overlaps_agree_with_trying_every_name(seed):
    choose = random.Random(seed)
    patterns = sorted({"".join(choose.choices("ab*?", k=choose.randint(1, 3))) for _ in range(8)})
    names = ["".join(letters) for length in range(7) for letters in itertools.product("ab", repeat=length)]
    config = convert({"tenants": {f"t{at}": {"match": [each]} for at, each in enumerate(patterns)}}, Config)
    resolver, matched = TenantResolver(config), {each: set(fnmatch.filter(names, each)) for each in patterns}
    for name in names:
        found = [each for each in patterns if name in matched[each]]
        best = name if name in found else max(found, key=len, default=None)
        assert resolver.look_up(name)[0] == (f"t{patterns.index(best)}" if best else "(unmatched)")
    pairs = [pair for pair in itertools.combinations(patterns, 2) if matched[pair[0]] & matched[pair[1]]]
    assert len(list(overlaps(config))) == len(pairs)
    assert all(fnmatch.fnmatchcase(common_name(*pair), each) for pair in pairs for each in pair)
