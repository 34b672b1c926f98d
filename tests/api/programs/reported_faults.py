"""Memory faults from public reports, each cut down to its smallest program.

test_faults.py runs this file. Each test runs faulty and mended.
"""

import ctypes
import functools

import pytest
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

MiB = 1 << 20

pytestmark = [pytest.mark.parametrize("faulty", [True, False], ids=["faulty", "mended"])]


@pytest.mark.gpumem(max_peak="20 MiB")
def test_all_logits_copied(faulty):  # huggingface/transformers#34796
    logits = torch.empty(1, 1024, 8192, dtype=torch.half, device="cuda")
    if faulty:
        logits.float()[:, -1]  # the fault
    else:
        logits[:, -1].float()


def test_math_attention(faulty, gpumem):  # huggingface/transformers#46960
    def attend(tokens):
        query = torch.zeros(1, 2, tokens, 64, dtype=torch.half, device="cuda")
        with sdpa_kernel(SDPBackend.MATH if faulty else SDPBackend.EFFICIENT_ATTENTION):
            nn.functional.scaled_dot_product_attention(query, query, query)  # the fault

    gpumem.sweep(attend, tokens=[256, 512, 1024]).assert_growth("tokens", max_order=1)


def test_upload_then_quantize(faulty, gpumem):  # huggingface/transformers#43032
    weights = [torch.zeros(512, 1024) for _ in range(8)]
    with gpumem.phase("load", max_peak="8 MiB"):
        if faulty:
            uploaded = [weight.cuda() for weight in weights]  # the fault
        else:
            uploaded = (weight.cuda() for weight in weights)
        assert len([weight.to(torch.int8) for weight in uploaded]) == 8


@pytest.mark.gpumem(estimate="4 MiB")
def test_tied_weight_moved_twice(faulty):  # huggingface/accelerate#2330
    layers = nn.ModuleList(nn.Linear(1024, 1024, bias=False) for _ in range(2))
    layers[1].weight = layers[0].weight
    if faulty:
        for layer in layers:
            layer.weight = nn.Parameter(layer.weight.cuda())  # the fault
    else:
        layers.cuda()


def test_loss_kept_with_its_graph(faulty, gpumem):  # BatsResearch/labelmodels#4
    weight, total = torch.ones(256, 256, device="cuda", requires_grad=True), 0

    def step():
        nonlocal total
        loss = (weight * 2).sin().mean()  # the fault
        total = total + (loss if faulty else loss.item())

    gpumem.assert_no_leak(step)


class Node:
    pass


@pytest.mark.gpumem(max_collected=0)
def test_reference_cycle(faulty):  # pytorch/pytorch#50185
    parent, child = Node(), Node()
    parent.child, child.data = child, torch.empty(8 * MiB, device="cuda")
    child.parent = parent if faulty else None


class Rotary(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = torch.empty(MiB, device="cuda")  # the fault

    def size(self):
        return self.table.numel()

    memoized_size = functools.cache(size)


@pytest.mark.gpumem(max_residual=0)
def test_memoized_method(faulty):  # huggingface/transformers#45412
    module = Rotary()
    assert (module.memoized_size() if faulty else module.size()) == MiB


@pytest.mark.gpumem(max_reserved="1.5 GiB")
def test_fragmentation(faulty):  # pytorch/pytorch#35901
    def empty(mib):
        return torch.empty(mib * MiB, dtype=torch.uint8, device="cuda")

    survivors = [] if faulty else [empty(64) for _ in range(3)]
    empty(1024)
    survivors += [empty(64) for _ in range(3 - len(survivors))]
    empty(1024)


@pytest.mark.gpumem(max_non_torch="96 MiB")
def test_direct_malloc(faulty):  # NVIDIA/Megatron-LM#6897
    torch.empty(1, device="cuda")
    runtime, pointer = ctypes.CDLL(None), ctypes.c_void_p()
    assert runtime.cudaMalloc(ctypes.byref(pointer), ctypes.c_size_t(256 * MiB)) == 0
    if not faulty:
        runtime.cudaFree(pointer)


@pytest.mark.gpumem(max_imbalance=1.5, gpus=2)
def test_lopsided_device_map(faulty):  # huggingface/transformers#22271
    first = 7 if faulty else 4
    layers = [nn.Linear(512, 512, device=int(index >= first)) for index in range(8)]
    assert len(layers) == 8
