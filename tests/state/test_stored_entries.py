"""Stored output goes out as `to.entries` says now, whatever it said when the output was stored."""

import pytest

from tests.support import captures
from tests.support.forward import ForwardClient, event_time
from tests.support.programs import eventually
from tests.support.state import relay, stored


@pytest.mark.parametrize(("capture", "entries"), [("fwd_ack", "auto"), ("fwd_groups", "plain")])
def test_output_stored_in_fluent_bits_shape_goes_out_plain(serve, sink, capture, entries):
    sink.stop()
    server = serve(relay(sink, to={"spool_after": "10ms", "entries": "keep"}))
    with ForwardClient(server.port("forward")) as client:
        client.write(captures.capture(capture))
        assert "ack" in client.read()
    server.kill()
    server.config["listen"]["forward"]["to"]["entries"] = entries
    server.write_config()
    sink.start()
    server.start()
    eventually(lambda: not stored(server))
    wanted = [[event_time(line["sec"], line["nsec"]), line["record"]] for line in captures.expected(capture, "log")]
    assert [entry for _, sent, *_ in sink.frames for entry in sent] == wanted
