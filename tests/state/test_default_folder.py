"""A server has a state folder unless it says otherwise."""

import os
import signal
from pathlib import Path

import grpc
import pytest

from sidecar.config.load import load, load_team
from sidecar.config.state_folder import state_folder
from sidecar.errors import ConfigError
from sidecar.state.database import lock, stored_records
from sidecar.v1.processor_pb2_grpc import ProcessorStub
from tests.support.process import request
from tests.support.programs import eventually, free_port
from tests.support.server import Server, local, sidecar
from tests.support.state import COLLECT, keyed, relay, send

HOLDING = "{type: aggregate, count_field: n}"


def plain_relay(sink, *rules, **options):
    config = relay(sink, *rules, **options)
    del config["state"]
    return config


def folder_of(server):
    return Path(server.logged("serving")[-1]["state"])


def written(path, text):
    path.parent.mkdir(exist_ok=True)
    path.write_text(text)
    return path


def test_held_records_and_pauses_outlive_a_kill_with_no_options(serve, sink):
    server = serve(plain_relay(sink, COLLECT | {"max_count": 3}))
    assert folder_of(server).is_relative_to(server.env["XDG_STATE_HOME"])
    assert folder_of(server).stat().st_mode & 0o777 == 0o700
    assert send(server, keyed("a", "b")) and server.admin("/pause?tenant=other&seconds=600", "POST")[0] == 200
    server.kill()
    assert send(server.start(), keyed("c")) and sink.records == [{"ks": ["a", "b", "c"]}]
    assert '"other"' in server.admin("/status")[1]


def test_a_refused_record_blocks_nothing_and_commands_find_it(serve, sink):
    server = serve(plain_relay(sink, to={"max_size": "1KiB"}))
    assert send(server, keyed("x" * 2000)) and send(server, keyed("a"))
    assert b"larger than to.max_size" in sidecar("dead-letters", "-c", server.path, env=server.env).stdout
    assert f"state folder: {folder_of(server)}\n" in sidecar("check", "-c", server.path, env=server.env).stdout.decode()


def test_a_reload_may_spell_the_folder_out_but_not_drop_it(serve, sink):
    server = serve(plain_relay(sink))
    server.config["state"] = {"dir": str(folder_of(server))}
    server.reload()
    assert server.metric("config_ok") == 1
    server.config["state"] = False
    server.reload()
    eventually(lambda: "a change to state.dir needs a restart" in server.stderr)


def add_a_listener_and_rename_the_file(server):
    server.config["listen"]["grpc"] = {"address": local(free_port())}
    server.path = server.path.with_name("renamed.yaml")


def move_the_listener(server):
    server.config["listen"]["forward"]["address"] = local(free_port())


@pytest.mark.parametrize("change", [add_a_listener_and_rename_the_file, move_the_listener])
def test_held_and_queued_records_follow_a_server_to_new_addresses(serve, sink, change):
    sink.stop()
    server = serve(plain_relay(sink, COLLECT | {"max_count": 3}, to={"spool_after": "10ms"}))
    assert send(server, keyed("a", "b", "c", "d", "e"))
    server.kill()
    earlier = folder_of(server)
    change(server)
    server.write_config()
    sink.start()
    assert send(server.start(), keyed("f"))
    eventually(lambda: {"ks": ["a", "b", "c"]} in sink.records and {"ks": ["d", "e", "f"]} in sink.records)
    assert list(earlier.parent.iterdir()) == [folder_of(server)] != [earlier]


def test_it_follows_a_server_whose_next_hop_a_reload_has_changed(serve, sink):
    server = serve(plain_relay(sink, COLLECT))
    assert send(server, keyed("a", "b"))
    server.config["listen"]["forward"]["to"]["address"] = local(free_port())
    server.reload()
    server.kill()
    move_the_listener(server)
    server.write_config()
    assert server.start().metric("rule_held_records") == 2


@pytest.mark.parametrize("is_running", [True, False])
def test_another_server_that_reads_the_same_file_keeps_its_folder(serve, sink, is_running):
    """One that has stopped is told apart by its next hop."""
    server = serve(plain_relay(sink, COLLECT))
    assert send(server, keyed("a", "b"))
    first, earlier = server.process, folder_of(server)
    if not is_running:
        server.kill()
        server.config["listen"]["forward"]["to"]["address"] = local(free_port())
    move_the_listener(server)
    server.config["listen"]["admin"]["address"] = local(free_port())
    first.send_signal(signal.SIGSTOP)  # or it would reload the file
    server.write_config()
    try:
        assert not server.start().metric("rule_held_records")
    finally:
        first.kill()
        first.wait()
    assert folder_of(server) != earlier and stored_records(earlier) == 2


def test_a_stopped_server_keeps_its_folder_from_one_that_differs_only_in_a_variable(serve):
    config = {"listen": {"grpc": {"address": "127.0.0.1:${PORT}"}}, "tenants": {"default": {"rules": [COLLECT]}}}
    server = serve(config, {"PORT": str(port := free_port())})
    with grpc.insecure_channel(local(port)) as channel:
        ProcessorStub(channel).Process(request(keyed("a", "b")))
    server.kill()
    earlier = folder_of(server)
    server.env["PORT"] = str(free_port())
    assert not server.start().metric("rule_held_records")
    assert server.logged("records are left") and stored_records(earlier) == 2


def test_a_start_makes_each_of_its_files_private(tmp_path):
    files = [written(tmp_path / name, "") for name in ("owner", "last-good-teams.json", "counts-0.log")]
    for file in files:
        file.chmod(0o660)
    lock(tmp_path).close()
    assert {file.stat().st_mode & 0o777 for file in files} == {0o600}


def test_of_two_earlier_folders_the_fuller_is_taken_and_the_other_is_named(serve, sink):
    first = serve(plain_relay(sink, COLLECT))
    second = serve(plain_relay(sink, COLLECT), {"XDG_STATE_HOME": first.env["XDG_STATE_HOME"]})
    assert send(first, keyed("a", "b")) and send(second, keyed("c"))
    first.kill()
    second.kill()
    other = folder_of(second)
    first.config["listen"]["grpc"] = {"address": second.address("forward")}
    first.write_config()
    (left,) = first.start().logged("records are left")
    assert (left["records"], left["dir"]) == (1, str(other)) and first.metric("rule_held_records") == 2


def test_a_server_that_cannot_make_it_refuses_to_start(tmp_path):
    server = Server(tmp_path, {})
    done = sidecar("serve", "-c", server.path, env={"XDG_STATE_HOME": str(server.path)})
    assert done.returncode == 1 and done.stderr.count(b"\n") == 1
    assert b'"state.dir"' in done.stderr and b'"state: false"' in done.stderr


def test_offline_commands_and_a_server_with_no_state_make_no_folder(serve, tmp_path):
    home = Path(os.environ["XDG_STATE_HOME"])
    path = written(tmp_path / "c.yaml", f"tenants: {{default: {{rules: [{HOLDING}]}}}}")
    codes = [sidecar(command, "-c", path, stdin=b"{}\n").returncode for command in ("check", "run", "dead-letters")]
    assert codes == [0, 0, 1]
    serve({"state": False}, {"XDG_STATE_HOME": str(home)})
    assert not list(home.iterdir())


def test_each_server_has_its_own_and_the_admin_listener_does_not_move_it(tmp_path):
    def folder(listen):
        return state_folder(load(written(tmp_path / "c.yaml", f"listen: {{{listen}}}")).config)

    addresses = ["127.0.0.1:1", "127.0.0.1:2", "127.0.0.2:1", "[::1]:1", "unix:/a/../b", "unix:/a/b"]
    folders = {folder(f"grpc: {{address: '{address}'}}") for address in addresses}
    assert len(folders) == len(addresses) and len({each.parent for each in folders}) == 1
    assert folder("grpc: {address: ':1'}") == folder("grpc: {address: ':1'}, admin: {address: ':2'}")


@pytest.mark.parametrize("state", ["", "true", "{}", "{max_size: 1MiB}", "{dir: null}"])
def test_these_spellings_give_the_default(tmp_path, state):
    config = load(written(tmp_path / "c.yaml", f"state: {state}")).config
    assert state_folder(config) == Path(os.environ["XDG_STATE_HOME"], "dedup-sidecar", "127.0.0.1-50051")


@pytest.mark.parametrize(
    "state", ["false", "off", "{dir: false}", "{dir: '${UNSET:-False}'}", "{dir: false, shared: 'redis://127.0.0.1:1'}"]
)
def test_with_no_folder_a_rule_that_holds_needs_accept_loss(tmp_path, state):
    path, text = tmp_path / "c.yaml", f"state: {state}\ntenants: {{a: {{rules: [{HOLDING}]}}}}\n"
    with pytest.raises(ConfigError, match=r'tenant "a", rule 1 .*accept_loss: true'):
        load(written(path, text))
    assert load(path, rules_only=True)
    assert load(written(path, text.replace("count_field", "dry_run: true, count_field")))
    config = load(written(path, f"{text}accept_loss: true")).config
    assert state_folder(config) is None and bool(config.state_options.shared) == ("shared" in state)


def test_a_teams_rule_that_holds_is_a_fault_of_its_file_alone(tmp_path):
    holder = written(tmp_path / "teams" / "holder.yaml", f"rules: [{HOLDING}]")
    written(tmp_path / "teams" / "shop.yaml", "rules: [{type: deduplicate}]")
    path, text = tmp_path / "c.yaml", f"state: false\ntenants_dir: {holder.parent}\n"
    config, _, teams = load(written(path, text))
    assert list(teams.problems) == ["holder"] and config.tenants["shop"].rules and not config.tenants["holder"].rules
    with pytest.raises(ConfigError, match="accept_loss"):
        load_team(holder, path)
    assert not load(written(path, f"{text}accept_loss: true")).teams.problems and load_team(holder, path)
