"""The senders to next hops. A protocol's file is imported only if it is used, which keeps an idle server small."""

import importlib
from collections.abc import Callable

from sidecar.chunk import Codec
from sidecar.config.listeners import OutputOptions, RelayOptions
from sidecar.net.outputs.sender import Sender
from sidecar.net.outputs.stdout import StdoutSender
from sidecar.options.values import Address
from sidecar.wire.bridge import Bridge

_TO_STDOUT = OutputOptions(address=Address("stdout", None), max_frames=1, max_connections=1)


def next_hop(relay: RelayOptions) -> OutputOptions:
    return _TO_STDOUT if relay.to == "stdout" else relay.to


def codec(name: str, to: OutputOptions | None = None) -> Codec:
    """How the relay with this name packs its output. Without `to`, it serves to read stored output."""
    found: Codec = importlib.import_module(f"{__name__}.{name}").codec(to if to and to.type == name else None)
    return found


def bridge(name: str, to: OutputOptions) -> Bridge | None:
    """What converts the output of the relay with this name, if its next hop speaks another protocol."""
    return Bridge(codec(name), name, to.type) if to.type and to.type != name else None


def connect(name: str, to: OutputOptions, relay: Callable[[], RelayOptions]) -> Sender:
    """`relay` gives the listener's options as they are now."""
    if to is _TO_STDOUT:
        return StdoutSender(codec(name))
    found: Sender = importlib.import_module(f"{__name__}.{to.type or name}").sender(to, relay)
    return found
