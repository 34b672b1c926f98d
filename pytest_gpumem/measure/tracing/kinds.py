"""The kind of a block that no module or optimizer was seen to hold, told by where it was made."""

from __future__ import annotations

import functools
import linecache
import re
from typing import Any

from pytest_gpumem.data.kinds import NO_MODULE, WORKSPACES
from pytest_gpumem.measure.tracing.frames import COMPILED, owner_of

KV_CACHE_NAME = re.compile(r"(\b|_)(kv|k|v|key|value)_?caches?(\b|_)")

_MAKES_KV_CACHE = re.compile(r"^_*(alloc|init|setup|create|make|build)\w*kv_?cache")
_ASSIGNMENT = re.compile(r"\s*([\w.\[\], ]+)( = |\.append\()")
_KINDS_BY_FUNCTION = [
    ("torch/distributed/fsdp/", re.compile("grad|reduce|post_backward"), "gradients"),
    ("torch/distributed/fsdp/", re.compile("all_gather|shard|flat_param"), "parameters"),
    ("torch/nn/modules/module.py", re.compile("^_apply$"), "parameters"),
    ("torch/nn/parallel/distributed.py", re.compile("_ddp_init_helper"), "gradients"),
    ("transformers/cache_utils.py", re.compile(""), "kv_cache"),
    ("accelerate/utils/modeling.py", re.compile("set_module_tensor_to_device"), "parameters"),
]


def part_of(event: dict[str, Any]) -> tuple[str, str]:
    """The kind and the module of an allocation, or of the block that a free ends."""
    if "workspace" in event:
        return "other", WORKSPACES
    return event.get("kind") or _kind_by_stack(event), event.get("module") or NO_MODULE


def _kind_by_stack(event: dict[str, Any]) -> str:
    frames = event.get("frames", ())
    for frame in frames:  # torch's own, and the one that called torch
        filename, function = frame["filename"], frame["name"]
        if kind := _kind_made_at(filename, frame["line"], function):
            return kind
        if owner_of(filename) not in (None, "torch") or function == "_call_impl":
            break
    if event.get("module") or "caller" in event or "saved" in event:
        return "activations"
    kind = "other"
    for frame in frames:
        if owner_of(filename := frame["filename"]) == COMPILED:
            kind = "activations"
        elif frame["name"] == "step" and "closure(" in linecache.getline(filename, frame["line"]):
            break  # Lightning, for one, runs the whole forward pass inside the optimizer's step
        elif frame["name"] == "wrapper" and filename.endswith("torch/optim/optimizer.py"):
            return "optimizer"
    return kind


@functools.cache
def _kind_made_at(filename: str, line: int, function: str) -> str | None:
    if owner_of(filename) is None:
        return None
    for file, functions, kind in _KINDS_BY_FUNCTION:
        if file in filename and functions.search(function):
            return kind
    code = linecache.getline(filename, line)
    if "reducer._rebuild_buckets(" in code:
        return "gradients"
    assigned = _ASSIGNMENT.match(code)
    if _MAKES_KV_CACHE.match(function) or (assigned and KV_CACHE_NAME.search(assigned[1])):
        return "kv_cache"
    return None
