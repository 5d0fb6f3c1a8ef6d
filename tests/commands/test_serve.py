"""`serve`, `check` and `--version`, as they start or refuse to."""

import json
import socket

import pytest

from tests.support.process import request, stub_for
from tests.support.programs import eventually
from tests.support.server import sidecar


@pytest.mark.parametrize("listener", ["grpc: {", "admin: {", "forward: {to: stdout, ", "otlp: {to: stdout, "])
def test_a_port_in_use_is_one_line(tmp_path, listener):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        (tmp_path / "c.yaml").write_text(f"listen: {{{listener}address: '{address}'}}}}")
        done = sidecar("serve", "-c", tmp_path / "c.yaml")
    assert (done.returncode, done.stderr.decode()) == (
        1,
        f"Error: cannot listen on {address}: Address already in use\n",
    )


def test_the_kernel_is_named_in_the_version_the_first_log_line_and_a_metric(serve):
    python = {"SIDECAR_KERNEL": "python"}
    assert b"(python kernel)" in sidecar("--version", env=python).stdout
    server = serve({}, python)
    assert '"kernel": "python"' in server.stderr.splitlines()[0]
    assert server.metric("build_info", kernel="python") == 1


@pytest.mark.parametrize("command", ["--version", "run", "--help"])
def test_a_kernel_that_does_not_exist_is_an_error(command):
    done = sidecar(command, env={"SIDECAR_KERNEL": "fortran"})
    assert (done.returncode, b"SIDECAR_KERNEL" in done.stderr) == (1, True)


def test_check_accepts_warns_and_refuses(tmp_path):
    path = tmp_path / "c.yaml"
    path.write_text("{state: false, tenants: {a: {rules: [{type: condense}]}}}")
    done = sidecar("check", "-c", path)
    assert (done.returncode, b"ok" in done.stdout, b"set state.dir" in done.stderr) == (0, True, True)
    path.write_text('tenants: {a: {"\\e[2J": 1}}')
    done = sidecar("check", "-c", path)
    assert (done.returncode, done.stderr.count(b"\n"), b"\x1b" in done.stderr) == (1, 1, False)


def test_the_log_names_a_field_that_never_works_once(serve):
    rule = {"type": "deduplicate", "unless": {"field": "status", "matches": "^5"}}
    server = serve({"listen": {"grpc": {}}, "tenants": {"default": {"rules": [rule]}}})
    stub = stub_for(server)
    for _ in range(3):
        stub.Process(request([{"status": 500, "log": "private"}] * 1000))
    server.stop()
    (line,) = (json.loads(line) for line in server.stderr.splitlines() if "no usable value" in line)
    assert [line[key] for key in ("tenant", "rule", "option", "field")] == [
        "default",
        "deduplicate",
        "unless",
        "status",
    ]
    assert "private" not in server.stderr


def test_a_tilde_is_the_home_folder(serve, tmp_path):
    serve({"state": {"dir": "~/kept"}}, env={"HOME": str(tmp_path)})
    assert list((tmp_path / "kept").iterdir())


def test_a_server_on_the_python_kernel_says_so_once(serve):
    server = serve({}, env={"SIDECAR_KERNEL": "python"})
    server.config["max_tenants"] = 7
    server.write_config()
    eventually(lambda: server.logged("reloaded"))
    assert len(server.logged("using the Python kernel")) == 1
