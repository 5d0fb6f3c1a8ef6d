"""Warnings about a configuration that is valid but risky. `sidecar check` prints them, and the server logs them."""

from collections.abc import Iterator

from sidecar.config.listeners import ForwardListenerOptions, ListenerOptions, RelayOptions
from sidecar.config.options import Config

_REFUSED_RECORD = (
    "with no state folder, a record that the next hop refuses holds up its tenant; "
    "set state.dir to keep such records, or accept_loss: true to discard them"
)


def risks(config: Config) -> Iterator[tuple[str, dict[str, str]]]:
    """Yields each warning, with the place where it applies."""
    tenants = config.tenants.values()
    if not (config.state_options.has_folder or config.accept_loss):
        if config.counts:
            yield "with no state folder, a crash loses the counts of open summaries; set state.dir", {}
        for name, options in config.listen.enabled().items():
            if isinstance(options, RelayOptions) and options.to != "stdout":
                yield _REFUSED_RECORD, {"listener": name}
    has_tokens = any(tenant.tokens for tenant in tenants)
    for name, options in config.listen.enabled().items():
        if not isinstance(options, ListenerOptions) or all(address.is_local for address in options.addresses):
            continue
        has_key = isinstance(options, ForwardListenerOptions) and options.shared_key
        if not (has_key or (has_tokens and not options.trusted) or options.mutual_tls):
            yield "listening beyond loopback with no authentication; use tokens or mutual TLS", {"listener": name}
