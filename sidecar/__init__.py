"""Deduplicate logs beside Fluent Bit or Vector.

The public Python surface is `sidecar.client` and the messages in `sidecar.v1`. Every other module is private.
"""

__version__ = "0.2.0"
