"""Baseline files, written with no pytest run."""

import json

from support import MiB

FILE = "org--name/nf4/nvidia-l4"


def line(test, mib, section="", **more):
    names = {"test": test if "::" in test else f"test_it.py::{test}", "section": section, "gpus": 1}
    return names | {"peak": int(mib * MiB), "residual": 0} | more


def store(git, *lines, file=FILE, folder="baselines", commit=None):
    path = git.path / folder / f"{file}.jsonl"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(each | {"file": file}) + "\n" for each in lines))
    if commit:
        git.commit(commit)
    return path
