"""Warnings about a configuration that is valid but risky. `sidecar check` prints them, and the server logs them."""

from collections.abc import Iterator

from sidecar.config.listeners import ForwardListenerOptions, ListenerOptions
from sidecar.config.options import Config


def risks(config: Config) -> Iterator[tuple[str, dict[str, str]]]:
    """Yields each warning, with the place where it applies."""
    tenants = config.tenants.values()
    if not config.state.dir and any(rule.holds and not rule.dry_run for tenant in tenants for rule in tenant.rules):
        yield "rules hold records in memory only, so a crash would lose them; set state.dir", {}
    has_tokens = any(tenant.tokens for tenant in tenants)
    for name, options in config.listen.enabled().items():
        if not isinstance(options, ListenerOptions) or all(address.is_local for address in options.addresses):
            continue
        has_key = isinstance(options, ForwardListenerOptions) and options.shared_key
        if not (has_key or (has_tokens and not options.trusted) or options.mutual_tls):
            yield "listening beyond loopback with no authentication; use tokens or mutual TLS", {"listener": name}
