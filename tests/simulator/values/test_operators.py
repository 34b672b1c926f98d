"""Operators behave as they do on a GPU: numbers, shapes, randomness, errors, threads and graphs."""

import ctypes
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from pytest_gpumem.simulator import native
from pytest_gpumem.simulator.values import events

pytestmark = pytest.mark.fresh_process


def test_python_numbers_keep_their_precision_and_promote_as_usual():
    for function in (
        lambda x: x.half() * 1e-9 * 1e6,
        lambda x: (x * 1000).half() * 1e-7,
        lambda x: x / 2,
        lambda x: x + 0.5,
        lambda x: (x > 1) + 1,
        lambda x: 2**x,
        lambda x: 10000.0 ** (x / 8),
        lambda x: 7 % (x + 1),
        lambda x: x.float().copysign(-1),
        lambda x: torch.xlogy(2, x + 1),
        lambda x: torch.ldexp(x.float(), x),
    ):
        actual, expected = function(torch.arange(5, device="cuda")), function(torch.arange(5))
        torch.testing.assert_close(actual.cpu(), expected)


def test_python_numbers_are_exact_in_double_precision():
    for function in (
        lambda x: x % 0.1,
        lambda x: x.fmod(1e60),
        lambda x: torch.xlogy(0.3, x),
        lambda x: torch.stack([x.copysign(0.0), x.copysign(-0.0)]),
    ):
        x = torch.arange(1, 5, dtype=torch.float64)
        assert torch.equal(function(x.cuda()).cpu(), function(x))


def test_operators_that_put_a_python_number_on_the_gpu_are_right_and_marked():
    for name, function in (
        ("isin", lambda x: torch.isin(2, x)),
        ("searchsorted", lambda x: torch.searchsorted(x, 1.5)),
        ("bucketize", lambda x: torch.bucketize(1.5, x)),
    ):
        start, x = events.checkpoint(), torch.arange(4.0)
        assert torch.equal(function(x.cuda()).cpu(), function(x))
        assert events.since(start).notes == (f"workspace not modelled: {name} (a Python number)",)


def test_a_lazy_clone_has_its_own_values():
    x = torch.full((4,), 3.0, device="cuda")
    clone = torch._lazy_clone(x).add_(1)
    assert (x.tolist(), clone.tolist()) == ([3] * 4, [4] * 4)


def test_writes_through_views_and_out_arguments():
    def program(device):
        x = torch.arange(24.0, device=device).view(4, 6)
        x[1:, ::2].mul_(x[0, :3]).addmm_(x[:3, 1::2].clone(), torch.eye(3, device=device))
        x.T[x.T > 90] = torch.tensor(-1.0)
        grown = torch.ones(2, device=device).resize_(1000)[:2]
        return x, torch.cumsum(x, 0, out=torch.empty(0, device=device)), grown

    torch.testing.assert_close(program("cuda"), program("cpu"), check_device=False)


def test_values_follow_a_tensor_across_threads_and_devices():
    def work(device):
        x = torch.arange(4.0, device="cuda:0", requires_grad=True)
        x.to(device).square().sum().backward()
        return x.grad.tolist()

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(work, [0, 1, 2] * 5)) == [[0, 2, 4, 6]] * 15


def test_shapes_that_depend_on_data_are_right_and_unmarked():
    x = torch.tensor([[3, 0, 3], [1, 1, 0], [3, 0, 3]])
    start = events.checkpoint()
    for function in (
        torch.nonzero,
        lambda x: x[x > 0],
        lambda x: x.masked_select(x[0] > 0),
        lambda x: x.clone().index_put_((x == 1,), x[0, :2]),
        lambda x: x.unique(return_inverse=True, return_counts=True),
        lambda x: x.unique(dim=0),
        lambda x: x.unique_consecutive(),
        lambda x: x.flatten().bincount(),
        lambda x: x.repeat_interleave(x[0], dim=1),
    ):
        torch.testing.assert_close(function(x.cuda()), function(x), check_device=False)
    assert events.since(start).notes == ()


def test_a_shape_that_depends_on_data_still_costs_its_temporaries():
    x = torch.arange(100_000, device="cuda") % 10
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    assert len(x.unique()) == 10
    assert torch.cuda.max_memory_allocated() - before >= x.nbytes  # its sorted copy


def test_native_code_that_needs_real_results_gives_way_to_the_cpu_and_is_marked():
    start = events.checkpoint()
    assert torch.arange(10_000, device="cuda").clamp(max=9990).mode().values == 9990
    assert events.since(start).notes == ("workspace not modelled: mode (depends on the data)",)


@pytest.mark.parametrize("size", [1000, 1_000_000])
def test_random_numbers_follow_the_cuda_generator_alone(size):
    def draw(**options):
        return torch.randn(size, device="cuda", **options)

    torch.manual_seed(1)
    cpu_state = torch.get_rng_state()
    first, state, second = draw(), torch.cuda.get_rng_state(), draw()
    torch.cuda.set_rng_state(state)
    assert torch.equal(draw(), second)
    assert not torch.equal(first, second)
    assert torch.equal(draw(generator=torch.Generator("cuda").manual_seed(1)), first)
    assert not torch.equal(draw(generator=torch.Generator("cuda").manual_seed(2)), first)
    assert torch.equal(torch.get_rng_state(), cpu_state)
    assert first.std().item() == pytest.approx(1, abs=0.1)


def test_an_index_out_of_range_is_an_error():
    table = torch.nn.Embedding(4, 2).cuda()
    assert table(torch.tensor([3], device="cuda")).shape == (1, 2)
    with pytest.raises(IndexError, match="out of range"):
        table(torch.tensor([4], device="cuda"))


def test_cudas_own_errors_stand_and_leave_values_working():
    x = torch.ones(2, 2, device="cuda")
    with pytest.raises(RuntimeError, match="same device"):
        x + torch.ones(2, 2)
    with pytest.raises(torch.OutOfMemoryError):
        x.expand(1 << 40, 2, 2) + 1
    assert (x + x).sum() == 8


def test_running_out_of_memory_keeps_no_temporary_alive():
    with pytest.raises(torch.OutOfMemoryError) as caught:
        torch.empty(25 << 30, dtype=torch.uint8, device="cuda") + 1
    assert caught.tb
    assert torch.cuda.memory_allocated() == 0


def test_an_operator_with_no_cpu_version_is_marked():
    start = events.checkpoint()
    mean, _ = torch.batch_norm_stats(torch.ones(4, 3, device="cuda"), 1e-5)
    assert "values not computed: batch_norm_stats" in events.since(start).notes
    mean.cpu()
    assert events.since(start).read_skipped_value


def test_cpu_code_that_no_longer_fits_its_operator_is_marked():
    from pytest_gpumem.simulator.values.references.registry import reference

    reference("hardsigmoid")(lambda context, renamed_argument: renamed_argument)
    start = events.checkpoint()
    torch.nn.functional.hardsigmoid(torch.ones(4, device="cuda"))
    assert events.since(start).not_computable == ["hardsigmoid"]


def test_a_kernel_launched_by_an_extension_is_marked():
    start = events.checkpoint()
    torch.ones(8, device="cuda").sum().item()
    torch.cuda._sleep(10)
    assert events.since(start) == events.Activity()
    null = ctypes.c_void_p()
    assert not native.library().cuLaunchKernel(null, *[1] * 6, 0, null, null, null)
    assert events.since(start).notes == (events.STRAY_KERNEL, events.VALUES_SKIPPED)
    later = events.checkpoint()
    torch.ones((), device="cuda").item()
    assert events.since(start).read_skipped_value
    assert events.since(later) == events.Activity()


def test_the_programs_modes_do_not_see_the_cpu_work():
    x = torch.ones(4, 4, device="cuda")
    with torch.device("cuda"), torch.autocast("cpu"), torch.inference_mode():
        product = torch.nn.functional.dropout(x * 1.001 @ x, 0.5)
    assert product.unique().tolist() == pytest.approx([0, 8.008])


def test_torch_compile_does_not_trace_the_simulator():
    graphs = []

    def back_end(graph, inputs):
        graphs.append(graph)
        return graph

    compiled = torch.compile(lambda x: (x + 1).nonzero(), backend=back_end)
    assert compiled(torch.tensor([-1, 1], device="cuda")).tolist() == [[1]]
    assert len(graphs) == 1


def test_a_graph_computes_at_each_replay_and_not_during_capture():
    x, total = torch.ones(8, 8, device="cuda"), torch.zeros(8, 8, device="cuda")
    graph, start = torch.cuda.CUDAGraph(), events.checkpoint()
    with torch.cuda.graph(graph):
        y = (x @ x).half() + 1
        total += y
        noise = torch.rand(4, device="cuda")
    assert total.sum() == 0
    draws = set()
    for fill, expected in ((2, 33), (3, 73)):
        x.fill_(fill)
        graph.replay()
        assert y[0, 0] == expected
        draws.add(tuple(noise.tolist()))
    assert total[0, 0] == 33 + 73
    assert len(draws) == 2
    assert events.since(start).notes == ()


def test_a_graph_captures_the_power_of_a_number():
    step, graph = torch.ones((), device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        decay = torch.pow(0.5, step)  # as in a capturable Adam
    step.fill_(3)
    graph.replay()
    assert (decay.item(), decay.dtype) == (0.125, torch.float32)


def test_a_graphs_output_is_unknown_until_it_is_replayed():
    x, graph = torch.ones(8, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = x + 1
    start = events.checkpoint()
    y.cpu()
    assert events.since(start).read_skipped_value


def test_replaying_a_graph_whose_input_is_gone_is_an_error():
    x, graph = torch.ones(1 << 22, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        x.add_(1)
    graph.replay()
    del x
    torch.cuda.empty_cache()
    with pytest.raises(RuntimeError, match="Keep the graph's inputs alive"):
        graph.replay()
