"""`sidecar serve`."""

import gc
import os
from pathlib import Path

import click

from sidecar import allocator
from sidecar.cli.options import config_option


@click.command("serve")
@config_option()
def command(config_path: Path | None) -> None:
    """Run the server. With no configuration it passes everything, on 127.0.0.1:50051."""
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # gRPC's own lines are neither structured nor limited

    allocator.tune()

    import uvloop

    from sidecar.server.startup import make_server

    async def serve() -> None:
        if server := await make_server(config_path):
            gc.freeze()  # what exists now lives for ever; a collection that walked it would delay a chunk
            await server.run()

    uvloop.run(serve())
