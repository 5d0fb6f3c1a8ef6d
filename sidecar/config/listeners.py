"""The options of listeners and of their next hops."""

import ssl
from typing import Annotated, Literal

import msgspec

from sidecar.options.values import Address, Duration, File, Options, Positive, Size, Text, doc
from sidecar.text import decode


class _Tls(Options, frozen=True, kw_only=True):
    cert: Annotated[File | None, doc("The PEM file with the sidecar's certificate chain.")] = None
    key: Annotated[
        File | None, doc("The PEM file with the certificate's private key, which must not be encrypted.")
    ] = None
    ca: Annotated[
        File | None,
        doc("The PEM file with the certificate authorities to trust. On a listener, it turns on mutual TLS."),
    ] = None

    @property
    def context(self) -> ssl.SSLContext:
        context: ssl.SSLContext = self.__dict__["context"]
        return context

    def _load_files(self, context: ssl.SSLContext) -> None:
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
        self.__dict__["context"] = context


class ServerTls(_Tls, frozen=True, kw_only=True):
    """When a certificate file changes, new connections use the new file."""

    def __post_init__(self) -> None:
        if self.cert is None:
            raise ValueError('a listener needs "cert" and "key"')
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.verify_mode = ssl.CERT_REQUIRED if self.ca else ssl.CERT_NONE
        context.num_tickets = 0  # A resumed session would let a client in after its authority was removed.
        context.options |= ssl.OP_NO_TICKET
        self._load_files(context)


class ClientTls(_Tls, frozen=True, kw_only=True):
    """With `tls: {}`, the sidecar trusts the system's certificate authorities."""

    server_name: Annotated[
        str | None, doc("The name in the next hop's certificate, if it differs from the host in `address`.")
    ] = None

    def __post_init__(self) -> None:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        if self.ca is None:
            context.load_default_certs()
        self._load_files(context)


class OutputOptions(Options, frozen=True, kw_only=True):
    """The options that every kind of next hop takes."""

    address: Annotated[Address, doc("The address of the next hop.")]
    tls: Annotated[ClientTls | None, doc("Connect to the next hop with TLS.")] = None
    max_size: Annotated[Size, doc("The largest frame or request to send, before compression.")] = Size(4_000_000)
    spool_after: Annotated[
        Duration | None,
        doc(
            "If the next hop has not acknowledged output after this long, the sidecar stores it in the state folder "
            "and acknowledges the sender."
        ),
    ] = None
    timeout: Annotated[Duration, doc("How long to wait for the next hop's acknowledgement.")] = Duration.parse("30s")
    max_frames: Annotated[Positive, doc("How many batches may await acknowledgement on each connection.")] = 4
    max_connections: Annotated[Positive, doc("The most connections to the next hop.")] = 32

    def __post_init__(self) -> None:
        if self.max_size < 1024:
            raise ValueError('"max_size" must be at least 1KiB')

    @property
    def type(self) -> str | None:
        """The name of its protocol."""
        return tag if isinstance(tag := self.__struct_config__.tag, str) else None


class ForwardOutputOptions(OutputOptions, frozen=True, kw_only=True, tag="forward"):
    """The server that receives the output over the Forward protocol."""

    entries: Annotated[
        Literal["auto", "keep", "plain"],
        doc(
            "`auto` keeps Fluent Bit's metadata and groups for a next hop that reads them, and makes fields of them "
            "for any other. `plain` leaves them out. `keep` sends each entry as it arrived."
        ),
    ] = "auto"
    compression: Annotated[Literal["none", "gzip", "zstd"], doc("How to compress frames.")] = "none"
    shared_key: Annotated[Text | None, doc("The `shared_key` that the next hop expects.")] = None
    username: Annotated[str, doc("The user name that the next hop expects.")] = ""
    password: Annotated[str, doc("The password that the next hop expects.")] = ""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.username and not self.shared_key:
            raise ValueError('"username" is part of the handshake, which needs "shared_key"')


class CallOutputOptions(OutputOptions, frozen=True, kw_only=True, tag="vector"):
    """The server that receives the output over Vector's protocol."""

    compression: Annotated[Literal["none", "gzip"], doc("How to compress requests.")] = "none"
    headers: Annotated[dict[str, str], doc("Headers to add to each request, such as `authorization`.")] = {}
    header_files: Annotated[
        dict[str, File], doc("More headers, each with the file that holds its value, such as a mounted Secret.")
    ] = {}

    def __post_init__(self) -> None:
        super().__post_init__()
        headers = dict(self.headers)
        for name, file in self.header_files.items():
            if name.lower() in map(str.lower, headers):
                raise ValueError(f'header "{name}" is given twice')
            if not (value := decode(file.content).strip()):
                raise ValueError(f'{file} is empty, so header "{name}" has no value')
            headers[name] = value
        msgspec.structs.force_setattr(self, "headers", headers)
        for name, value in self.headers.items():
            plain_name = name.isascii() and name.replace("-", "").replace("_", "").isalnum()
            if not (plain_name and value.isascii() and value.isprintable()):
                raise ValueError(f'header "{name}" has a character that a header cannot hold')


class OtlpOutputOptions(CallOutputOptions, frozen=True, kw_only=True, tag="otlp"):
    """The server that receives the output over OTLP."""

    protocol: Annotated[Literal["grpc", "http"], doc("Whether to send over gRPC or HTTP.")] = "grpc"
    path: Annotated[str, doc("The URL path to post to, with `protocol: http`.", pattern=r"^/[!-~]*$")] = "/v1/logs"


class Endpoint(Options, frozen=True, kw_only=True):
    address: Annotated[Address, doc("The address to listen on.")]
    tls: Annotated[ServerTls | None, doc("Require TLS from clients.")] = None

    @property
    def addresses(self) -> list[Address]:
        return [self.address]

    @property
    def mutual_tls(self) -> bool:
        return bool(self.tls and self.tls.ca)


class AdminOptions(Endpoint, frozen=True, kw_only=True):
    """This listener serves metrics, health probes, and commands such as `sidecar top` and `sidecar pause`."""

    token: Annotated[
        Text | None,
        doc("The token that everything but metrics and probes then needs, even from loopback. Use `${VAR}`."),
    ] = None


class ListenerOptions(Endpoint, frozen=True, kw_only=True):
    """This listener serves the `Processor` gRPC API."""

    trusted: Annotated[
        bool,
        doc("Accept senders that have no token, even though tenants have tokens. Such a sender may name any tenant."),
    ] = False


class RelayOptions(ListenerOptions, frozen=True, kw_only=True):
    to: Annotated[
        ForwardOutputOptions | CallOutputOptions | OtlpOutputOptions | Literal["stdout"],
        doc(
            "Where the output goes: a next hop, or `stdout` as JSON lines. A next hop speaks the listener's protocol, "
            "unless its `type` is another of `forward`, `vector` and `otlp`."
        ),
    ]


class ForwardListenerOptions(RelayOptions, frozen=True, kw_only=True):
    """This listener receives logs from Fluent Bit, Fluentd and their client libraries."""

    shared_key: Annotated[Text | None, doc("Require senders to authenticate with this key.")] = None
    users: Annotated[dict[str, str], doc("The user names and passwords of senders that may write to any tenant.")] = {}

    def __post_init__(self) -> None:
        if self.users and not self.shared_key:
            raise ValueError('"users" are part of the handshake, which needs "shared_key"')


class VectorListenerOptions(RelayOptions, frozen=True, kw_only=True):
    """This listener receives logs from Vector's `vector` sink."""


class OtlpListenerOptions(RelayOptions, frozen=True, kw_only=True):
    """This listener receives OTLP logs over gRPC, HTTP or both, and passes metrics and traces through."""

    address: Annotated[Address | None, doc("The address to listen on for gRPC.")] = None  # type: ignore[assignment]
    http_address: Annotated[Address | None, doc("The address to listen on for HTTP.")] = None
    tenant_header: Annotated[
        str,
        doc(
            "The request header that names the tenant. It is passed on to the next hop, and rules read it as `$TAG`.",
            pattern=r"^[A-Za-z0-9_-]+$",
        ),
    ] = "X-Scope-OrgID"

    def __post_init__(self) -> None:
        if not self.addresses:
            raise ValueError('it needs "address", "http_address" or both')

    @property
    def addresses(self) -> list[Address]:
        return [address for address in (self.address, self.http_address) if address]


class Listen(Options, frozen=True, kw_only=True):
    """Give at least one listener. The others stay off."""

    grpc: Annotated[ListenerOptions | None, doc("Serves the `Processor` gRPC API.")] = None
    admin: Annotated[AdminOptions | None, doc("Serves metrics, health probes and the commands for operators.")] = None
    forward: Annotated[ForwardListenerOptions | None, doc("Receives logs from Fluent Bit and Fluentd.")] = None
    vector: Annotated[VectorListenerOptions | None, doc("Receives logs from Vector.")] = None
    otlp: Annotated[OtlpListenerOptions | None, doc("Receives OTLP logs.")] = None

    @classmethod
    def usual(cls) -> "Listen":
        return cls(
            grpc=ListenerOptions(address=Address("127.0.0.1", 50051)),
            admin=AdminOptions(address=Address("127.0.0.1", 9464)),
        )

    @property
    def admin_token(self) -> str:
        return (self.admin.token or "").strip() if self.admin else ""

    def enabled(self) -> dict[str, Endpoint]:
        return {name: options for name in self.__struct_fields__ if (options := getattr(self, name))}
