"""`pytest-gpumem resolve`, in real repositories."""

import json
import random
import re
import shutil
from collections import Counter
from types import SimpleNamespace

import pytest
from baselines.repository import Git, isolate_git
from support import STRICT, UPDATE, MiB

from pytest_gpumem.baselines import BaselineError, Store
from pytest_gpumem.baselines.layout import BaselineFile
from pytest_gpumem.baselines.merge import merge
from pytest_gpumem.cli import main

FILE = "baselines/m/none/card.json"


@pytest.fixture
def git(suite, monkeypatch):
    isolate_git(monkeypatch)
    return Git(suite.path)


@pytest.fixture
def resolve(capsys):
    def resolve(*files):
        capsys.readouterr()
        status = main(["resolve", *map(str, files)])
        out, err = capsys.readouterr()
        return SimpleNamespace(status=status, out=out, err=err)

    return resolve


def entry(mib):
    figures = {"peak": mib * MiB, "own_peak": mib * MiB, "residual": 0}
    return figures | {"environment": {"cuda": "13.0", "torch": "2.14.1"}}


def save(root, model="m", **sizes):
    file = BaselineFile.of("", model, None, "card")
    tests = {f"t.py::{name}": {"1 gpu": entry(mib)} for name, mib in sizes.items()}
    heading = {"model": model, "quant": "none", "gpu": "card"}
    Store(root / "baselines").write(file.path, heading | {"tests": tests})


def saved(root, model="m"):
    """Each test's MiB, as a string with a "?" if it must be recorded again."""
    document = Store(root / "baselines").document(BaselineFile.of("", model, None, "card"))
    entries = {test[6:]: found["1 gpu"] for test, found in document["tests"].items()}
    return {
        name: f"{e['peak'] // MiB}?" if e.get("record_again") else e["peak"] // MiB
        for name, e in entries.items()
    }


def doubted(done):
    return re.findall(r"kept in doubt: t.py::(\w+)", done.out)


def stop_in_conflict(git, base, ours, theirs, command=("merge", "other")):
    save(git.path, **base)
    git.diverge(lambda: save(git.path, **ours), lambda: save(git.path, **theirs))
    git(*command, check=False)
    assert git.conflicted() == [FILE]
    return git.path / FILE


@pytest.fixture
def conflicted(git):
    """Each branch has added a test."""
    return stop_in_conflict(git, {"a": 1}, {"a": 1, "b": 2}, {"a": 1, "c": 3})


def test_two_branches_that_each_add_a_test_merge_and_gate_both(suite, git, resolve):
    def add(name, mib):
        suite.write(f"@pytest.mark.gpumem(model='m')\ndef test_it(): alloc({mib})", f"{name}.py")
        assert suite.run(UPDATE).ret == 0

    add("test_a", 1)
    git.diverge(lambda: add("test_b", 8), lambda: add("test_c", 16))
    git("merge", "other", check=False)
    [file] = git.conflicted()
    before = suite.baselines()
    for run in (suite.run(), suite.run(UPDATE)):
        assert run.ret == pytest.ExitCode.TESTS_FAILED
        assert "conflict markers; resolve the conflict with `pytest-gpumem resolve`" in run.text
    assert suite.baselines() == before

    done = resolve()
    assert (done.status, done.out) == (0, f"resolved {file}: 3 entries, staged\n")
    git("merge", "--continue")
    suite.run("--gpumem-complete").assert_outcomes(passed=3)
    assert "3 unchanged; 0 files written" in suite.run(UPDATE).text
    assert git("status", "--porcelain") == ""
    assert resolve().out == "no baseline file is in conflict\n"


def test_an_entry_that_both_changed_is_named_and_fails_strict_until_recorded(suite, git, resolve):
    def grow(name, mib):
        (suite.path / name).write_text(str(mib))
        return suite.run(UPDATE)

    suite.write("""
        def test_it(gpumem):
            alloc(sum(int(open(name).read()) for name in ("left", "right")))
    """)
    (suite.path / "right").write_text("0")
    grow("left", 10)
    git.diverge(lambda: grow("left", 30), lambda: grow("right", 5))
    git("merge", "other", check=False)
    done = resolve()
    assert done.status == 1
    assert "test_it.py::test_it (1 gpu): ours 30.00 MiB, theirs 15.00 MiB" in done.out
    git("merge", "--continue")
    assert "rose by 20.00 MiB" in suite.run().text

    (suite.path / "left").write_text("10")  # just what the kept version says
    again = "both sides of a merge changed the baseline of test_it.py::test_it; record again"
    plain, strict = suite.run(), suite.run(STRICT)
    assert (plain.ret, again in plain.text, strict.ret, again in strict.text) == (0, True, 1, True)
    assert "1 changed" in suite.run(UPDATE).text
    assert suite.run(STRICT).ret == 0


@pytest.mark.parametrize(
    ("command", "setting"),
    [
        ("merge other", ""),
        ("rebase other", ""),
        ("cherry-pick other", ""),
        ("-c merge.conflictStyle=diff3 merge other", ""),
        ("merge other", "*.json text eol=crlf conflict-marker-size=12"),
        ("merge other", "*.json merge=binary"),
    ],
)
def test_every_kind_of_change_however_git_stopped(git, resolve, monkeypatch, command, setting):
    base = {"same": 1, "ours": 1, "theirs": 1, "alike": 1, "both": 1, "gone": 1, "fought": 1}
    ours = {"same": 1, "ours": 2, "theirs": 1, "alike": 4, "both": 6, "new": 7, "twin": 9}
    theirs = base | {"theirs": 3, "alike": 4, "both": 5, "fought": 8, "twin": 10}
    save(git.path, **base)
    git.diverge(lambda: save(git.path, **ours), lambda: save(git.path, **theirs))
    (git.path / ".git/info").mkdir()
    (git.path / ".git/info/attributes").write_text(setting)
    (git.path / FILE).unlink()
    git("checkout", FILE)
    git(*command.split(), check=False)
    monkeypatch.chdir(git.path / "baselines")
    done = resolve()
    assert (done.status, done.err, git.conflicted()) == (1, "", [])
    settled = {"same": 1, "ours": 2, "theirs": 3, "alike": 4, "new": 7}
    assert saved(git.path) == settled | {"both": "5?", "fought": "8?", "twin": "9?"}
    assert done.out.count("changed on both sides") == 3


@pytest.mark.parametrize(
    ("base", "ours", "theirs", "expected"),
    [
        ({}, {"a": 1}, {"b": 2}, {"a": 1, "b": 2}),
        ({"a": 1}, {}, {"a": 1, "b": 2}, {"b": 2}),
        ({"a": 1}, {"a": 2}, {}, {"a": "2?"}),
        ({"a": 1, "b": 1}, {}, {"a": 1}, {}),
    ],
    ids=["both-added", "we-deleted", "they-deleted", "nothing-left"],
)
def test_a_file_that_was_added_or_deleted(git, resolve, base, ours, theirs, expected):
    file = stop_in_conflict(git, base, ours, theirs)
    assert resolve(FILE).err == ""
    assert (saved(git.path), file.exists(), git.conflicted()) == (expected, bool(expected), [])


@pytest.mark.parametrize("renamer", ["ours", "theirs", "both"])
def test_a_renamed_model_keeps_its_entries_apart_though_git_sees_a_rename(git, resolve, renamer):
    def rename(model):
        save(git.path)
        save(git.path, model, a=1, b=2, c=3, z=4)

    def add():
        save(git.path, a=1, b=2, c=3, y=5)

    save(git.path, a=1, b=2, c=3)
    sides = [lambda: rename("n"), (lambda: rename("o")) if renamer == "both" else add]
    git.diverge(*(sides[::-1] if renamer == "theirs" else sides))
    git("merge", "other", check=False)
    assert git.conflicted()
    done = resolve()
    if renamer == "both":  # git's index has only a blend of the two
        assert (done.status, "merge with `-X find-renames=100%`" in done.err) == (2, True)
        git("merge", "--abort")
        git("merge", "-X", "find-renames=100%", "other")
        done = resolve()
    assert (done.status, done.err, git.conflicted()) == (0, "", [])
    renamed = {"a": 1, "b": 2, "c": 3, "z": 4}
    expected = [{}, renamed, renamed] if renamer == "both" else [{"y": 5}, renamed, {}]
    assert [saved(git.path, model) for model in "mno"] == expected


def test_other_conflicts_are_left_and_a_damaged_side_holds_back_only_its_file(git, resolve):
    def change(name, damage):
        (git.path / "other.json").write_text(json.dumps({"tests": name}))
        for model in "mn":
            save(git.path, model, **{name: 1})
        file = git.path / FILE
        file.write_text(file.read_text().replace('"residual": 0', damage))

    git.diverge(lambda: change("a", '"residual": 0'), lambda: change("b", '"residual": -1'))
    git("merge", "other", check=False)
    before = [(git.path / name).read_bytes() for name in (FILE, "other.json")]
    done = resolve()
    assert done.status == 2
    assert f"{FILE} (their version): tests['t.py::b']['1 gpu'].residual must be" in done.err
    assert saved(git.path, "n") == {"a": 1, "b": 1}
    assert git.conflicted() == [FILE, "other.json"]
    assert "not a pytest-gpumem file" in resolve("other.json").err
    assert [(git.path / name).read_bytes() for name in (FILE, "other.json")] == before


def test_a_resolution_by_hand_is_not_overwritten(git, resolve, conflicted):
    save(git.path, a=1, b=2, c=99)
    done = resolve()
    assert (done.status, "was edited after the merge stopped" in done.err) == (2, True)
    assert saved(git.path) == {"a": 1, "b": 2, "c": 99}
    git("checkout", "--merge", FILE)
    assert (resolve().status, saved(git.path)) == (0, {"a": 1, "b": 2, "c": 3})


@pytest.mark.parametrize("style", ["merge", "diff3"])
@pytest.mark.parametrize(
    "encode",
    [
        str.encode,
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
    ],
    ids=["plain", "windows", "utf-16"],
)
def test_markers_that_were_committed_are_enough(git, resolve, conflicted, style, encode):
    git("checkout", f"--conflict={style}", FILE)
    conflicted.write_bytes(encode(conflicted.read_text()))
    git.commit()
    assert resolve().out == f"resolved {FILE}: 3 entries\n"
    assert saved(git.path) == {"a": 1, "b": 2, "c": 3}


class TestCommittedMarkers:
    """We put d in the place of b, and they put e in that of c."""

    VERSIONS = (
        {"a": 1, "b": 2, "c": 3, "x": 7, "y": 8, "z": 9},
        {"a": 1, "c": 3, "d": 4, "x": 7, "y": 8, "z": 9},
        {"a": 1, "b": 2, "e": 6, "x": 7, "y": 8, "z": 9},
    )
    MERGED = VERSIONS[2] | {"d": 4}
    del MERGED["b"]

    @staticmethod
    def edit(file, old, new):
        assert old in file.read_text()
        file.write_text(file.read_text().replace(old, new))

    @pytest.mark.parametrize(
        "command", ["merge other", "cherry-pick other", "rebase other", "merge --squash other"]
    )
    def test_history_tells_what_was_deleted_and_edits_are_kept(self, git, resolve, command):
        file = stop_in_conflict(git, *self.VERSIONS, command.split())
        git.commit()
        if "rebase" in command:
            git("rebase", "--continue")
        self.edit(file, str(8 * MiB), str(80 * MiB))
        git.commit()
        self.edit(file, "t.py::z", "t.py::zz")
        done = resolve()
        assert (done.status, done.out) == (0, f"resolved {FILE}: 6 entries\n")
        expected = self.MERGED | {"y": 80, "zz": 9}
        assert saved(git.path) == {name: mib for name, mib in expected.items() if name != "z"}

    def test_an_edit_within_the_merge_is_in_doubt(self, git, resolve):
        self.edit(stop_in_conflict(git, *self.VERSIONS), str(8 * MiB), str(2 * MiB))
        git.commit()
        done = resolve()
        assert (done.status, doubted(done)) == (1, ["y"])
        assert saved(git.path) == self.MERGED | {"y": "2?"}

    def test_a_shallow_clone_names_what_it_cannot_know(self, git, resolve, monkeypatch):
        stop_in_conflict(git, *self.VERSIONS)
        git.commit()
        git("clone", "--depth=1", git.path.as_uri(), "clone")
        monkeypatch.chdir("clone")
        done = resolve()
        kept = saved(git.path / "clone")
        assert (done.status, doubted(done)) == (1, ["b", "c", "e"])
        # git has put e's figures under c.
        assert kept == self.MERGED | {"b": "2?", "c": "6?", "e": "6?"}

    def test_a_key_twice_on_one_side_is_no_obstacle_without_history(self, git, resolve, conflicted):
        self.edit(conflicted, "t.py::b", "t.py::a")
        shutil.rmtree(git.path / ".git")
        git("init")
        done = resolve()
        assert (done.status, doubted(done)) == (1, ["a", "c"])
        assert saved(git.path) == {"a": "1?", "c": "3?"}


def test_a_conflict_names_the_figure_that_differs(git, resolve):
    def write(**tests):
        entries = {
            f"t.py::{name}": {"1 gpu": entry(own) | {"fixtures": {"weights": entry(weights)}}}
            for name, (own, weights) in tests.items()
        }
        Store(git.path).write(FILE, {"tests": entries})

    write(a=(1, 16), b=(1, 16), c=(1, 16))
    git.diverge(
        lambda: write(a=(20, 16), b=(1, 17)), lambda: write(a=(10, 16), b=(1, 18), c=(2, 16))
    )
    git("merge", "other", check=False)
    assert re.findall(r"gpu\): (.*)", resolve().out) == [
        "ours 20.00 MiB, theirs 10.00 MiB (peak)",
        "ours 17.00 MiB, theirs 18.00 MiB (peak of fixture 'weights')",
        "ours deleted, theirs 2.00 MiB",
    ]


def test_a_test_that_is_there_twice_is_merged_with_itself(git, resolve):
    base = {"b": 4, "d": 5}
    save(git.path, **base, ca=2, cb=1)
    file = git.path / FILE
    file.write_text(file.read_text().replace("t.py::cb", "t.py::ca"))
    with pytest.raises(BaselineError, match=r"appears twice.*`pytest-gpumem resolve`"):
        saved(git.path)
    thrice = file.with_name("thrice.json")
    thrice.write_text(text := file.read_text().replace("t.py::b", "t.py::ca"))
    done = resolve()
    assert "changed on both sides: t.py::ca" in done.out
    assert saved(git.path) == base | {"ca": "1?"}
    assert (done.status, "thrice.json" in done.err, thrice.read_text()) == (2, True, text)


def test_with_no_repository_and_with_wrong_names(git, resolve, conflicted, monkeypatch):
    monkeypatch.setenv("GIT_CEILING_DIRECTORIES", str(git.path.parent))
    shutil.rmtree(git.path / ".git")
    assert "absent.json: no such file" in resolve(FILE, "absent.json").err
    done = resolve()
    assert (done.status, saved(git.path)) == (1, {"a": 1, "b": "2?", "c": "3?"})
    assert doubted(done) == ["b", "c"]
    done = resolve()
    assert (done.status, "not a git repository" in done.err) == (2, True)


def test_a_folder_stands_for_the_conflicts_in_it(git, resolve, conflicted):
    (git.path / "elsewhere").mkdir()
    assert (resolve("elsewhere").status, git.conflicted()) == (0, [FILE])
    assert (resolve("baselines").status, saved(git.path)) == (0, {"a": 1, "b": 2, "c": 3})


def test_other_versions_a_trace_or_the_older_format_are_no_disagreement():
    def merged(ours, theirs):
        result = merge(*({"tests": {"t": {"1 gpu": each}}} for each in (entry(1), ours, theirs)))
        return result.document["tests"]["t"]["1 gpu"], len(result.conflicts)

    traced = entry(2) | {"sites": {"peak": {"t.py in t: f()": 2 * MiB}}}
    upgraded = entry(2) | {"environment": {"torch": "3"}}
    assert merged(upgraded, traced) == merged(traced, upgraded) == (traced, 0)
    assert merged({"peak": 2 * MiB, "residual": 0}, entry(2)) == (entry(2), 0)
    assert merged({"peak": 3 * MiB, "residual": 0}, entry(2))[1] == 1


def random_versions(rng):
    """An ancestor and two sides, each a few additions, changes and deletions away from it."""
    keys = [(f"t.py::test_{name}", cards) for name in "abcdef" for cards in ("1 gpu", "1 gpu of 8")]

    def edited(version, edits):
        version = dict(version)
        for key in rng.sample(keys, edits):
            version[key] = entry(rng.randint(1, 3)) if rng.random() < 0.7 else None
            if version[key] and rng.random() < 0.3:
                version[key]["phases"] = {"load": {"peak": 1, "own_peak": 1, "residual": 0}}
        return {key: found for key, found in version.items() if found}

    base = edited({}, rng.choice([0, 2, 12]))
    return base, edited(base, rng.randint(1, 8)), edited(base, rng.randint(1, 8))


def document_of(version, model="m"):
    tests = {}
    for (nodeid, cards), found in version.items():
        tests.setdefault(nodeid, {})[cards] = found
    return {"format": 2, "model": model, "quant": "none", "gpu": "card", "tests": tests}


def check_nothing_is_lost(base, ours, theirs, document):
    """Returns what became of each entry."""
    merged = {(t, cards): e for t, found in document["tests"].items() for cards, e in found.items()}
    fates = {}
    for key in {*base, *ours, *theirs, *merged}:
        changes = [side.get(key) for side in (ours, theirs) if side.get(key) != base.get(key)]
        if len(changes) == 2 and changes[0] != changes[1]:
            assert merged[key] in [change | {"record_again": True} for change in changes if change]
            assert merged[key]["peak"] == min(change["peak"] for change in changes if change)
            fates[key] = "marked"
        else:
            assert merged.get(key) == (changes[0] if changes else base.get(key))
            fates[key] = "kept" if key in merged else "deleted"
    return fates


def test_no_merge_loses_an_entry():
    seen = Counter()
    for seed in range(1000):
        base, ours, theirs = versions = random_versions(random.Random(seed))
        documents = [document_of(version) if version else None for version in versions]
        document, conflicts = merge(*documents)
        fates = check_nothing_is_lost(base, ours, theirs, document)
        assert {c.key for c in conflicts} == {key for key in fates if fates[key] == "marked"}
        assert merge(documents[0], documents[2], documents[1]).document == document
        seen.update(fates.values())
    assert min(seen[fate] for fate in ("kept", "deleted", "marked")) > 300


@pytest.mark.parametrize("command", ["merge", "rebase", "cherry-pick"])
def test_no_merge_in_a_repository_loses_an_entry(git, resolve, command):
    """In m11 git lets a test in twice, and in m26 it gives one test's new figures to another."""
    cases = {f"m{seed}": random_versions(random.Random(seed)) for seed in range(40)}
    store = Store(git.path / "baselines")

    def write(side):
        for model, versions in cases.items():
            store.write(f"{model}/none/card.json", document_of(versions[side], model))

    write(0)
    git.diverge(lambda: write(1), lambda: write(2))
    git(command, "other", check=False)
    conflicted = git.conflicted()
    done = resolve()
    assert 20 < len(conflicted) < done.out.count("resolved ") < len(cases)
    assert (done.err, git.conflicted()) == ("", [])
    for model, versions in cases.items():
        check_nothing_is_lost(*versions, store.document(BaselineFile.of("", model, None, "card")))

    # What was recorded since is left alone.
    save(git.path, "m26", a=1)
    git("add", "--all")
    assert resolve().out == "no baseline file is in conflict\n"


def test_no_committed_conflict_loses_or_revives_an_entry(git, resolve):
    cases = {f"m{seed}": random_versions(random.Random(seed)) for seed in range(40)}
    cases = {model: versions for model, versions in cases.items() if all(versions[1:])}
    store = Store(git.path / "baselines")

    def write(side):
        for model, versions in cases.items():
            store.write(f"{model}/none/card.json", document_of(versions[side], model))

    write(0)
    git.diverge(lambda: write(1), lambda: write(2))
    git("merge", "other", check=False)
    git.commit()
    done = resolve()
    models = re.findall(r"resolved baselines/(\w+)", done.out)
    assert (done.err, doubted(done), len(models) > 20) == ("", [], True)
    for model in models:
        document = store.document(BaselineFile.of("", model, None, "card"))
        check_nothing_is_lost(*cases[model], document)
