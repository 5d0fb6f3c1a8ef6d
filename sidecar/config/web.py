"""The options of `sidecar web`."""

import ipaddress
from functools import cached_property
from typing import Annotated

import msgspec

from sidecar.config.listeners import ServerTls
from sidecar.options.values import Duration, Options, Positive, Size, Text, doc


class Proxy(Options, frozen=True, kw_only=True):
    """This proxy signs readers in. It must replace both headers in every request that it passes on."""

    addresses: Annotated[
        tuple[str, ...],
        doc("The proxy's IP addresses or networks. Anyone who connects from them can read any tenant.", min_length=1),
    ]
    tenants_header: Annotated[Text, doc("The header that lists a reader's tenants, with commas. `*` is all.")]
    user_header: Annotated[Text, doc("The header that names the reader, for the log.")] = "X-Forwarded-User"

    def __post_init__(self) -> None:
        try:
            _ = self.networks
        except ValueError:
            raise ValueError('each of "addresses" must look like 127.0.0.1 or 10.4.0.0/24') from None

    @cached_property
    def networks(self) -> list[ipaddress.IPv4Network | ipaddress.IPv6Network]:
        return [ipaddress.ip_network(each.strip()) for each in self.addresses]


class Web(Options, frozen=True, kw_only=True):
    """These options are for `sidecar web`. A server ignores them."""

    price: Annotated[
        Annotated[float, msgspec.Meta(ge=0, le=1e9)] | None, doc("What a GB (a billion bytes) of logs costs you.")
    ] = None
    proxy: Annotated[Proxy | None, doc("A proxy that is trusted to say which tenants a reader may see.")] = None
    tls: Annotated[ServerTls | None, doc("Serve the pages over TLS.")] = None
    max_searches: Annotated[Positive, doc("The most searches and sends at once. One reader may have half.")] = 4
    max_size: Annotated[Size, doc("A search stops once it has found this much JSON.")] = Size(64 << 20)
    timeout: Annotated[Duration, doc("A search or a send stops after this long.")] = Duration.parse("2m")
