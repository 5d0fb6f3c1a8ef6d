"""The short form of `make chaos`."""

import pytest

from tests.chaos.peers import PEERS
from tests.chaos.run import run


@pytest.mark.parametrize("protocol", PEERS)
def test_no_key_is_lost(protocol, tmp_path):
    result = run(protocol, tmp_path, kills=3, records=30_000)
    assert result.failures >= 3 and result.records >= 30_000
    assert result.lost == 0


def test_it_finds_the_keys_that_a_server_with_no_state_folder_loses(tmp_path):
    assert run("forward", tmp_path, kills=6, records=30_000, keep_state=False).lost > 0
