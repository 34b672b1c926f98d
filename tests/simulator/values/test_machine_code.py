"""Triton's kernels give the same values with and without their machine code."""

import pytest
import torch
import triton
import triton.language as tl

from pytest_gpumem import simulator

pytestmark = pytest.mark.simulated


def square(x, out, AS_MATRIX: tl.constexpr):
    index = tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)[None, :]
    block = tl.load(x + index)
    tl.store(out + index, tl.dot(block, block) if AS_MATRIX else block * block)


@pytest.mark.parametrize("as_matrix", [False, True])
def test_only_the_machine_code_is_left_out_and_it_is_cached_apart(monkeypatch, as_matrix):
    x, kernels = torch.arange(256.0, device="cuda").view(16, 16) % 5, []
    for variable in ("1", "0"):
        monkeypatch.setenv(simulator.NO_MACHINE_CODE, variable)
        out = torch.empty_like(x)
        kernels.append(triton.jit(square)[(1,)](x, out, as_matrix))
        assert torch.equal(out, x @ x if as_matrix else x * x)
    spared, whole = kernels
    assert (bool(spared.asm["ptx"]), bool(whole.asm["ptx"])) == (False, True)
    assert spared.name == whole.name
    assert spared.metadata.shared == (whole.metadata.shared if as_matrix else 0)
