"""A convolution on tensor cores takes a workspace for its tensors in channels-last order."""

from functools import partial

import pytest
import torch
from torch.nn import functional as F

from pytest_gpumem.simulator.values import events

MODELLED = "workspace modelled: convolution (cuDNN)"
NOT_MODELLED = "workspace not modelled: convolution (cuDNN)"
INPUT, WEIGHT, OUTPUT = 2 * 16 * 34 * 34, 16 * 16 * 3 * 3, 2 * 16 * 32 * 32  # elements


def workspace(function, *arguments):
    """The bytes that `function` takes beyond what it returns, and its notes."""
    torch.cuda.reset_peak_memory_stats()
    start = events.checkpoint()
    _result = function(*arguments)
    stats = torch.cuda.memory_stats()
    taken = stats["requested_bytes.all.peak"] - stats["requested_bytes.all.current"]
    return taken, *events.since(start).notes


def operands(dtype, layout=torch.contiguous_format):
    return [
        torch.empty(shape, dtype=dtype, device="cuda", memory_format=layout)
        for shape in ((2, 16, 34, 34), (16, 16, 3, 3))
    ]


@pytest.mark.fresh_process
def test_each_pass_takes_the_size_of_its_copies():
    for dtype in (torch.float16, torch.bfloat16, torch.float32):
        forward = backward = ((INPUT + WEIGHT + OUTPUT) * dtype.itemsize, MODELLED)
        if dtype == torch.float32:  # on this card, an A100
            forward, backward = ((INPUT + WEIGHT) * 4, MODELLED), (backward[0], NOT_MODELLED)
        image, weight = operands(dtype)
        assert workspace(F.conv2d, image, weight) == forward
        output = F.conv2d(image, weight)
        gradients = partial(torch.ops.aten.convolution_backward, output, image, weight, None)
        for wanted in ([True, False, False], [False, True, False]):
            assert workspace(gradients, [1], [0], [1], False, [0], 1, wanted) == backward
        assert workspace(F.conv_transpose2d, output, weight) == backward


@pytest.mark.fresh_process
def test_channels_are_padded_to_16_bytes():
    def taken(channels, dtype):
        image = torch.empty(2, channels, 8, 8, dtype=dtype, device="cuda")
        return workspace(F.conv2d, image, image.new_empty(channels, channels, 3, 3))[0]

    assert taken(3, torch.half) == taken(8, torch.half) < taken(9, torch.half)
    assert taken(3, torch.float) == taken(4, torch.float) < taken(5, torch.float)


@pytest.mark.fresh_process
def test_benchmarking_is_named_while_it_is_on():
    with torch.backends.cudnn.flags(enabled=True, benchmark=True):
        _, *notes = workspace(F.conv2d, *operands(torch.float16))
    [named] = [note for note in notes if "cudnn.benchmark" in note]
    assert named.startswith("workspace not modelled")
    assert workspace(F.conv2d, *operands(torch.float16))[1:] == (MODELLED,)


@pytest.mark.fresh_process
def test_there_is_none_without_reordering_or_without_tensor_cores():
    assert workspace(F.conv2d, *operands(torch.float16, torch.channels_last)) == (0, NOT_MODELLED)
    assert workspace(F.conv2d, *operands(torch.float64)) == (0, NOT_MODELLED)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        assert workspace(F.conv2d, *operands(torch.float32)) == (0, NOT_MODELLED)


@pytest.mark.fresh_process
def test_a_workspace_that_does_not_fit_is_done_without():
    image = torch.empty(64, 16, 1024, 1024, device="cuda")  # 4 GiB, as is the output
    weight = torch.empty(16, 16, 1, 1, device="cuda")
    torch.cuda.set_per_process_memory_fraction(0.25)
    taken, *notes = workspace(F.conv2d, image, weight)
    assert (taken, notes) == (0, ["values skipped", NOT_MODELLED])


def test_an_older_card_has_tensor_cores_only_for_fp16_and_no_real_figures(run_python):
    done = run_python(
        "from pytest_gpumem import simulator\n"
        "simulator.activate('t4')\n"
        "import torch\n"
        "for dtype in (torch.float16, torch.float32):\n"
        "    x = torch.ones(8, 8, 8, 8, dtype=dtype, device='cuda')\n"
        "    y = torch.conv2d(x, x, padding=1)\n"
        "    print(torch.cuda.max_memory_allocated() > torch.cuda.memory_allocated())\n"
        "    del x, y\n"
        "    torch.cuda.reset_peak_memory_stats()\n"
        "print(*simulator.values.events.since(-1).notes)\n"
    )
    assert done.stdout.splitlines() == ["True", "False", NOT_MODELLED], done.stderr
