import pytest

from fusedops._attention import routes
from fusedops.fmha import _api


@pytest.fixture
def calls(monkeypatch):
    """The calls that reach the engine."""
    seen, attend = [], routes.attend
    for module in (routes, _api):
        monkeypatch.setattr(module, "attend", lambda call, *rest: seen.append(call) or attend(call, *rest))
    return seen
