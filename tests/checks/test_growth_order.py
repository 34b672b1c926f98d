"""The rule behind `Sweep.assert_growth`, on curves whose formula is known."""

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from pytest_gpumem.checks.order import judge_growth, order_of_growth

seeded = settings(derandomize=True, max_examples=150, database=None, deadline=None)

constants = st.sampled_from([0, 1 << 25]) | st.integers(0, 1 << 36)
factors = st.sampled_from([2, 4096]) | st.integers(1, 10_000)
blocks = st.integers(1, 9).map(lambda shift: 1 << shift)


def sizes(at_least):
    def doubling(first, count):
        return [first << shift for shift in range(count)]

    def even(step, count):
        return [step * number for number in range(1, count + 1)]

    counts = st.integers(at_least, 6)
    return (
        st.builds(doubling, st.sampled_from([1, 64, 100, 1000]), counts)
        | st.builds(even, st.sampled_from([1, 100, 256, 1000]), counts)
        | st.lists(st.integers(1, 10_000), min_size=at_least, max_size=6, unique=True).map(sorted)
    )


def padded(size, block):
    return -(-size // block) * block


def fails(formula, sizes, max_order=1):
    return judge_growth([(size, formula(size)) for size in sizes], max_order).too_fast


@seeded
@given(sizes(3), constants, factors, st.integers(1, 3))
def test_the_order_is_found_whatever_the_constant(sizes, c, a, order):
    curve = [(size, c + a * size**order) for size in sizes]
    assert order_of_growth(curve) == pytest.approx(order, abs=1e-3)
    assert not judge_growth(curve, order).too_fast
    assert judge_growth(curve, order - 1).too_fast


@seeded
@given(sizes(4), constants, factors, st.floats(0, 1))
def test_a_line_passes_wherever_a_floor_ends(sizes, c, a, share):
    floor = int(a * sizes[-1] * share)
    assert not fails(lambda x: c + max(floor, a * x), sizes)


@seeded
@given(sizes(3), constants, factors, blocks, st.integers(1, 2))
def test_padding_adds_no_order(sizes, c, a, block, order):
    assert not fails(lambda x: c + a * padded(x, block) ** order, sizes, order)
    assert not fails(lambda x: c + a * (1 << (x - 1).bit_length()) ** order, sizes, order)


@seeded
@given(sizes(4), constants, factors, factors, blocks)
def test_a_line_passes_when_only_part_of_it_is_padded(sizes, c, a, b, block):
    assume(len({padded(size, block) for size in sizes[-5:]}) > 2)
    assert not fails(lambda x: c + a * padded(x, block) + b * x, sizes)


@seeded
@given(sizes(3), constants, factors, st.floats(0, 4))
def test_a_square_fails_beside_a_constant_and_a_line(sizes, c, a, times):
    b = int(a * sizes[-2] * times)
    assert fails(lambda x: c + b * x + a * x * x, sizes)


@seeded
@given(sizes(3), constants, factors, blocks)
def test_a_padded_square_fails_once_the_sizes_are_well_apart(sizes, c, a, block):
    assert fails(lambda x: c + a * padded(x, block) ** 2, [8 * block * x + 1 for x in sizes])


@seeded
@given(sizes(3), factors, st.floats(0, 1))
def test_a_square_fails_above_a_floor(sizes, a, share):
    assume(sizes[-1] > 1.5 * sizes[-2])
    floor = int(a * sizes[-2] ** 2 * share)
    assert fails(lambda x: max(floor, a * x * x), sizes)


@seeded
@given(sizes(3), constants, factors, st.floats(0, 1), st.just(1) | blocks)
def test_no_floor_or_padding_makes_a_square_pass_for_certain(sizes, c, a, share, block):
    floor = int(a * sizes[-2] ** 2 * share)
    assume(padded(sizes[-1], block) > 1.5 * padded(sizes[-2], block))
    growth = judge_growth([(x, c + max(floor, a * padded(x, block) ** 2)) for x in sizes], 1)
    assert growth.too_fast or growth.undecided


@pytest.mark.parametrize("constant", [0, 1 << 30])
def test_a_square_that_takes_over_from_a_line_fails(constant):
    assert fails(lambda x: constant + max(8 * x, x * x), [2, 4, 8, 16])


def test_a_costly_first_call_is_not_taken_for_a_floor():
    assert fails(lambda x: 500 + x * x + 100 * (x == 1), [1, 2, 4, 8])


def test_a_fourth_size_tells_a_floor_from_a_curve():
    def floored(x):
        return max(36, 12 * x)

    def square(x):
        return 32 + x * x

    assert [floored(x) for x in (2, 4, 8)] == [square(x) for x in (2, 4, 8)]
    assert fails(square, [2, 4, 8])
    for four in ([1, 2, 4, 8], [2, 4, 8, 16]):
        assert (fails(floored, four), fails(square, four)) == (False, True)
