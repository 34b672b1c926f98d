"""Triton kernels get their values, or what they write is unknown and noted."""

import pytest
import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice

from pytest_gpumem import simulator
from pytest_gpumem.simulator.values import events
from pytest_gpumem.simulator.values.budget import budget

LARGE = 1 << 19  # in fp32, above what is always computed


def known(*tensors):
    """Whether a later test could read each tensor without getting a note."""
    results = []
    for tensor in tensors:
        start = events.checkpoint()
        tensor.cpu()
        results.append(not events.since(start).read_skipped_value)
    return results


def unknown(size, dtype=torch.float32):
    limit, budget.limit = budget.limit, 0
    result = torch.ones(LARGE, device="cuda")[:size].to(dtype, copy=True)
    budget.limit = limit
    assert known(result) == [False]
    return result


def empty(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="cuda")


def assert_right(actual, expected, **tolerance):
    assert known(actual) == [True]
    torch.testing.assert_close(actual.cpu(), expected, equal_nan=True, **tolerance)


@triton.jit
def scale(source, target, count, factor=2.0, BLOCK: tl.constexpr = 1024):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(target + i, tl.load(source + i, i < count) * factor, i < count)


def scaled(source, target, count):
    scale[lambda meta: (triton.cdiv(count, meta["BLOCK"]),)](source, target, count)
    return target


@pytest.mark.fresh_process
def test_a_kernel_is_computed_in_many_batches_and_touches_only_what_its_mask_allows():
    start = events.checkpoint()
    target = torch.full((LARGE,), 7.0, device="cuda")  # a fill that is put off
    scaled(torch.arange(LARGE, device="cuda").float(), target[16:], LARGE - 48)
    expected = torch.full((LARGE,), 7.0)
    expected[16:-32] = torch.arange(LARGE - 48) * 2
    assert_right(target, expected)
    assert events.since(start).notes == ()


@pytest.mark.fresh_process
def test_above_the_value_limit_only_what_is_written_is_unknown():
    source, target = torch.ones(LARGE, device="cuda"), empty(LARGE)
    budget.limit = 0
    start = events.checkpoint()
    scaled(source, target, LARGE)
    assert events.since(start).notes == ("values skipped",)
    assert known(source, target) == [True, False]
    assert_right(scaled(torch.ones(64, device="cuda"), empty(64), 64), torch.full((64,), 2.0))


@pytest.mark.fresh_process
def test_unknown_values_spread_and_go_only_when_all_are_overwritten():
    ones = torch.ones(64, device="cuda")
    assert known(scaled(unknown(64), empty(64), 64)) == [False]
    assert known(scaled(ones, unknown(64), 48)) == [False]
    assert known(scaled(ones, unknown(128)[:64], 64)) == [False]
    assert_right(scaled(ones, unknown(64), 64), torch.full((64,), 2.0))


@pytest.mark.fresh_process
def test_the_programs_settings_do_not_reach_the_computing():
    source, target = torch.ones(64, device="cuda"), empty(64)
    torch.set_default_tensor_type(torch.cuda.HalfTensor)
    torch.use_deterministic_algorithms(True)
    allocations = torch.cuda.memory_stats()["allocation.all.allocated"]
    with torch.inference_mode(), torch.autocast("cuda"):
        scaled(source, target, 48)
    assert torch.cuda.memory_stats()["allocation.all.allocated"] == allocations
    assert target[:48].tolist() == [2] * 48


@pytest.mark.fresh_process
def test_a_graph_computes_its_kernels_at_each_replay():
    source, target = torch.ones(64, device="cuda"), torch.zeros(64, device="cuda")
    scaled(source, empty(64), 64)
    graph, start = torch.cuda.CUDAGraph(), events.checkpoint()
    with torch.cuda.graph(graph):
        scaled(source, target, 64)
    assert_right(target, torch.zeros(64))
    for number in (3.0, 4.0):
        source.fill_(number)
        graph.replay()
        assert_right(target, torch.full((64,), 2 * number))
    assert events.since(start).notes == ()
    source.copy_(unknown(64))
    graph.replay()
    assert known(target) == [False]


@pytest.mark.fresh_process
def test_an_access_outside_the_tensors_is_not_made():
    source, target, neighbour = (torch.ones(128, device="cuda") for _ in range(3))
    assert neighbour.data_ptr() == target.data_ptr() + target.nbytes
    start = events.checkpoint()
    scaled(torch.ones(256, device="cuda"), target, 256)
    expected = ["Triton kernel scale (an access outside its tensors)"]
    assert events.since(start).not_computable == expected
    assert known(source, target) == [True, False]
    assert_right(neighbour, torch.ones(128))


@pytest.mark.fresh_process
def test_tuning_computes_only_the_real_launch():
    configs = [triton.Config({"BLOCK": size}) for size in (64, 1024)]
    tuned = triton.autotune(configs, key=["count"])(scale)
    x, start = torch.ones(64, device="cuda"), events.checkpoint()
    tuned[1,](x, x, 64)
    assert_right(x, torch.full((64,), 2.0))
    assert events.since(start).notes == ()


@triton.jit
def count_tokens(counts, lengths, logits, best):
    i = tl.program_id(0)
    tl.store(counts + i, tl.load(counts + i) + (tl.load(lengths + i) >= 8))
    tl.store(best + i, tl.load(logits + i) + 1)


@pytest.mark.fresh_process
def test_counts_are_still_worked_out_beside_unknown_values():
    counts, lengths = (torch.tensor(x, device="cuda") for x in ([1, 1], [9, 3]))
    count_tokens[2,](counts, lengths, torch.ones(2, device="cuda"), empty(2))
    assert_right(counts, torch.tensor([2, 1]))
    count_tokens[2,](counts, lengths, unknown(2), best := empty(2))
    assert (counts.tolist(), best.tolist()) == ([3, 1], [0, 0])
    assert known(counts, lengths, best) == [False, True, False]


@triton.jit(noinline=True)
def halve_or_triple(n):
    if n % 2 == 0:
        return n // 2
    return 3 * n + 1


@triton.jit
def branch(numbers, steps, sums, count):
    i = tl.program_id(0) + tl.num_programs(0) * tl.program_id(1)
    if i >= count:
        return
    n, taken = tl.load(numbers + i), 0
    while n != 1:
        n = halve_or_triple(n)
        taken += 1
    total, source = 0, numbers
    for _ in range(i):
        total += tl.load(source)
        source += 1
    if i % 3 == 0:
        target = steps
        tl.store(sums + i, total)
    else:
        target = sums
        tl.store(steps + i, taken)
    tl.store(target + i, tl.where(i % 3 == 0, taken, total))


@pytest.mark.fresh_process
def test_programs_loop_branch_and_return_each_in_their_own_way():
    numbers = torch.arange(1, 8, dtype=torch.int32, device="cuda")
    steps, sums = (torch.full((9,), -1, dtype=torch.int32, device="cuda") for _ in range(2))
    branch[3, 3](numbers, steps, sums, 7)
    assert steps.tolist() == [0, 1, 7, 2, 5, 8, 16, -1, -1]
    assert sums.tolist() == [0, 1, 3, 6, 10, 15, 21, -1, -1]
    assert known(numbers, steps, sums) == [True] * 3

    # From the zeros that stand for unknown values, the loop would never end.
    branch[3, 3](numbers := unknown(7, torch.int32), steps, sums, 7)
    assert known(steps, sums) == [False, False]


@triton.jit
def multiply(a, b, c, rows, DEPTH: tl.constexpr):
    i, j = tl.program_id(0) * 16 + tl.arange(0, 16), tl.arange(0, 16)
    total = tl.zeros([16, 16], tl.float32)
    for k in range(0, DEPTH, 16):
        left = tl.load(a + i[:, None] * DEPTH + k + j[None, :], i[:, None] < rows, other=0.0)
        total = tl.dot(left, tl.load(b + j[:, None] * DEPTH + k + j[None, :]).T, total)
    tl.store(c + i[:, None] * 16 + j[None, :], total.to(tl.bfloat16), i[:, None] < rows)


@pytest.mark.fresh_process
def test_a_matrix_product_in_bfloat16():
    torch.manual_seed(0)
    a, b = torch.randn(40, 48).bfloat16(), torch.randn(16, 48).bfloat16()
    multiply[3,](a.cuda(), b.cuda(), c := empty(40, 16, dtype=torch.bfloat16), 40, 48)
    assert_right(c, (a.float() @ b.float().T).bfloat16())


@pytest.mark.fresh_process
def test_work_counts_against_the_limit_although_the_tensors_are_within_it():
    a = torch.ones(4096, 1024, dtype=torch.bfloat16, device="cuda")
    c = empty(4096, 16, dtype=torch.bfloat16)
    budget.limit = 4 * a.nbytes
    assert known(a + 1) == [True]
    start = events.checkpoint()
    multiply[256,](a, a, c, 4096, 1024)
    assert events.since(start).notes == ("values skipped",)
    assert known(a, c) == [True, False]


@triton.jit
def integers(numbers, floats, out):
    i = tl.arange(0, 8)
    n, x = tl.load(numbers + i), tl.load(floats + i)
    u = n.to(tl.uint32)
    results = (
        n // -3, n % -3, n >> 1, u >> 1, u // 3, u > 5, tl.umulhi(u, u), tl.maximum(u, 5),
        n.to(tl.int8), x.to(tl.int32), x != x, x >= 1, tl.cumsum(n % 4, reverse=True), tl.sort(n),
        tl.gather(n, 7 - i, 0), tl.histogram(n & 7, 8), tl.argmax(n, 0) + 0 * i,
    )  # fmt: skip
    for row in tl.static_range(len(results)):
        tl.store(out + 8 * row + i, results[row].to(tl.int64))


@pytest.mark.fresh_process
def test_integers_behave_as_on_a_gpu():
    n = [-7, 7, 0, -1, 2**31 - 1, -(2**31), 200, 4]
    x = [-2.7, 2.7, float("nan"), float("inf"), -1e20, 0.5, 1.0, -0.0]
    u = [each % 2**32 for each in n]
    by_four = [each - 4 * int(each / 4) for each in n]
    expected = [
        [int(each / -3) for each in n],
        [each + 3 * int(each / -3) for each in n],
        [each >> 1 for each in n],
        [each >> 1 for each in u],
        [each // 3 for each in u],
        [each > 5 for each in u],
        [each * each >> 32 for each in u],
        [max(each, 5) for each in u],
        [(each + 128) % 256 - 128 for each in n],
        [-2, 2, 0, 2**31 - 1, -(2**31), 0, 1, 0],
        [each != each for each in x],
        [each >= 1 for each in x],
        [sum(by_four[i:]) for i in range(8)],
        sorted(n),
        n[::-1],
        [sum(each & 7 == bucket for each in n) for bucket in range(8)],
        [4] * 8,
    ]
    out = empty(len(expected), 8, dtype=torch.int64)
    integers[1,](torch.tensor(n).int().cuda(), torch.tensor(x).cuda(), out)
    assert_right(out, torch.tensor(expected))


@triton.jit
def floats(numbers, out):
    i = tl.arange(0, 8)
    x = tl.load(numbers + i)
    even, odd = tl.split(x.reshape(4, 2))
    results = (
        tl.exp2(x), tl.erf(x), tl.maximum(x, 0.5), tl.maximum(x, 0.5, tl.PropagateNan.ALL),
        tl.clamp(x, -1, 1), libdevice.tanh(x), libdevice.pow(x, 3), libdevice.round(x),
        libdevice.nearbyint(x), libdevice.isinf(x), libdevice.mul_rn(x, x), x.to(tl.bfloat16),
        x.to(tl.float16, fp_downcast_rounding="rtz"), tl.join(odd, even).reshape(8),
        tl.where(x > 0, x, float("-inf")),
    )  # fmt: skip
    for row in tl.static_range(len(results)):
        tl.store(out + 8 * row + i, results[row].to(tl.float32))


@pytest.mark.fresh_process
def test_floats_behave_as_on_a_gpu():
    nan, inf = float("nan"), float("inf")
    x = torch.tensor([-2.5, 0.5, 1.5, 1.0007, nan, inf, 0.0, -3.0])
    expected = [
        x.exp2(),
        x.erf(),
        torch.where(x > 0.5, x, 0.5),
        x.clamp(min=0.5),
        x.nan_to_num(-1).clamp(-1, 1),
        x.tanh(),
        x**3,
        torch.tensor([-3, 1, 2, 1, nan, inf, 0, -3]),
        x.round(),
        x.isinf().float(),
        x * x,
        x.bfloat16().float(),
        torch.tensor([-2.5, 0.5, 1.5, 1, nan, inf, 0, -3]),
        x.view(4, 2).flip(1).flatten(),
        torch.where(x > 0, x, -inf),
    ]
    floats[1,](x.cuda(), out := empty(len(expected), 8))
    assert_right(out, torch.stack(expected))


@triton.jit
def tally(bins, total, highest, next_ticket, tickets):
    i = tl.program_id(0) * 4 + tl.arange(0, 4)
    tl.atomic_add(bins + i % 3, i.to(tl.float32), i < 18)
    tl.atomic_add(total, 1)
    tl.atomic_max(highest + i % 2, -i)
    tl.store(tickets + i, tl.atomic_add(next_ticket + 0 * i, 1))


@pytest.mark.fresh_process
def test_atomics_on_one_address_all_count():
    bins, tickets = torch.zeros(3, device="cuda"), empty(20, dtype=torch.int32)
    total, highest, next_ticket = (torch.tensor(x).int().cuda() for x in ([0], [-9, -9], [0]))
    tally[5,](bins, total, highest, next_ticket, tickets)
    assert_right(bins, torch.arange(18.0).view(6, 3).sum(0))
    assert (total.item(), highest.tolist(), next_ticket.item()) == (5, [0, -1], 20)
    assert sorted(tickets.tolist()) == list(range(20))


@triton.jit
def under_lock(lock, total):
    while tl.atomic_cas(lock, 0, 1) == 1:
        pass
    tl.store(total, tl.load(total) + tl.program_id(0))
    tl.atomic_xchg(lock, 0)


@pytest.mark.fresh_process
def test_programs_take_turns_at_a_lock_and_an_endless_wait_is_noted():
    lock, total = (torch.zeros(1, dtype=torch.int32, device="cuda") for _ in range(2))
    under_lock[5,](lock, total)
    assert_right(total, torch.tensor([10]).int())
    start = events.checkpoint()
    under_lock[5,](lock.fill_(1), total)
    expected = ["Triton kernel under_lock (programs that wait for each other)"]
    assert events.since(start).not_computable == expected
    assert known(total) == [False]


@triton.jit
def copy_between(tables):
    sources, targets = tables
    i = tl.program_id(0)
    source = tl.load(sources + i).to(tl.pointer_type(tl.int32))
    tl.store(tl.load(targets + i).to(tl.pointer_type(tl.int32)), tl.load(source) + 1)


@pytest.mark.fresh_process
def test_tensors_are_reached_through_tables_of_pointers():
    def copy(sources):
        targets = [torch.zeros(1, dtype=torch.int32, device="cuda") for _ in sources]
        tables = [[tensor.data_ptr() for tensor in each] for each in (sources, targets)]
        copy_between[len(sources),](tuple(torch.tensor(table).cuda() for table in tables))
        return known(*targets), [target.item() for target in targets]

    sources = [torch.tensor([n]).int().cuda() for n in (3, 5, 7)]
    assert copy(sources) == ([True] * 3, [4, 6, 8])
    assert copy([sources[0], unknown(1, torch.int32)]) == ([False] * 2, [4, 1])


@triton.jit(debug=True)
def exponential(source, target):
    x = tl.load(source)
    tl.device_assert(x >= 0, "no negatives")
    y = tl.inline_asm_elementwise("ex2.approx.f32 $0, $1;", "=r,r", [x], tl.float32, True, 1)
    tl.store(target, y)


@pytest.mark.fresh_process
def test_inline_assembly_is_noted_by_name_and_a_failed_assertion_raises():
    source, target, start = torch.ones(1, device="cuda"), empty(1), events.checkpoint()
    exponential[1,](source, target)
    assert events.since(start).not_computable == ["Triton kernel exponential (inline assembly)"]
    assert known(source, target) == [True, False]
    with pytest.raises(RuntimeError, match="assertion in Triton kernel exponential: no negatives"):
        exponential[1,](-source, target)


DESCRIPTORS = """
from pytest_gpumem import simulator
simulator.activate("h100-80gb")

import torch, triton, triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor
from pytest_gpumem import simulator
from pytest_gpumem.simulator.values import events

@triton.jit
def add_rows(source, target, rows):
    tiles = tl.make_tensor_descriptor(source, [rows, 8], [8, 1], [8, 8])
    sums = tl.make_tensor_descriptor(target, [rows, 8], [8, 1], [8, 8])
    row = tl.program_id(0) * 8
    sums.store([row, 0], tiles.load([row, 0]) + tiles.load([row + 1, 0]))

@triton.jit
def clear(target):
    target.store([0, 0], tl.zeros([8, 8], tl.float32))

triton.set_allocator(lambda size, *_: torch.empty(size, dtype=torch.int8, device="cuda"))
start = events.checkpoint()
source = torch.arange(16.0, device="cuda")[:, None].repeat(1, 8)
target = torch.full_like(source, -1)
add_rows[2,](source, target, 11)
assert target[:, 7].tolist() == [*range(1, 20, 2), 10] + [-1] * 5, target
assert not events.since(start).notes
clear[1,](TensorDescriptor.from_tensor(target, [8, 8]))
target.cpu()
print(events.since(start).not_computable, events.since(start).read_skipped_value)
"""


def test_descriptors_made_in_a_kernel_work_and_those_made_on_the_host_are_noted(
    run_python, tmp_path
):
    (tmp_path / "descriptors.py").write_text(DESCRIPTORS)  # Triton reads a kernel's source
    done = run_python("import descriptors")
    expected = ["Triton kernel clear (a descriptor made on the host)"]
    assert done.stdout == f"{expected} True\n", done.stderr


@pytest.mark.fresh_process
def test_a_kernel_goes_on_from_what_absent_ranks_are_taken_to_send():
    with simulator.one_rank(4):
        torch.distributed.all_reduce(total := torch.ones(3, device="cuda"))
        doubled = scaled(total, empty(3), 3)
        assert (doubled.tolist(), known(doubled)) == ([8, 8, 8], [False])
