"""torch.distributed.pipelining, whose stages tell their neighbours the shapes of what they send.

Gradients have the shapes of a stage's own outputs. Its inputs' shapes can only come from the test.
"""

from __future__ import annotations

import dataclasses
import importlib
from collections.abc import Callable
from typing import Any

from pytest_gpumem import startup
from pytest_gpumem.simulator.absent import objects
from pytest_gpumem.simulator.errors import SimulatorError
from pytest_gpumem.startup import patches

_MODULE = "torch.distributed.pipelining.stage"


def install() -> None:
    startup.when_imported(_MODULE, _adapt, until=patches.ONE_RANK)


def _adapt() -> None:
    """Each release has only some of these."""
    stage = importlib.import_module(_MODULE).PipelineStage
    patches.ONE_RANK.wrap(stage, "_forward_metadata_inference", _infer_forward)
    patches.ONE_RANK.wrap(stage, "_backward_metadata_inference", _infer_backward)
    patches.ONE_RANK.wrap(stage, "_warmup_backward_result", _vote)
    patches.ONE_RANK.wrap(stage, "_shape_inference", _infer_without_inputs)


def _infer_forward(
    infer: Callable[..., Any], stage: Any, args: Any, kwargs: Any = None, has_backward: bool = False
) -> Any:
    if not (inputs := stage._user_meta.inputs):
        return _infer_without_inputs(infer, stage, args, kwargs, has_backward)
    # An example seldom requires a gradient, and the output of the stage before does.
    sent = [
        dataclasses.replace(each, requires_grad=has_backward and each.dtype.is_floating_point)
        for each in inputs
    ]
    with objects.arriving([importlib.import_module(_MODULE)._StageForwardMeta(tuple(sent))]):
        return infer(stage, args, kwargs, has_backward)


def _infer_backward(infer: Callable[..., Any], stage: Any, *args: Any, **kwargs: Any) -> Any:
    gradients = stage._user_meta.output_grads or tuple(
        dataclasses.replace(each, requires_grad=False) if each.requires_grad else None
        for each in stage._stage_meta.outputs
    )
    with objects.arriving([importlib.import_module(_MODULE)._StageBackwardMeta(gradients)]):
        return infer(stage, *args, **kwargs)


def _infer_without_inputs(infer: Callable[..., Any], stage: Any, *args: Any, **kwargs: Any) -> Any:
    index = stage.stage_index
    if index and stage.stage_index_to_group_rank[index - 1] != stage.group_rank:
        raise SimulatorError(
            f"Stage {index} would learn its inputs' shapes from stage {index - 1}, whose rank is "
            "not running. Give an example of one microbatch: PipelineStage(..., input_args=...)."
        )
    return infer(stage, *args, **kwargs)


def _vote(count: Callable[..., Any], stage: Any, *args: Any, **kwargs: Any) -> Any:
    """On whether every stage was given all its shapes. The others are taken to be like this one."""
    modes = importlib.import_module(_MODULE).InferenceMode
    has_shapes = not modes.needs_dynamic(stage._user_meta, stage.has_backward)
    return count(stage, *args, **kwargs).fill_(has_shapes)
