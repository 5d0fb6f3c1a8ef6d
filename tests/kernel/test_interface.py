"""mypy checks callers against the Python kernel, so the compiled one must offer exactly the same."""

import inspect

from sidecar.kernel import python


def public(holder):
    members = inspect.getmembers(holder)
    return {name: value for name, value in members if not name.startswith("_") and not inspect.ismodule(value)}


def parameters(function):
    """Each one's name, and whether it is optional."""
    found = inspect.signature(function).parameters.values()
    return [(each.name, each.default is not each.empty) for each in found if each.name != "self"]


def test_kernels_offer_the_same_names_and_parameters(native):
    assert public(native).keys() == public(python).keys()
    for name, theirs in public(python).items():
        ours = getattr(native, name)
        assert parameters(ours) == parameters(theirs), name
        for member, value in public(theirs).items():
            assert callable(getattr(ours, member)) == callable(value), (name, member)
            if callable(value):
                assert parameters(getattr(ours, member)) == parameters(value), (name, member)
        methods = {member for member, value in public(ours).items() if callable(value)}
        assert methods <= public(theirs).keys(), name
