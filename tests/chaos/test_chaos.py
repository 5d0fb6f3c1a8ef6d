"""The short form of `make chaos`."""

import threading

import pytest

from tests.chaos.peers import PEERS
from tests.chaos.run import faults, run
from tests.support.calls import CallSink


@pytest.mark.parametrize("protocol", PEERS)
def test_no_key_is_lost(protocol, tmp_path):
    result = run(protocol, tmp_path, kills=3, records=30_000)
    assert result.failures >= 3 and result.records >= 30_000
    assert result.lost == 0


def test_it_finds_the_keys_that_a_server_with_no_state_folder_loses(tmp_path):
    """A kill can come when nothing is held, so it may take several runs."""
    runs = (run("forward", tmp_path / str(seed), 3, 30_000, seed, keep_state=False) for seed in range(15))
    assert any(result.lost for result in runs)


@pytest.mark.parametrize("protocol", PEERS)
def test_every_record_is_sent_on_or_can_be_recalled(protocol, tmp_path):
    result = run(protocol, tmp_path, kills=2, records=1500, retain=True)
    assert result.only_recalled > 1000 and not faults(result)


def test_a_next_hop_that_is_stopping_holds_no_call():
    """Nothing would wake that call's thread, so the run could not exit."""
    sink, answers = CallSink("otlp-grpc"), []
    sink.policy = lambda headers, body: "hold"
    sink.start().stop()
    late = threading.Thread(target=lambda: answers.append(sink._take({}, b"")), daemon=True)
    late.start()
    late.join(10)
    assert answers == [None]
