"""Stack traces in a file that a real shipper reads, joined by the sidecar."""

import pytest

from tests.support.traces import EVENTS, EVERY_LANGUAGE, LINES

ROUTES = {  # the folder in examples/, the sender, the receiver and the receiver's port
    "fluent-bit": ("fluent-bit/forward", "sender.yaml", "receiver.yaml", 24224),
    "vector": ("vector/native", "sender.yaml", "receiver.yaml", 6000),
    "fluentd": ("fluentd", "sender.conf", "receiver.conf", 24224),
}


def without_blank_lines(events):
    """Some shippers drop them."""
    return [event.replace("\n\n", "\n") for event in events]


@pytest.mark.parametrize("route", ROUTES)
def test_each_trace_arrives_as_one_record(pipeline, route):
    folder, sender, receiver, port = ROUTES[route]
    pipeline.write([*LINES, "INFO idle"])
    pipeline.shipper(f"{folder}/{receiver}", port)
    rules = [EVERY_LANGUAGE | {"timeout": "1m"}]
    pipeline.sidecar(f"{folder}/sidecar.yaml", lambda config: config["tenants"]["default"].update(rules=rules))
    pipeline.shipper(f"{folder}/{sender}")
    pipeline.wait_for(["INFO idle"])
    assert without_blank_lines(pipeline.lines()) == without_blank_lines([*EVENTS, "INFO idle"])
