"""The faults that are somebody else's. Any other exception is a bug of ours."""


class SidecarError(Exception):
    """A fault that the user can mend. Commands print its message as one line and exit non-zero."""


class ConfigError(SidecarError):
    """The configuration is wrong. A server goes on with its last good one, if it has any."""


class MachineError(SidecarError):
    """The machine failed us, as when it has no file descriptor left. The same work may succeed later."""


class PeerError(SidecarError):
    """A peer sent something unusable. It rejects one request or one connection."""


class LimitError(PeerError):
    """A peer sent something past a configured limit, which the message names."""


class Unauthenticated(PeerError):
    """A peer showed no valid credentials."""


class Forbidden(PeerError):
    """A peer's credentials are valid, but not for the tenant that it named."""


class Busy(PeerError):
    """The server cannot take a request now. The sender must be told in a way that makes it try again."""
