"""One chunk id with two answers: confirming one of them must not lose the other's records."""

import pytest

from sidecar.v1 import processor_pb2 as pb
from tests.support.process import kept, released, request, stub_for
from tests.support.programs import eventually
from tests.support.state import COLLECT, DEDUPLICATE, keyed


def test_a_restarted_caller_that_sends_more_under_an_old_id_loses_nothing(serve):
    rules = [DEDUPLICATE, COLLECT | {"max_count": 2, "when": {"field": "hold", "exists": True}}]
    stub = stub_for(serve({"tenants": {"default": {"rules": rules}}}))
    stub.Process(request([{"k": "x", "hold": 1}]))
    asked = {"chunk_id": "file:0", "will_confirm": True}
    never_shipped = stub.Process(request([{"k": "y", "hold": 1}, *keyed("a")], **asked))
    assert kept(never_shipped) == [{"ks": ["x", "y"]}, *keyed("a")]

    again = stub.Process(request([{"k": "y", "hold": 1}, *keyed("a", "b")], **asked))
    assert kept(again) == keyed("a", "b") and released(again) == [("default", "", {"ks": ["x", "y"]})]


@pytest.mark.parametrize("expired", [False, True])
def test_the_held_records_in_the_answer_to_a_late_copy_outlive_the_first_answers_confirmation(serve, expired):
    server = serve({"retry_window": "500ms", "tenants": {"default": {"rules": [COLLECT | {"max_count": 3}]}}})
    stub, sent = stub_for(server), request(keyed("a"), chunk_id="1", will_confirm=True)
    assert stub.Process(sent).counts.absorbed == 1
    stub.Process(request(keyed("b")))

    def is_processed_again():  # a copy that was delayed, and whose answer no one reads
        stub.Process(sent)
        return server.metric("rule_absorbed_records_total") == 3

    eventually(is_processed_again)
    eventually(lambda: not expired or server.metric("unconfirmed_answers_total"))
    assert released(stub.Flush(pb.FlushRequest(delivered=["1"]))) == [("default", "", {"ks": ["a", "b", "a"]})]
