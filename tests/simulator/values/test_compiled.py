"""torch.compile gives the CPU's outputs and gradients, and the same figures as with no values."""

import copy

import pytest
import torch
from torch import nn

from pytest_gpumem.simulator.values import events
from pytest_gpumem.simulator.values.budget import budget

pytestmark = pytest.mark.fresh_process


class Classifier(nn.Module):
    """It takes a gather, reductions and, going backward, atomic additions."""

    def __init__(self):
        super().__init__()
        self.embedding, self.norm = nn.Embedding(50, 24), nn.LayerNorm(24)
        self.output = nn.Linear(24, 50, bias=False)

    def forward(self, tokens):
        hidden = nn.functional.gelu(self.norm(self.embedding(tokens)))
        return nn.functional.cross_entropy(self.output(hidden), tokens)


def test_a_compiled_model_trains_like_the_cpus():
    def losses_and_weights(model, tokens):
        optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.5), []
        for _ in range(3):
            optimizer.zero_grad()
            (loss := model(tokens)).backward()
            optimizer.step()
            losses.append(loss.item())
        return losses, [weight.detach().cpu() for weight in model.parameters()]

    torch.manual_seed(0)
    model, tokens, start = Classifier(), torch.randint(20, (37,)), events.checkpoint()
    compiled = torch.compile(copy.deepcopy(model).cuda(), mode="reduce-overhead")
    actual = losses_and_weights(compiled, tokens.cuda())
    torch.testing.assert_close(actual, losses_and_weights(model, tokens), rtol=1e-5, atol=1e-5)
    assert events.since(start).notes == ()
    assert torch._dynamo.utils.counters["inductor"]["cudagraph_skips"] == 0


def test_computing_compiled_values_changes_no_figure():
    @torch.compile
    def chain(x):
        return (x * 2).sin().cos()

    def step(limit):
        budget.limit = limit
        x = torch.ones(2**19, device="cuda", requires_grad=True)
        torch.cuda.reset_peak_memory_stats()
        torch.cuda.reset_accumulated_memory_stats()
        start = events.checkpoint()
        (y := chain(x)).backward(x.detach())
        stats = torch.cuda.memory_stats()
        figures = [
            stats[f"requested_bytes.all.{kind}"] / x.nbytes for kind in ("peak", "allocated")
        ]
        return figures, events.since(start).notes, y[-1].item(), x.grad[-1].item()

    default = budget.limit
    step(0)  # compiles and tunes
    # The input, the output and the gradient: the chain between them is fused.
    assert step(0) == ([3, 2], ("values skipped",), 0, 0)
    one = torch.ones((), requires_grad=True)
    (expected := (one * 2).sin().cos()).backward()
    values = map(pytest.approx, (expected.item(), one.grad.item()))
    assert step(default) == ([3, 2], (), *values)


def test_a_compiled_buffer_does_not_inherit_unknown_values_from_its_address():

    @torch.compile
    def pad(x):
        return torch.cat([x @ square, x[:1] @ square])  # neither product fills the buffer

    x, square = torch.ones(4, 32, device="cuda"), torch.ones(32, 32, device="cuda")
    pad(x)
    budget.limit = 0
    skipped = torch.ones(2**19, device="cuda")[:160].clone()
    address = skipped.data_ptr()
    del skipped
    start = events.checkpoint()
    result = pad(x)
    assert result.data_ptr() == address
    assert result[:, 0].tolist() == [32] * 5
    assert events.since(start).notes == ()


@pytest.mark.parametrize("skipped", [False, True])
def test_tuning_a_kernel_that_works_in_place_neither_repeats_it_nor_reads_it(skipped):
    torch._inductor.config.force_disable_caches = True  # or the tuning would be remembered

    @torch.compile
    def increment(x):
        x += 1

    budget.limit *= not skipped
    total, start = torch.zeros(2**19, device="cuda"), events.checkpoint()
    increment(total)  # with no room below the peak, Inductor saves the tensor on the host
    assert torch.cuda.max_memory_allocated() > total.nbytes  # the tuner's buffer for timing
    assert events.since(start).notes == ("values skipped",) * skipped
    assert total.unique().tolist() == [0 if skipped else 1]
