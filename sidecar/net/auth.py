"""Which tenant a request may speak for."""

import hashlib
import hmac

from sidecar.config.listeners import ListenerOptions
from sidecar.config.options import Config
from sidecar.errors import Forbidden, LimitError, Unauthenticated


class Authenticator:
    def __init__(self, config: Config) -> None:
        self._longest = config.limits.tenant_length
        self.tokens = [(token, name) for name, tenant in config.tenants.items() for token in tenant.tokens]
        self._digests = [(hashlib.sha256(token).digest(), name) for token, name in self.tokens]

    def tenant_for(self, options: ListenerOptions, authorization: str, named: str) -> str:
        """`named` is the tenant that the request claims. The result is empty if its records are to name their own."""
        if len(named.encode(errors="replace")) > self._longest:
            raise LimitError(f"the tenant is longer than limits.tenant_length ({self._longest} bytes)")
        if not self.tokens:
            return named
        scheme, _, token = authorization.encode(errors="replace").partition(b" ")
        owner = self._owner_of(token.strip()) if scheme.lower() == b"bearer" else None
        if owner is None and (authorization or not options.trusted):
            raise Unauthenticated("a tenant's token is needed, as `authorization: Bearer TOKEN`")
        if owner and named and named != owner:
            raise Forbidden("the token belongs to another tenant")
        return owner or named

    def _owner_of(self, token: bytes) -> str | None:
        """It takes the same time whichever token matches, and however much of one does."""
        shown, owner = hashlib.sha256(token).digest(), None
        for digest, name in self._digests:
            if hmac.compare_digest(shown, digest):
                owner = name
        return owner
