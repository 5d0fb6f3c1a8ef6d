"""A record's envelope is what its protocol sent apart from the fields that rules see.

What is stored keeps only the envelope of the original bytes, since a rule may have removed a secret from the fields.
"""

from sidecar import kernel
from sidecar.chunk import Origin
from sidecar.kernel.types import Envelope

# For the protobufs, these are the paths that hold the fields that rules see.
_VECTOR_VALUE = [(1, 1, 2, number) for number in range(1, 10) if number != 7] + [(1, 1, 2, 7, 1)]
_ENVELOPES: dict[str, Envelope] = {
    "forward": "entry",
    "grpc": "entry",
    "vector": [(1, 1, 1), *_VECTOR_VALUE],
    "otlp": [(2, number) for number in (2, 3, 5, 6, 9, 10, 12)],
}
_RESOURCE_FIELDS = [(1, 1)]
_SCOPE_FIELDS = [(1, 1), (1, 2), (1, 3)]


def envelope_for(listener: str) -> Envelope:
    return _ENVELOPES.get(listener, "none")


def bare_origin(origin: Origin, listener: str) -> Origin:
    """The origin without the original bytes of its context."""
    if listener != "otlp":
        return origin
    group = kernel.envelope_of(origin.group, _RESOURCE_FIELDS)
    return origin._replace(group=group, subgroup=kernel.envelope_of(origin.subgroup, _SCOPE_FIELDS))
