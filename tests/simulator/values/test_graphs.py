"""What PyTorch's own tests assert of CUDA graphs on real cards."""

import pytest
import torch
from torch.nn import functional as F

from pytest_gpumem.data.sizes import MiB

pytestmark = pytest.mark.fresh_process


@pytest.mark.parametrize("own_generator", [False, True])
def test_a_replay_draws_what_eager_code_draws(own_generator):
    ones, graph = torch.ones(1000, device="cuda"), torch.cuda.CUDAGraph()
    generator = torch.Generator("cuda") if own_generator else None
    heads = ones.view(1, 5, 25, 8).half()

    def draw():
        kept = F.dropout(F.dropout(ones, 0.5), 0.5)
        noise = torch.empty(70000, device="cuda").normal_(generator=generator)
        F.scaled_dot_product_attention(heads, heads, heads)  # it could draw, and does not
        return torch.cat([kept, noise, torch.rand(3, device="cuda", generator=generator)])

    def seed():
        torch.cuda.manual_seed(5)
        if generator:
            generator.manual_seed(6)

    if generator:
        graph.register_generator_state(generator)
    with torch.cuda.graph(graph):
        drawn = draw()
    seed()
    eager = [draw().tolist() for _ in range(3)]
    seed()
    mixed = [graph.replay() or drawn.tolist(), draw().tolist(), graph.replay() or drawn.tolist()]
    assert [a == b for a, b in zip(mixed, eager, strict=True)] == [True] * 3
    assert eager[0] != eager[1]


@pytest.mark.parametrize(
    ("reuse", "use", "joins", "blocks"),
    [
        (True, "add", True, 1),
        (True, "multiply", True, 1),
        (True, "add", False, 6),
        (True, "multiply", False, 6),
        (False, "add", True, 6),
    ],
)
def test_a_capture_reuses_a_block_once_its_other_stream_has_joined(reuse, use, joins, blocks):
    torch._C._accelerator_setAllocatorSettings(f"graph_capture_record_stream_reuse:{reuse}")
    side, small, addresses = torch.cuda.Stream(), torch.zeros(4, 4, device="cuda"), set()
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        main = torch.cuda.current_stream()
        for _ in range(6):
            large = torch.empty(25 * MiB, device="cuda")
            addresses.add(large.data_ptr())
            part = large[:16].view(4, 4).zero_()
            side.wait_stream(main)
            with torch.cuda.stream(side):
                part.add_(1) if use == "add" else torch.mm(small, small, out=part)
                large.record_stream(side)
            del large, part
            if joins:
                main.wait_stream(side)
            small.add_(1)
        main.wait_stream(side)
    assert len(addresses) == blocks
