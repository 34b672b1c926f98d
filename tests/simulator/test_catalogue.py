"""GPU names, counts and card files."""

import json
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pytest_gpumem.data.sizes import GiB, KiB, MiB
from pytest_gpumem.simulator import SimulatorError, catalogue
from pytest_gpumem.simulator.catalogue import find_card, parse_spec

NVIDIA_SMI_TOTALS = {
    "t4": 15360,
    "l4": 23034,
    "a10g": 23028,
    "l40s": 46068,
    "rtx-3090": 24576,
    "rtx-4090": 24564,
    "rtx-5090": 32607,
    "rtx-pro-6000": 97887,
    "a100-40gb": 40960,
    "a100-80gb": 81920,
    "h100-80gb": 81559,
    "h200": 143771,
    "b200": 183359,
    "b300": 275040,
}


@pytest.fixture
def card_file(tmp_path):
    def write(content):
        path = tmp_path / "my card:1.json"
        path.write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
        return str(path)

    return write


def test_nvml_totals_are_those_of_the_real_cards():
    cards = {name: find_card(name) for name in catalogue.names()}
    totals = {name: (card.memory + card.driver_bytes) / MiB for name, card in cards.items()}
    assert totals == NVIDIA_SMI_TOTALS


@pytest.mark.parametrize("name", catalogue.names())
def test_every_figure_has_a_source(name):
    fields = json.loads((Path(catalogue.__file__).parent / "cards" / f"{name}.json").read_text())
    sourced = ", ".join(fields.pop("sources")).split(", ")
    assert sorted(sourced) == sorted(fields)


@pytest.mark.parametrize(
    ("spec", "count"), [("a100-40gb", 1), (" A100 40GB : 8 ", 8), ("a100_40gb:16", 16)]
)
def test_case_and_spacing_do_not_matter(spec, count):
    assert parse_spec(spec) == (find_card("a100-40gb"), count)


@pytest.mark.parametrize(
    "spec",
    [
        "",
        ":2",
        "a100",
        "../cards/t4",
        "t4:",
        "t4:0",
        "t4:17",
        "t4:-1",
        "t4:2:2",
        "no.json",
        "~no-such-user/a.json",
    ],
)
def test_a_bad_spec_lists_the_valid_forms(spec):
    with pytest.raises(SimulatorError, match=r"GPU:N, where N is 1 to 16 .* a100-40gb, .*\.json"):
        parse_spec(spec)


@settings(derandomize=True, database=None, deadline=None)
@given(st.lists(st.sampled_from(["t4", ":", "2", ".json", "~", "/", "\0", " "]) | st.text()))
def test_any_text_is_a_machine_or_a_clear_error(parts):
    try:
        _, count = parse_spec("".join(parts))
    except SimulatorError:
        return
    assert 1 <= count <= 16


def test_a_card_can_start_from_another(card_file):
    card, count = parse_spec(card_file({"like": "L4", "memory": "2 GiB"}) + ":2")
    assert (card.name, card.capability, card.memory, count) == ("NVIDIA L4", (8, 9), 2 * GiB, 2)


@pytest.mark.parametrize(
    ("capability", "threads", "blocks", "shared_kib"),
    [
        ("7.2", 2048, 32, 96),
        ("8.8", 1536, 16, 100),
        ("10.1", 1536, 24, 228),
        ("10.3", 2048, 32, 228),
        ("10.7", 1024, 16, 228),
        (11.0, 1536, 24, 228),
        (12.1, 1536, 24, 100),
    ],
)
def test_a_capability_brings_its_own_limits(card_file, capability, threads, blocks, shared_kib):
    card = find_card(card_file({"like": "l4", "capability": capability}))
    assert card.multiprocessor_limits == (threads, blocks, shared_kib * KiB)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_card_can_stand_alone_in_a_file_as_windows_saves_it(card_file, encoding):
    fields = {"name": "Mine", "memory": "8 GiB", "capability": 8.6, "multiprocessors": 46}
    card, count = parse_spec(card_file(json.dumps(fields).encode(encoding)))
    assert (card, count) == (catalogue.Card("Mine", 8 * GiB, (8, 6), 46), 1)


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        (b'{\n"like": ', "line 2"),
        (b'{"name": "\xff"}', "UTF-8"),
        pytest.param(b"[" * 100 + b"]" * 100, "nested deeper", id="deep"),
        (b'{"like": "l4", "like": "t4"}', "appears twice"),
        ([], "one object"),
        ({"name": "Mine"}, "needs memory, capability, multiprocessors"),
        ({"like": "v100"}, "like: 'v100' is not one of"),
        ({"like": "l4", "memroy": 1}, "'memroy' is not one of like, name, memory"),
        ({"like": "l4", "memory": "lots"}, 'memory must be a size .*, not "lots"'),
        ({"like": "l4", "memory": 24}, "memory must be .* from 4.00 MiB to 4.00 TiB, not 24"),
        ({"like": "l4", "memory": "100 MiB"}, "memory must be above context_bytes"),
        ({"like": "l4", "capability": "3.5"}, 'capability must be one of 7.0.*not "3.5"'),
        ({"like": "l4", "multiprocessors": True}, "multiprocessors must be .*, not true"),
        ({"like": "l4", "name": "two\nlines"}, "name must be "),
        ({"like": "l4", "peer_access": "yes"}, "peer_access must be true or false"),
    ],
)
def test_a_bad_card_file_is_named_with_its_fault(card_file, content, complaint):
    with pytest.raises(SimulatorError, match=f"my card:1.json.*{complaint}"):
        parse_spec(card_file(content))
