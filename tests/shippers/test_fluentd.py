"""Real Fluentd, from the files in examples/fluentd."""

import pytest

from tests.support.forward import ForwardClient, frame
from tests.support.programs import eventually, require


def lines(start, stop, width=0):
    return [f"order {number} was declined".ljust(width, ".") for number in range(start, stop)]


def setting(section, *settings):
    """A change that adds settings to a section."""

    def change(text):
        assert section in text
        return text.replace(section, "\n".join([section, *settings]))

    return change


@pytest.fixture(autouse=True)
def _fluentd():
    require("fluentd")


@pytest.mark.parametrize("compression", ["text", "gzip"])
def test_nothing_is_missing_when_the_sidecar_and_the_next_hop_are_killed(pipeline, compression):
    receiver = pipeline.shipper("fluentd/receiver.conf", 24224)
    server = pipeline.sidecar("fluentd/sidecar.yaml")
    pipeline.write(lines(0, 2000) * 2)
    pipeline.shipper("fluentd/sender.conf", change=setting("@type forward", f"compress {compression}"))
    pipeline.wait_for(lines(0, 2000))
    assert sorted(pipeline.lines()) == sorted(lines(0, 2000))

    receiver.kill()
    pipeline.write(lines(2000, 4000) * 2)
    eventually(lambda: server.metric("retries_total"), 60)
    server.kill()
    receiver.start()
    server.start()
    pipeline.wait_for(lines(0, 4000))
    assert not server.logged("asks for no acknowledgements")


def test_a_full_buffer_causes_no_dead_letter(pipeline):
    """Fluentd closes the connection while its buffer is full, and takes a little more after each flush."""
    small = setting("<buffer []>", "total_limit_size 64k", "chunk_limit_size 16k")
    receiver = pipeline.shipper("fluentd/receiver.conf", 24224, change=small)
    server = pipeline.sidecar(
        "fluentd/sidecar.yaml", lambda config: config.update(state={"dir": "state"}, tenant_from="team")
    )
    sent = lines(0, 160, width=8000)
    with ForwardClient(server.port("forward"), timeout=200) as client:
        for number, line in enumerate(sent):
            client.write(frame([{"log": line, "team": f"team-{number % 16}"}]))
        assert [client.read() for _ in sent] == [{"ack": "id"}] * len(sent)
    assert "BufferOverflowError" in receiver.log
    assert not server.logged("dead letter")
    pipeline.wait_for(sent)


def test_a_chunk_past_the_limit_is_refused_with_both_options_and_arrives_once_ours_is_raised(pipeline):
    pipeline.shipper("fluentd/receiver.conf", 24224)
    server = pipeline.sidecar("fluentd/sidecar.yaml", lambda config: config.update(limits={"chunk_size": "16KiB"}))
    pipeline.write(lines(0, 2000))
    pipeline.shipper("fluentd/sender.conf")
    cause = eventually(lambda: server.logged("refused a sender"), 60)[0]["cause"]
    assert "raise limits.chunk_size" in cause and "chunk_limit_size" in cause
    del server.config["limits"]
    server.stop()
    server.write_config()
    server.start()
    pipeline.wait_for(lines(0, 2000))
