"""A torch without one of the private parts that the simulator calls is refused by name."""

import re
from pathlib import Path

import pytest
import torch

from pytest_gpumem import simulator
from pytest_gpumem.simulator import torch_internals


def test_every_private_name_in_the_source_is_checked():
    files = Path(simulator.__file__).parent.rglob("*.py")
    used = set(
        re.findall(r"\btorch\.((?:\w+\.)*_[A-Za-z][\w.]*)", "".join(map(Path.read_text, files)))
    )
    assert len(used) > 10
    for name in used:
        # Imported only by programs that use them; tests of compiling and of one rank cover them.
        optional = name.startswith(("_inductor.", "_C._distributed_c10d", "distributed.tensor._"))
        assert optional or any(f"{n}.".startswith(f"{name}.") for n in torch_internals.NEEDED)


def test_each_missing_name_is_reported():
    torch_internals.require(torch)
    for name in torch_internals.NEEDED:
        with pytest.raises(AttributeError, match=rf"it has no torch\.{name}$"):
            torch_internals.require(Without(torch, name))


class Without:
    """`original`, less one dotted name."""

    def __init__(self, original, name):
        self.parts = original, *name.partition(".")[::2]

    def __getattr__(self, name):
        original, first, rest = self.parts
        if name == first and not rest:
            raise AttributeError(name)
        return Without(getattr(original, name), rest) if name == first else getattr(original, name)


def test_each_gpu_test_fails_with_the_name_and_the_others_run(suite):
    (suite.path / "newer_torch.py").write_text(
        "import sys\n"
        "from pytest_gpumem.startup import when_imported\n"
        "when_imported('torch', lambda: delattr(sys.modules['torch']._C, '_set_neg'))\n"
    )
    suite.write("""
        @pytest.mark.gpumem(max_peak="2 MiB")
        @pytest.mark.parametrize("turn", range(2))
        def test_gpu(turn):
            alloc(1)

        def test_cpu():
            assert torch.ones(2).sum() == 2
    """)
    run = suite.run_fresh("-p", "newer_torch", "--gpumem-simulate=t4")
    run.assert_outcomes(passed=1, failed=2)
    run.stdout.fnmatch_lines(
        ["*The simulator cannot run torch *: it has no torch._C._set_neg. Up*"]
    )
