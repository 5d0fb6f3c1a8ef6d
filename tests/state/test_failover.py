"""A Valkey primary that is demoted, behind an address that then leads to the new one."""

import contextlib
import select
import socket
import socketserver
import threading

from tests.support.programs import eventually
from tests.support.valkey import Valkey


class Service(socketserver.ThreadingTCPServer):
    """As with a Kubernetes Service, a connection stays with the store that it first reached."""

    daemon_threads, port = True, None

    def finish_request(self, client, _address):
        with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", self.port)) as store:
            while data := (source := select.select([client, store], [], [])[0][0]).recv(65536):
                (store if source is client else client).sendall(data)


def test_a_pause_spreads_after_a_failover(serve, tmp_path):
    with contextlib.ExitStack() as stack:
        old, new = (Valkey(tmp_path / name).start() for name in ("old", "new"))
        stack.callback(old.kill)
        stack.callback(new.kill)
        service = stack.enter_context(Service(("127.0.0.1", 0), None))
        service.port = old.port
        threading.Thread(target=service.serve_forever, daemon=True).start()
        stack.callback(service.shutdown)
        servers = [serve({"state": {"shared": f"redis://127.0.0.1:{service.server_address[1]}"}}) for _ in range(2)]
        eventually(lambda: all(server.metric("shared_up") for server in servers))

        old.ask("replicaof", "127.0.0.1", new.port)
        eventually(lambda: not any(server.metric("shared_up") for server in servers))
        assert servers[0].admin("/pause?tenant=shop&seconds=600", "POST")[0] == 200
        service.port = new.port
        eventually(lambda: servers[1].metric("tenant_paused_seconds", tenant="shop"))
        assert new.ask("scard", "dedup:pauses") == "1"
