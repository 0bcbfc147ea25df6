import pytest

from fusedops._attention.backends.hopper.lists import choice
from fusedops._runtime.plan_cache import forget_plans
from tests.support.lists import WAYS


@pytest.fixture
def way(request, monkeypatch):
    """A target, and for `hopper` one of its two ways wherever that is possible."""
    prefers_bits = request.param == "bits"
    monkeypatch.setattr(choice, "prefers_bits", lambda p, backward: prefers_bits and choice.bits_are_possible(p))
    forget_plans()
    yield WAYS[request.param]
    forget_plans()
