"""Operators that read a size back from the card, at sizes whose lowest bytes are zero."""

import pytest
import torch

OPERATORS = {
    "repeat_interleave": lambda x: x[:1].repeat_interleave(x[-1:] + 1),
    "nonzero": lambda x: (x + 1).nonzero(),
    "masked_select": lambda x: x[x >= 0],
    "unique": torch.unique,
    "unique_consecutive": torch.unique_consecutive,
    "unique along a dimension": lambda x: torch.unique(x[:, None], dim=0),
    "bincount": lambda x: (x + 1).bincount(),
    "one_hot": lambda x: torch.nn.functional.one_hot(x[-2:] + 1),
}


@pytest.mark.parametrize("name", OPERATORS)
@pytest.mark.parametrize("size", [255, 256, 257, 1024, 65536])
def test_it_gives_what_the_cpu_gives(name, size):
    values = torch.arange(size)
    assert torch.equal(OPERATORS[name](values.cuda()).cpu(), OPERATORS[name](values))


def test_negative_repeats_are_still_refused():
    with pytest.raises(RuntimeError, match="negative"):
        torch.repeat_interleave(torch.tensor([257, -1], device="cuda"))
