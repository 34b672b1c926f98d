"""The results file: what `--gpumem-json` writes and every other report reads back."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any, get_args, get_origin

from pytest_gpumem.baselines.layout import looks_like_baselines
from pytest_gpumem.data import jsonfile, schema
from pytest_gpumem.data.jsonfile import DamagedFile
from pytest_gpumem.data.results import FORMAT, Result, Results

_REQUIRED = {"tests", "nodeid", "verdict"}
_RENAMES = {
    "GREW, ": "renamed_and_grew",
    "likely renamed: ": "renamed",
    "perhaps renamed: ": "perhaps_renamed",
}
_DEFAULTS = {"start": 0.0, "end": 0.0, "gpus_used": 0, "outcome": "passed", "kind": "test"}


def render(results: Results) -> str:
    """Return the file's text, a test to a line: small, and still fit for grep and diff."""
    head = {key: value for key, value in results.items() if key != "tests"}
    tests = ",\n".join(json.dumps(test) for test in results["tests"])
    return f'{json.dumps(head)[:-1]}, "tests": [\n{tests}\n]}}\n'


def read_results(*paths: str | os.PathLike[str]) -> Results:
    """Return the tests of all these files, in order, or raise DamagedFile."""
    if not paths:
        raise TypeError("name at least one results file, as written by --gpumem-json")
    files = [_read_one(Path(path)) for path in paths]
    statuses = [status for file in files if (status := file.get("exit_status")) is not None]
    return {
        "format": FORMAT,
        "environment": _merge_environments([file["environment"] for file in files]),
        "exit_status": max(statuses, key=abs, default=None),
        "errors": [error for file in files for error in file.get("errors", ())],
        "unused": [entry for file in files for entry in file.get("unused", ())],
        "tests": [test for file in files for test in file["tests"]],
    }


def _read_one(path: Path) -> Results:
    data = jsonfile.read_bytes(path)
    if looks_like_baselines(data):
        raise DamagedFile(
            f"{path}: is a baseline file, and not the results that --gpumem-json writes; "
            "to compare baselines, use `pytest-gpumem diff`"
        )
    document = jsonfile.check_format(jsonfile.parse(data, str(path)), str(path), FORMAT)
    if not isinstance(document.get("tests"), list):
        raise DamagedFile(f'{path}: has no "tests" list; give a file written by --gpumem-json')
    try:
        results: Results = schema.conform(document, Results, _default)
    except schema.Mismatch as error:
        raise DamagedFile(f"{path}: {error}") from None
    for test, saved in zip(results["tests"], document["tests"], strict=True):
        _complete(test, saved)
    return results


def _default(key: str, annotation: Any) -> Any:
    """An absent key reads as None or as empty. An absent size is never zero."""
    kind = get_origin(annotation) or annotation
    if key in _DEFAULTS:
        return _DEFAULTS[key]
    if type(None) in get_args(annotation) and kind not in (list, dict):
        return None
    if key not in _REQUIRED and kind in (list, dict, str, bool):
        return kind()
    raise schema.absent(key)


def _complete(test: Result, saved: dict[str, Any]) -> None:
    """Work out the absent keys that others imply."""
    if "baseline_id" not in saved:
        test["baseline_id"], test["migrated_from"] = test["nodeid"], 1 + ("steady" in saved)
    if "path" not in saved:
        test["path"] = test["nodeid"].partition("::")[0]
    if "outcome" not in saved and test["verdict"] == "failed":
        test["outcome"] = "failed"
    if "gpus_used" not in saved:
        test["gpus_used"] = sum(bool(device["peak"]) for device in test["devices"].values())
    for section in (test, *test["phases"], *test["fixtures"]):
        if len(section["coded_notes"]) != len(section["notes"]):
            section["coded_notes"] = [{"code": _code_of(n), "fields": {}} for n in section["notes"]]
    # Files with no "fixture" key put a fixture's name under "phase", and say so in the message.
    for failure, as_saved in zip(test["failures"], saved.get("failures", ()), strict=True):
        name = failure["phase"]
        if "fixture" not in as_saved and f"fixture {name!r}" in failure["message"]:
            failure["phase"], failure["fixture"] = None, name


def _code_of(note: str) -> str:
    """For a file that was saved without codes. Only those of renames are ever needed again."""
    return next((code for start, code in _RENAMES.items() if note.startswith(start)), "")


def _merge_environments(environments: list[dict[str, Any]]) -> dict[str, Any]:
    """Where the files disagree on a key, list each value once."""
    seen: dict[str, list[Any]] = {}
    for environment in environments:
        for key, value in environment.items():
            if value not in seen.setdefault(key, []):
                seen[key].append(value)
    return {key: values[0] if len(values) == 1 else values for key, values in seen.items()}
