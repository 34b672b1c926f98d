from fractions import Fraction

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import GiB, KiB, MiB

from pytest_gpumem import Estimate
from pytest_gpumem.data.sizes import Allowance, format_exact, format_size, parse_size

seeded = settings(derandomize=True, max_examples=200, database=None, deadline=None)


@pytest.mark.parametrize(
    ("text", "size"),
    [
        (0, 0),
        (1.5 * GiB, 1_610_612_736),
        ("1.5 GiB", 1_610_612_736),
        (1.1 * MiB, 1_153_433),
        ("300MB", 300_000_000),
        (" 2\N{NO-BREAK SPACE}mib\t", 2 * MiB),
        (".5 KiB", 512),
        ("1.1 GB", 1_100_000_000),
        ("17", 17),
        ("17 B", 17),
    ],
)
def test_sizes(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize(
    "value",
    [
        *(-1, 1.5, True, None, 10**400, float("nan"), float("inf")),
        *("", "1 G", "1,5 GiB", "-1 MB", "5%", "9999999 TiB"),
    ],
)
def test_what_is_no_size_names_the_valid_forms(value):
    with pytest.raises(ValueError, match=r"is not a size; give .*'1.5 GiB'"):
        parse_size(value)


@seeded
@given(st.integers(0, 1 << 50))
def test_a_shown_size_reads_back_within_its_rounding(size):
    assert abs(parse_size(format_size(size)) - size) <= size / 200 + 1


@seeded
@given(st.text("0123456789.,-+e %kKmMgGiIbB\n", max_size=10))
def test_any_text_is_a_size_or_a_clear_error(text):
    try:
        outcome = parse_size(text)
    except ValueError as error:
        outcome = str(error)
    assert outcome >= 0 if isinstance(outcome, int) else "is not a size" in outcome


def test_an_unknown_size_is_not_zero():
    assert (format_size(None), format_size(0)) == ("not measured", "0 B")


def test_an_exact_size_shows_a_single_byte():
    assert format_exact(MiB + 1) == "1.00 MiB (1,048,577 B)"


def test_an_allowance_is_the_larger_of_its_parts():
    allowance = Allowance(size=MiB, percent=Fraction(2))
    assert (allowance.of(10 * MiB), allowance.of(100 * MiB)) == (MiB, 2 * MiB)
    assert Allowance.parse(" 2.5 % ").of(1000) == 25
    assert Allowance.parse("1 KiB").of(GiB) == KiB


def test_a_bare_fraction_is_not_taken_for_a_percentage():
    with pytest.raises(ValueError, match="give '5%'"):
        Allowance.parse(0.05)


def test_an_estimate_takes_sizes():
    assert Estimate("1 KiB", non_torch="2 KiB") == Estimate(KiB, None, 2 * KiB)
    with pytest.raises(ValueError, match=r"Estimate\(retained=...\): 'x' is not a size"):
        Estimate(1, "x")
