"""Annotations."""

from urllib.parse import unquote

import pytest
from report.samples import AWKWARD, failure, sample

from pytest_gpumem.report.annotations import github_annotations


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch):
    monkeypatch.setenv("GITHUB_WORKSPACE", str(tmp_path))


def annotate(root, **changes):
    """Return the level, properties and message, split up as GitHub's runner does."""
    [line] = github_annotations([sample(), sample("test_cache", **changes)], root)
    assert line.splitlines() == [line]
    _, command, message = line.split("::", 2)
    level, listed = command.split(" ", 1)
    pairs = (pair.split("=", 1) for pair in listed.split(","))
    return level, {key: unquote(value) for key, value in pairs}, unquote(message)


def test_paths_count_from_the_workspace_and_not_from_the_root_directory(tmp_path):
    level, properties, _ = annotate(tmp_path / "server", path="tests/test_a.py", line=12)
    assert (level, properties["file"], properties["line"]) == (
        "error",
        "server/tests/test_a.py",
        "12",
    )


def test_a_file_outside_the_workspace_is_not_named(tmp_path):
    assert list(annotate(tmp_path, path="../library/test_a.py")[1]) == ["title"]


@pytest.mark.parametrize("outcome", ["passed", "xfailed"])
def test_a_breach_that_failed_nothing_is_a_warning(tmp_path, outcome):
    assert annotate(tmp_path, outcome=outcome)[0] == "warning"


def test_outside_text_stays_text(tmp_path):
    text = f"{AWKWARD}%0A\r\n::warning,line=1::x"
    _, properties, message = annotate(
        tmp_path, nodeid=text, path="a,b::c.py", line=3, failures=[failure(text)], hints=["Try."]
    )
    assert properties == {"file": "a,b::c.py", "line": "3", "title": f"GPU memory: {text}"}
    assert message == f"{text}\n\nTry."
