"""`pytest-gpumem accept`: records saved results in the folders that pytest's settings name."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from pathlib import Path

import pytest

from pytest_gpumem.baselines.checkout import Checkout
from pytest_gpumem.baselines.entries import Entry
from pytest_gpumem.baselines.git import commit_of
from pytest_gpumem.baselines.layout import Key, module_of
from pytest_gpumem.baselines.project import Project, Projects
from pytest_gpumem.baselines.store import BaselineError, Store
from pytest_gpumem.baselines.update import Changes, update
from pytest_gpumem.config.project import baselines_folder, find_project
from pytest_gpumem.data.results import Result, Results

Warn = Callable[[str], None]


def accept(results: Results, given: Path | None, prune: bool, warn: Warn) -> Changes:
    """`given` is the folder, if the user named one. Raises a BaselineError that says why not."""
    tests, unused = results["tests"], results.get("unused", []) if prune else []
    if card := next((test["against"] for test in tests if test["against"]), None):
        raise BaselineError(
            f"these results were held to the baselines of {card} by --gpumem-against, and only "
            "a run on that card can change those"
        )
    if not (unused or any(test["recordable"] for test in tests)):
        raise BaselineError(
            "these results hold nothing to accept: no test was measured and passed every check "
            "but the baseline's"
        )
    if prune and results.get("exit_status") is None:
        warn("these results are from an earlier release, and do not say what to prune")
    _warn_of_other_commits(results, warn)
    by_folder = {given.expanduser().absolute(): tests} if given else _by_folder(tests, warn)
    folders = {test["project"]: folder for folder, found in by_folder.items() for test in found}
    checkout, changes, main = (
        Checkout.of_run(results["environment"]),
        Changes(),
        next(iter(by_folder)),
    )
    for folder, found in by_folder.items():
        here = (each for each in unused if folders.get(each["project"], main) == folder)
        gone = {(each["file"], each["baseline_id"]) for each in here}
        if found or gone:
            store = Store(Project(folder.parent, folder, folder.parent))
            stored = map(checkout.portable_result, found)
            update(stored, store, changes, partial(_is_among, gone), all_or_nothing=True)
        if changes.errors:
            raise BaselineError("\n".join(changes.errors))
    return changes


def _is_among(tests: set[tuple[str, str]], key: Key, _: Entry) -> bool:
    return key[:2] in tests


def _warn_of_other_commits(results: Results, warn: Warn) -> None:
    """No error, since CI may have measured a merge that this clone has never seen."""
    measured = results["environment"].get("commit")
    if measured and (head := commit_of(Path.cwd())):
        for commit in measured if isinstance(measured, list) else [measured]:
            if commit and commit != head:
                warn(f"these results measured commit {str(commit)[:7]}, and HEAD is {head[:7]}")


def _by_folder(tests: list[Result], warn: Warn) -> dict[Path, list[Result]]:
    """Where a pytest that is started here would read each one's baseline. The main one is first."""
    try:
        found = find_project(Path.cwd())
        setting = baselines_folder(found)
    except (pytest.UsageError, pytest.fail.Exception, OSError, UnicodeError) as error:
        raise BaselineError(
            f"cannot read pytest's settings: {error}; or give --baselines"
        ) from None
    projects = Projects(found.root, setting, has_settings=found.inifile is not None)
    main, is_any_here = projects.main, not tests
    by_folder: dict[Path, list[Result]] = {main.folder: []}
    for test in tests:
        module, root = module_of(test["baseline_id"]), projects.top / test["project"]
        is_elsewhere = root != main.root and not test["migrated_from"] and (root / module).exists()
        is_any_here |= is_elsewhere or (main.root / module).exists()
        by_folder.setdefault(root / setting if is_elsewhere else main.folder, []).append(test)
    if not is_any_here:
        warn(
            f"none of these tests is under {main.root}, so pytest may never read {main.folder}; "
            "run this in pytest's root directory, or give --baselines"
        )
    return by_folder
