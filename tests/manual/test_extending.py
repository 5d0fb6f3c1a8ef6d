"""A new rule and a new protocol, added to a copy of the package as CONTRIBUTING.md says."""

import json
import shutil
import socket

from tests.manual.pages import ROOT

RULE = """
from sidecar.chunk import pack
from sidecar.rules.base import Outcome
from sidecar.rules.edits import Editor

class Stamp(Editor, frozen=True, kw_only=True, tag="stamp"):
    text: str

    @property
    def overwrites(self):
        return ((b"stamp",),)

    def edit(self, chunk):
        return Outcome(chunk.write((b"stamp",), [pack(self.text)] * len(chunk))[0])
"""

OUTPUT = """
from sidecar import kernel
from sidecar.chunk import OURS, Packed
from sidecar.wire.lines import write_lines

class _Codec:
    def pack(self, chunk):
        return Packed(write_lines(chunk, as_json=True), len(chunk))

    def unpack(self, payload, tag):
        return kernel.read_lines(payload, True, tag, OURS)

def codec(to):
    return _Codec()
"""

INPUT = """
import asyncio

from sidecar.net.outputs.lines import codec

class Listener:
    def __init__(self, runtime, relay):
        self._address, self._relay = runtime.config.listen.lines.address, relay

    async def start(self):
        self._server = await asyncio.start_server(self._serve, self._address.host, self._address.port)

    async def _serve(self, stream, reply):
        def decode(message, bounds):
            return codec(None).unpack(message, b"")

        await self._relay.receive_call(lambda reservation: stream.read(), decode, None)
        reply.write(b"ok")

    async def stop_accepting(self):
        self._server.close()

    close = stop_accepting
"""


def register(file, line, addition):
    assert line in file.read_text()
    file.write_text(file.read_text().replace(line, addition + line))


def test_a_rule_is_one_file_and_one_line_and_a_relay_is_two_files_and_one_line(serve, tmp_path):
    package = shutil.copytree(ROOT / "sidecar", tmp_path / "copy/sidecar")
    (package / "rules/stamp.py").write_text(RULE)
    register(package / "rules/__init__.py", '"deduplicate", ', '"stamp", ')
    (package / "net/inputs/lines.py").write_text(INPUT)
    (package / "net/outputs/lines.py").write_text(OUTPUT)
    register(package / "config/listeners.py", "    otlp: ", "    lines: RelayOptions | None = None\n")

    rules = [{"type": "deduplicate"}, {"type": "stamp", "text": "seen"}]
    config = {"listen": {"lines": {"to": "stdout"}}, "tenants": {"default": {"rules": rules}}}
    server = serve(config, env={"PYTHONPATH": str(package.parent)})
    with socket.create_connection(("127.0.0.1", server.port("lines"))) as sender:
        sender.sendall(b'{"k": 1}\n{"k": 1}\n')
        sender.shutdown(socket.SHUT_WR)
        assert sender.recv(2) == b"ok"
    assert json.loads((server.folder / "stdout").read_text())["record"] == {"k": 1, "stamp": "seen"}
    assert server.metric("rule_received_records_total", rule="stamp") == 1
