"""A server that relays one protocol, with its next hop, behind one interface for every protocol.

Records travel as `{"attributes": fields}`, which all protocols can carry, with their tenant's name in `ns`.
"""

import ssl

import grpc
import trustme

from tests.support import calls
from tests.support.forward import ForwardClient, ForwardSink
from tests.support.server import Server

PROTOCOLS = ["forward", *calls.PROTOCOLS]
DEDUPLICATE = {"type": "deduplicate", "fields": ["attributes.k"]}


def wrapped(records, tenant="t"):
    return [{"attributes": {"ns": tenant, **record}} for record in records]


def unwrapped(record):
    return record.get("attributes", {}) | {key: value for key, value in record.items() if key != "attributes"}


def sink_for(protocol, **options):
    return ForwardSink(**options) if protocol == "forward" else calls.CallSink(protocol, **options)


class Relay:
    def __init__(self, folder, protocol, config=None, *, listen=None, to=None, sink=None, env=None):
        """`listen` and `to` are more options for the listener and its next hop. By default it deduplicates on `k`."""
        self.protocol, self.listener = protocol, protocol.partition("-")[0]
        self.sink = sink or sink_for(protocol)
        config = {"tenant_from": "attributes.ns", "tenants": {"default": {"rules": [DEDUPLICATE]}}, **(config or {})}
        self.options = {"to": self.sink.to | (to or {}), **(listen or {})}
        self.server = Server(folder, config | {"listen": {self.listener: self.options}}, env)
        self.address = self.options["http_address" if protocol == "otlp-http" else "address"]

    def start(self):
        self.sink.start()
        self.server.start()
        return self

    def stop(self):
        self.server.kill()
        self.sink.stop()
        assert "Traceback" not in self.server.stderr and '"exception"' not in self.server.stderr, self.server.stderr

    def client(self, timeout=60, tls=None):
        if self.protocol != "forward":
            return calls.CallClient(self.protocol, self.address, timeout, tls)
        host, _, rest = self.address.partition(":")
        return ForwardClient(rest if host == "unix" else int(rest), timeout, tls)

    def send(self, records, tenant="t", **options):
        """On a connection of its own. True if they are acknowledged."""
        try:
            with self.client(**options) as client:
                return client.send(wrapped(records, tenant))
        except OSError:
            return False

    def received(self, tenant="t"):
        records = [unwrapped(record) for record in self.sink.records if isinstance(record, dict)]
        return [record for record in records if record.pop("ns", None) == tenant]

    def decide(self, policy):
        """Set the next hop's policy, as a function of a frame's records."""
        if self.protocol == "forward":
            self.sink.policy = lambda _, entries: policy([unwrapped(record) for _, record in entries])
        else:
            self.sink.policy = lambda _, body: policy(list(map(unwrapped, calls.decode(self.protocol, body))))

    def refusals(self, reason):
        return self.server.metric("refusals_total", reason=reason)


class Authority:
    """A certificate authority and one certificate that it signed, in the forms that configs and peers take."""

    def __init__(self):
        self._ca = trustme.CA()
        self._leaf = self._ca.issue_cert("localhost", "127.0.0.1")
        self.ca = self._ca.cert_pem.bytes()
        self.cert, self.key = self._leaf.cert_chain_pems[0].bytes(), self._leaf.private_key_pem.bytes()

    def files(self, folder, *names):
        """Write some of "ca", "cert" and "key", and return them as `tls` options."""
        for name in names:
            (folder / f"{name}.pem").write_bytes(getattr(self, name))
        return {name: str(folder / f"{name}.pem") for name in names}

    def for_client(self, protocol, identity=None):
        """Trusts this authority, and shows the certificate of the authority `identity`."""
        if protocol in ("grpc", "vector", "otlp-grpc"):
            return grpc.ssl_channel_credentials(self.ca, *([identity.key, identity.cert] if identity else []))
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        self._ca.configure_trust(context)
        if identity:
            identity._leaf.configure_cert(context)
        return context

    def for_server(self, protocol, clients=None):
        """Shows this certificate, and demands one from the authority `clients`."""
        if protocol in ("vector", "otlp-grpc"):
            return grpc.ssl_server_credentials([(self.key, self.cert)], clients and clients.ca, bool(clients))
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self._leaf.configure_cert(context)
        if clients:
            clients._ca.configure_trust(context)
            context.verify_mode = ssl.CERT_REQUIRED
        return context
