"""The options of listeners and of their next hops."""

import ssl
from typing import Annotated, Literal

from sidecar.options.values import Address, Duration, File, Options, Positive, Size, Text, doc


class _Tls(Options, frozen=True, kw_only=True):
    cert: Annotated[File | None, doc("Our certificate chain, in PEM.")] = None
    key: Annotated[File | None, doc("Its private key, in PEM, not encrypted.")] = None
    ca: Annotated[
        File | None,
        doc(
            "The authorities that sign the peer's certificate. A listener with one demands a certificate (mutual TLS)."
        ),
    ] = None

    def _fill(self, context: ssl.SSLContext) -> ssl.SSLContext:
        if (self.cert is None) != (self.key is None):
            raise ValueError('"cert" and "key" go together')
        try:
            if self.cert and self.key:
                context.load_cert_chain(self.cert.path, self.key.path, password="")
        except OSError:
            raise ValueError(f"{self.cert} and {self.key} are not a PEM certificate and its plain key") from None
        try:
            if self.ca:
                context.load_verify_locations(self.ca.path)
        except OSError:
            raise ValueError(f"{self.ca} holds no PEM certificate") from None
        return context


class ServerTls(_Tls, frozen=True, kw_only=True):
    """TLS for a listener. Changed files apply to new connections."""

    def __post_init__(self) -> None:
        if self.cert is None:
            raise ValueError('a listener needs "cert" and "key"')
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.verify_mode = ssl.CERT_REQUIRED if self.ca else ssl.CERT_NONE
        context.num_tickets = 0  # a resumed session would outlive the withdrawal of its authority
        context.options |= ssl.OP_NO_TICKET
        self.__dict__["context"] = self._fill(context)

    @property
    def context(self) -> ssl.SSLContext:
        context: ssl.SSLContext = self.__dict__["context"]
        return context


class ClientTls(_Tls, frozen=True, kw_only=True):
    """TLS to a next hop. `tls: {}` trusts the system's authorities."""

    server_name: Annotated[str | None, doc("The name to expect in its certificate, if not the address's.")] = None

    def __post_init__(self) -> None:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        if self.ca is None:
            context.load_default_certs()
        self.__dict__["context"] = self._fill(context)

    @property
    def context(self) -> ssl.SSLContext:
        context: ssl.SSLContext = self.__dict__["context"]
        return context


class OutputOptions(Options, frozen=True, kw_only=True):
    """A next hop."""

    address: Annotated[Address, doc("Where it listens.")]
    tls: Annotated[ClientTls | None, doc("Speak TLS to it.")] = None
    max_size: Annotated[Size, doc("The largest frame to send, before compression.")] = Size(4_000_000)
    spool_after: Annotated[
        Duration | None,
        doc("Commit output still unacknowledged by then to the state folder, and acknowledge its senders."),
    ] = None
    timeout: Annotated[Duration, doc("How long to wait for an acknowledgement.")] = Duration.parse("30s")
    max_frames: Annotated[Positive, doc("Frames in flight for each tenant.")] = 4
    max_connections: Annotated[Positive, doc("Tenants sending at once.")] = 32

    def __post_init__(self) -> None:
        if self.max_size < 1024:
            raise ValueError('"max_size" must be at least 1KiB')


class ForwardOutputOptions(OutputOptions, frozen=True, kw_only=True):
    """A next hop that speaks Forward."""

    entries: Annotated[
        Literal["auto", "keep", "plain"],
        doc(
            "`plain` sends `[time, record]`, which every receiver reads, and leaves out Fluent Bit's metadata and "
            "groups. `keep` sends each entry as it came. `auto` is `plain`, but keeps any metadata and groups."
        ),
    ] = "auto"
    compression: Annotated[Literal["none", "gzip", "zstd"], doc("How to compress frames.")] = "none"
    shared_key: Annotated[Text | None, doc("Its handshake key.")] = None
    username: Annotated[str, doc("Our user name in its handshake.")] = ""
    password: Annotated[str, doc("Our password in its handshake.")] = ""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.username and not self.shared_key:
            raise ValueError('"username" is part of the handshake, which needs "shared_key"')


class CallOutputOptions(OutputOptions, frozen=True, kw_only=True):
    """A next hop that takes calls, as Vector's protocol and OTLP do."""

    compression: Annotated[Literal["none", "gzip"], doc("How to compress requests.")] = "none"
    headers: Annotated[dict[str, str], doc("Headers for each request, such as `authorization`.")] = {}

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, value in self.headers.items():
            plain_name = name.isascii() and name.replace("-", "").replace("_", "").isalnum()
            if not (plain_name and value.isascii() and value.isprintable()):
                raise ValueError(f'header "{name}" has a character that a header cannot hold')


class OtlpOutputOptions(CallOutputOptions, frozen=True, kw_only=True):
    """A next hop that speaks OTLP."""

    protocol: Annotated[Literal["grpc", "http"], doc("How to call it.")] = "grpc"
    path: Annotated[str, doc("The path to post to, over HTTP.", pattern=r"^/[!-~]*$")] = "/v1/logs"


class Endpoint(Options, frozen=True, kw_only=True):
    """The listener for metrics, probes and the `top` and `drain` commands."""

    address: Annotated[Address, doc("Where to listen.")]
    tls: Annotated[ServerTls | None, doc("Speak TLS.")] = None

    @property
    def addresses(self) -> list[Address]:
        return [self.address]

    @property
    def mutual_tls(self) -> bool:
        return bool(self.tls and self.tls.ca)


class ListenerOptions(Endpoint, frozen=True, kw_only=True):
    """The listener for the `Processor` API."""

    trusted: Annotated[
        bool, doc("Take senders with no token, and believe the tenant they name, even though tenants have tokens.")
    ] = False


class RelayOptions(ListenerOptions, frozen=True, kw_only=True):
    to: Annotated[OutputOptions | Literal["stdout"], doc("The next hop, or `stdout` for JSON lines.")]


class ForwardListenerOptions(RelayOptions, frozen=True, kw_only=True):
    """The listener for Fluent Bit, Fluentd and their client libraries."""

    to: Annotated[ForwardOutputOptions | Literal["stdout"], doc("The next hop, or `stdout` for JSON lines.")]
    shared_key: Annotated[Text | None, doc("Demand the handshake, with this key.")] = None
    users: Annotated[dict[str, str], doc("User names and passwords of senders that may write as any tenant.")] = {}

    def __post_init__(self) -> None:
        if self.users and not self.shared_key:
            raise ValueError('"users" are part of the handshake, which needs "shared_key"')


class VectorListenerOptions(RelayOptions, frozen=True, kw_only=True):
    """The listener for Vector's `vector` sink."""

    to: Annotated[CallOutputOptions | Literal["stdout"], doc("The next hop, or `stdout` for JSON lines.")]


class OtlpListenerOptions(RelayOptions, frozen=True, kw_only=True):
    """The listeners for OTLP logs."""

    address: Annotated[Address | None, doc("Where to listen for gRPC.")] = None  # type: ignore[assignment]
    http_address: Annotated[Address | None, doc("Where to listen for HTTP.")] = None
    to: Annotated[OtlpOutputOptions | Literal["stdout"], doc("The next hop, or `stdout` for JSON lines.")]
    tenant_header: Annotated[
        str, doc("The header that names the tenant. It goes onward, and reads as `$TAG`.", pattern=r"^[A-Za-z0-9_-]+$")
    ] = "X-Scope-OrgID"

    def __post_init__(self) -> None:
        if not self.addresses:
            raise ValueError('it needs "address", "http_address" or both')

    @property
    def addresses(self) -> list[Address]:
        return [address for address in (self.address, self.http_address) if address]


class Listen(Options, frozen=True, kw_only=True):
    """Each listener is optional."""

    grpc: Annotated[ListenerOptions | None, doc("The `Processor` API.")] = None
    admin: Annotated[Endpoint | None, doc("Metrics, probes, `top` and `drain`.")] = None
    forward: Annotated[ForwardListenerOptions | None, doc("The Forward relay.")] = None
    vector: Annotated[VectorListenerOptions | None, doc("The relay for Vector's own protocol.")] = None
    otlp: Annotated[OtlpListenerOptions | None, doc("The OTLP relay.")] = None

    @classmethod
    def usual(cls) -> "Listen":
        return cls(
            grpc=ListenerOptions(address=Address("127.0.0.1", 50051)),
            admin=Endpoint(address=Address("127.0.0.1", 9464)),
        )

    def enabled(self) -> dict[str, Endpoint]:
        return {name: options for name in self.__struct_fields__ if (options := getattr(self, name))}
