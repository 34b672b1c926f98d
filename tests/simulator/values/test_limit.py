"""Large work is skipped, and whatever follows from it is known to be unknown."""

import resource
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch

from pytest_gpumem.data.sizes import GiB, MiB
from pytest_gpumem.simulator import values
from pytest_gpumem.simulator.values import events

pytestmark = pytest.mark.fresh_process


def set_limit(size):
    from pytest_gpumem.simulator.values.budget import budget

    budget.limit = size


def ones(size):
    return torch.ones(size, dtype=torch.uint8, device="cuda")


def unknown(count=4):
    """A small tensor that follows from one too large to compute."""
    return torch.ones(GiB, device="cuda")[:count] + 1


def is_known(tensor):
    start = events.checkpoint()
    tensor.flatten()[:1].cpu()
    return not events.since(start).read_skipped_value


@contextmanager
def touching_no_ram():
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    yield
    assert (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) * 1024 < 150 * MiB


def test_a_limit_of_zero_keeps_only_small_tensors():
    set_limit(0)
    assert is_known(ones(MiB))
    assert not is_known(ones(MiB + 1))


def test_one_tensor_may_take_a_quarter_of_the_limit():
    set_limit(16 * MiB)
    assert is_known(ones(4 * MiB))
    assert not is_known(ones(4 * MiB + 1))


def test_the_limit_counts_all_devices_from_the_restart():
    set_limit(16 * MiB)
    held = [torch.ones(MiB, device=device) for device in (0, 1, 2, 2)]
    assert all(map(is_known, held))
    assert not is_known(ones(2 * MiB))
    assert is_known(ones(MiB))
    values.restart_budget()
    assert is_known(ones(2 * MiB))


def test_freed_memory_counts_no_longer():
    set_limit(16 * MiB)
    assert all(is_known(ones(4 * MiB) + 1) for _ in range(10))
    ones(GiB)
    assert is_known(ones(4 * MiB) + 1)


def test_ballast_does_not_count_and_once_freed_excuses_nothing_else():
    set_limit(16 * MiB)
    ballast = torch.rand(9 * GiB, device="cuda")
    assert is_known(ones(4 * MiB) + 1)
    del ballast
    held = [ones(4 * MiB) for _ in range(5)]
    assert [is_known(tensor) for tensor in held] == [True] * 4 + [False]


def test_arithmetic_is_limited_too():
    set_limit(60 * MiB)  # 2.5 GFLOP
    square = torch.ones(1200, 1200, device="cuda")
    assert (square[:800] @ square)[0, 0] == 1200
    assert not is_known(square @ square)


def test_a_large_checkpoint_is_never_read_and_a_small_one_is():
    set_limit(32 * MiB)
    for name, size, expected in (
        ("model.bin", 8, True),
        ("model.bin", 9, False),
        ("model-00001-of-00002.bin", 4, True),
        ("model-00001-of-00003.bin", 4, False),
    ):
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, name)
            path.write_bytes(bytes(size * MiB))
            # An earlier test's mappings of the same file must not count.
            mapped = [torch.from_file(str(path), size=size * MiB, dtype=torch.uint8) for _ in "abc"]
            assert is_known(mapped[0][: 2 * MiB].cuda()) == expected


def test_a_hollow_checkpoint_is_read_only_while_it_is_small():
    for size, filled, expected in ((64, False, True), (65, False, False), (65, True, True)):
        with tempfile.NamedTemporaryFile() as file:
            file.write(bytes(size * MiB if filled else 100))
            file.truncate(size * MiB)
            mapped = torch.from_file(file.name, size=size * MiB, dtype=torch.uint8)
            assert is_known(mapped[: 2 * MiB].cuda()) == expected
            del mapped


def test_large_work_touches_no_ram():
    with touching_no_ram():
        torch.zeros(8 * GiB, dtype=torch.uint8, device="cuda").clone().to("cuda:1")
        square = torch.randn(8192, 8192, device="cuda")
        square @ square
        logits = torch.randn(16384, 131072, device="cuda:2", requires_grad=True)
        labels = torch.zeros(16384, dtype=torch.long, device="cuda:2")
        torch.nn.functional.cross_entropy(logits, labels).backward()


def test_a_large_model_built_on_the_gpu_is_never_computed_not_even_by_a_later_test():
    with touching_no_ram():
        model = torch.nn.Sequential(
            *(torch.nn.Linear(4096, 4096, device="cuda") for _ in range(60))
        )
        values.restart_budget()
        assert not is_known(model(torch.ones(1, 4096, device="cuda")))


def test_a_fill_costs_nothing_until_it_is_read_and_is_then_right():
    start = events.checkpoint()
    with touching_no_ram():
        ones(600 * MiB)
    filled = ones(2 * MiB)
    filled[:10] = 5
    grown = ones(2 * MiB).resize_(64 * MiB)
    assert filled.sum() == 2 * MiB + 40
    assert grown[: 2 * MiB].all()
    assert events.since(start) == events.Activity()


def test_a_waiting_fill_is_read_before_it_is_overwritten():
    x, y = ones(2 * MiB), ones(2 * MiB)
    assert torch.mul(x, 3, out=x).min() == 3
    assert y.copy_(y[:]).min() == 1


def test_a_freed_fill_never_writes_over_its_successors():
    ones(16 * MiB)
    torch.cuda.synchronize()
    first = torch.UntypedStorage(4 * MiB, device="cuda")  # by no operator
    second = torch.zeros(4 * MiB, dtype=torch.uint8, device="cuda") * 2
    torch.empty(0, dtype=torch.uint8, device="cuda").set_(first).sum()
    assert not second.any()


def test_unknown_values_spread_through_views_operators_and_copies():
    known = torch.ones(4, device="cuda")
    for spread in (
        lambda x: x.view(2, 2).T,
        lambda x: known + x,
        lambda x: known.clone().add_(x),
        lambda x: torch.mul(x, known, out=known.clone()),
        lambda x: torch.cat([known, x]),
        lambda x: x.to("cuda:1", torch.float16),
        lambda x: known[x.long()],
        lambda x: x.sort().indices,
        lambda x: x.resize_(10_000),
        lambda x: torch._foreach_add([known], [x])[0],
        lambda x: torch.autograd.grad((x * (w := known.clone().requires_grad_())).sum(), w)[0],
    ):
        assert is_known(spread(known.clone()))
        assert not is_known(spread(unknown()))
    assert is_known(known)


def test_unknown_values_stay_unknown_through_the_host_until_it_overwrites_them():
    with touching_no_ram():
        offloaded = ones(GiB).cpu()
    assert not is_known(offloaded[: 2 * MiB].cuda())
    for buffer in (torch.ones(3 * MiB), torch.ones(3 * MiB).share_memory_()):
        buffer[:-7].copy_(torch.ones(GiB, device="cuda")[: 3 * MiB - 7])
        assert buffer.sum() == 7
        assert not is_known(buffer[:-7].cuda())
        assert is_known(buffer.fill_(2).cuda())


def test_batch_norm_spreads_unknown_values_to_its_statistics_only_in_training():
    norm = torch.nn.BatchNorm1d(2).cuda()
    norm.eval()(unknown().view(2, 2))
    assert is_known(norm.running_mean)
    norm.train()(unknown().view(2, 2))
    assert not is_known(norm.running_mean)


def test_only_a_whole_overwrite_makes_a_tensor_known_again():
    x = unknown()
    x[:3] = 7
    assert not is_known(x)
    x.view(2, 2).T.copy_(torch.ones(2, 2))
    assert is_known(x)
    assert x.tolist() == [1] * 4
    assert is_known(torch.zeros_like(unknown()))


def test_a_new_tensor_does_not_inherit_its_addresss_past():
    address = unknown().data_ptr()
    reused = torch.empty(4, device="cuda")
    reused[:2], reused[2:] = 1, 2
    assert reused.data_ptr() == address
    assert is_known(reused)


def test_each_way_of_reading_an_unknown_value_is_reported_and_sees_zeros():
    for read, expected in (
        (lambda x: x[0].item(), 0),
        (lambda x: bool(x.any()), False),
        (lambda x: x.tolist(), [0] * 4),
        (lambda x: torch.ones(4, 2, dtype=torch.float64)[:, 0].copy_(x).sum(), 0),
        (lambda x: torch._foreach_copy_([torch.ones(4)], [x])[0].sum(), 0),
        (lambda x: len(x.nonzero()), 0),
        (lambda x: len(x[x > 0]), 0),
        (lambda x: len(x.unique()), 1),
        (lambda x: torch.equal(x, x + 1), False),
    ):
        torch.full((4,), 9.0, device="cuda")  # leave something else in the memory
        start = events.checkpoint()
        x = unknown()
        made = events.since(start)
        assert made == events.Activity(True, False, ("values skipped",), made.places)
        assert "test_limit.py:" in made.places["values skipped"]
        assert read(x) == expected
        assert events.since(start).read_skipped_value


def test_stopping_criteria_still_work_on_unknown_tokens():
    token = unknown().argmax(keepdim=True)
    ended = torch.isin(token, torch.tensor([0, 2], device="cuda"))
    for at_full_length in (False, True):
        assert bool(ended | torch.tensor(at_full_length, device="cuda")) == at_full_length
    assert torch.cat([torch.tensor([5], device="cuda"), token]).tolist() == [5, 0]
    assert torch.multinomial(unknown(), 1).item() == 0


def test_a_graph_spreads_unknown_values_and_recovers_from_them():
    x, graph = torch.ones(4, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = x.double() + 1
    x.copy_(unknown())
    graph.replay()
    assert not is_known(y)
    x.fill_(2)
    graph.replay()
    assert is_known(y)
    assert y.tolist() == [3] * 4


def test_sparse_work_on_large_tensors_is_skipped_or_refused_by_name():
    table = torch.empty(GiB, 1, device="cuda")
    update = torch.sparse_coo_tensor([[1]], [[1.0]], table.shape, device="cuda")
    with touching_no_ram():
        assert not is_known(table.add_(update))
        with pytest.raises(RuntimeError, match=r"aten\.add\.Tensor is not supported"):
            table + update
