import pytest

from torchvfa.solvers import working_set

pytest.register_assert_rewrite("tests.solvers.problems")


@pytest.fixture
def as_if_large(monkeypatch):
    """Send every problem down the route of large ones."""
    monkeypatch.setattr(working_set, "_SMALL", 0)


@pytest.fixture(params=["whole", "working set"])
def either_route(request):
    if request.param == "working set":
        request.getfixturevalue("as_if_large")
