from types import SimpleNamespace

from sidecar.chunk import Chunk, Record
from sidecar.engine.slices import FIRST_SCALE, rescale, slice_at

CHUNK = Chunk([Record(b"\x80")] * 1000)


def settled_records(tenants, tenant_seconds, record_seconds):
    owners = [SimpleNamespace(slice_scale=FIRST_SCALE) for _ in range(tenants)]
    for _ in range(30):
        piece = slice_at(CHUNK, 0, min(owner.slice_scale for owner in owners))
        present = owners[: len(piece)]
        rescale(present, piece, len(present) * tenant_seconds + len(piece) * record_seconds)
    return len(piece)


def test_the_fixed_cost_of_many_tenants_does_not_shrink_their_slices():
    assert settled_records(50, 0.0003, 0.000005) == 1000


def test_slow_rules_get_small_slices_even_among_many_tenants():
    assert settled_records(1, 0, 0.001) <= 10 and settled_records(50, 0, 0.001) <= 50
