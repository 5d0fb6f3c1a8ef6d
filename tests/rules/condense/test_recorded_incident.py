"""`condense`, with no options, keeps the answers that a recorded incident's logs give, at a fraction of the bytes."""

import pytest

from bench.incident import questions, recording
from sidecar import kernel


@pytest.mark.skipif(kernel.NAME != "native", reason="the recording is too long for the Python kernel")
def test_every_target_is_met_on_the_recorded_incident():
    answers = list(questions.ask(recording.read(), {}))
    assert {answer.source for answer in answers} == {"nginx", "storefront", "orders", "postgres", "all"}
    assert [answer for answer in answers if not answer.met] == []
