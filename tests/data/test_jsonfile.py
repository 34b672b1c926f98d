import json
import os
import stat
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pytest_gpumem.data import jsonfile
from pytest_gpumem.data.jsonfile import DamagedFile

DOCUMENT = {"format": 1, "tests": [{"nodeid": "tést[😀]", "peak": -15, "x": [None, True, 1.5e-7]}]}
TEXT = json.dumps(DOCUMENT, indent=2, ensure_ascii=False)


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_encodings_and_line_ends_read_the_same(encoding, line_end):
    assert jsonfile.parse(TEXT.replace("\n", line_end).encode(encoding), "f") == DOCUMENT


@settings(max_examples=50, derandomize=True, deadline=None, database=None)
@given(
    st.recursive(
        st.none()
        | st.integers()
        | st.floats(allow_nan=False, allow_infinity=False)
        | st.text("a<="),
        lambda inner: st.lists(inner) | st.dictionaries(st.text('NaN"\\\r\n'), inner),
        max_leaves=10,
    )
)
def test_any_document_comes_back(document):
    assert jsonfile.parse(json.dumps([document], indent=1).encode(), "f") == [document]


@pytest.mark.parametrize("text", [TEXT, json.dumps(DOCUMENT)], ids=["indented", "escaped"])
def test_a_file_cut_at_any_byte_says_so(text):
    data = text.encode()
    for length in range(1, len(data)):
        with pytest.raises(DamagedFile, match=r"^f, line \d+: the file is cut short"):
            jsonfile.parse(data[:length], "f")


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b" \n", "f: the file is empty"),
        (b'{\r\n<<<<<<< HEAD\r\n"a": 1\r\n=======\r\n}', "f, line 2: has merge conflict markers"),
        (b'{"a": {"b": 1, "c": 2, "b": 3}}', "f: the key 'b' appears twice"),
        (b'{"NaN": "NaN",\n"b": NaN}', "f, line 2: NaN is not a finite number"),
        (b"[1,\n\n-Infinity]", "f, line 3: -Infinity is not a finite number"),
        (b"[1e999]", "f, line 1: 1e999 is not a finite number"),
        (b'{\n"a": "caf\xe9"}', "f, line 2: the file is not UTF-8 text"),
        (b'{"a": [1, 2],\n}', "trailing comma"),
        (
            b'{"a": 1,\n  // raised\n"b": 2}',
            "f, line 2, column 3: not valid JSON: it allows no comm",
        ),
        (b"```json\n{}\n```", "remove the Markdown fence"),
        (b'{"a" 1}', "f, line 1, column 6: not valid JSON"),
        (b'{"a": "\\uzzzz", "b": 1}', "not valid JSON"),
        (b"{}\n{}", "f, line 2, column 1: not valid JSON: Extra data"),
        (b"PK\x03\x04\xff", "f: is a compressed archive"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
)
def test_damage_is_named(data, message):
    with pytest.raises(DamagedFile) as caught:
        jsonfile.parse(data, "f")
    assert message in str(caught.value)


def test_nesting_limit():
    assert jsonfile.parse(b"[" * 64 + b"]" * 64, "f")
    for depth in (65, 1_000_000):
        with pytest.raises(DamagedFile, match="limit of 64 levels"):
            jsonfile.parse(b"[" * depth + b"]" * depth, "f")


def test_size_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(jsonfile, "MAX_SIZE", 4)
    path = tmp_path / "big.json"
    path.write_text("[12]")
    assert jsonfile.read(path) == [12]
    path.write_text("[123]")
    with pytest.raises(DamagedFile, match=r"big\.json: 5 bytes is above the limit of 4"):
        jsonfile.read(path)


def test_a_missing_file_and_a_folder_are_named(tmp_path):
    with pytest.raises(DamagedFile, match=r"gone\.json: no such file"):
        jsonfile.read(tmp_path / "gone.json")
    with pytest.raises(DamagedFile, match=f"{tmp_path.name}: cannot be read"):
        jsonfile.read(tmp_path)


@pytest.mark.parametrize(
    ("document", "message"),
    [
        ([], 'with a "format" key'),
        ({}, 'with a "format" key'),
        ({"format": "1"}, 'whole number from 1, not "1"'),
        ({"format": True}, "not true"),
        ({"format": 1.5}, "not 1.5"),
        ({"format": 0}, "not 0"),
        ({"format": 3}, "reads up to 2; upgrade pytest-gpumem"),
    ],
)
def test_format_is_checked(document, message):
    assert jsonfile.check_format({"format": 2}, "f", newest=2) == {"format": 2}
    with pytest.raises(DamagedFile, match=message):
        jsonfile.check_format(document, "f", newest=2)


def test_writing_makes_folders_and_ordinary_permissions(tmp_path):
    ordinary, path = tmp_path / "ordinary", tmp_path / "a" / "b" / "f.json"
    ordinary.touch()
    jsonfile.write_atomically(path, "é\n")
    assert path.read_bytes() == b"\xc3\xa9\n"
    assert path.stat().st_mode == ordinary.stat().st_mode


def test_rewriting_keeps_permissions_and_links(tmp_path):
    path, link = tmp_path / "f.json", tmp_path / "link.json"
    path.touch(0o640)
    link.symlink_to(path)
    jsonfile.write_atomically(link, "new")
    assert (link.is_symlink(), path.read_text()) == (True, "new")
    assert stat.S_IMODE(path.stat().st_mode) == 0o640


def test_a_pipe_is_written_to_and_not_replaced(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with os.fdopen(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)) as reader:
        jsonfile.write_atomically(pipe, "text")
        assert reader.read() == "text"


def test_a_failed_write_leaves_the_old_file_and_no_litter(tmp_path, monkeypatch):
    def full(_descriptor):
        raise OSError(28, "No space left on device")

    path = tmp_path / "f.json"
    path.write_text("old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        jsonfile.write_atomically(path, "new")
    assert {file: Path.read_text(file) for file in tmp_path.iterdir()} == {path: "old"}
