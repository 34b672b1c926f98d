import pytest
from baselines.repository import Git, isolate_git


@pytest.fixture
def git(suite, monkeypatch):
    """The user's project, as a repository."""
    isolate_git(monkeypatch)
    return Git(suite.path)
