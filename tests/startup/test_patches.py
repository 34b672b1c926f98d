"""`pytest.main()` leaves the process as it found it."""

import json
import os
import re
import subprocess
import sys

import pytest
from support import fresh_gpu

from pytest_gpumem import simulator

# All that a measured test may find changed, among what `state` looks at.
MAY_CHANGE = re.compile(
    r"""threads | sockets | history | collector | sys\.meta_path | subprocess\.Popen\.__init__
    | \$PYTHONPATH | \$PYTEST_GPUMEM_(PARENTS|STARTUP)
    | os\.(kill|killpg|_exit|execv|execve|putenv)
    | gc\.(collect|freeze|unfreeze|get_objects|get_referrers|get_freeze_count)
    | torch\.(autograd\._engine_run_backward|fx\._symbolic_trace\.inspect|cuda\._queued_calls)
    | torch\.cuda\.CUDAGraph\.(capture_begin|capture_end|reset|__del__)
    | torch\._C\._(cuda|accelerator|host)_(
        memoryStats | getDeviceStats | reset(Peak|Accumulated)(Host)?(Memory)?Stats
        | empty(Host)?Cache | cudaCachingAllocator_enable | clearCublasWorkspaces
        | (get|set|reset)Cublas(Lt)?WorkspaceSize | record_memory_history(_legacy)?
        | isHistoryEnabled | customAllocator
    )""",
    re.VERBOSE,
)

STATE = """
import _thread, gc, os, subprocess, sys, threading

def state():
    torch = sys.modules["torch"]
    owners = {"os": os, "gc": gc, "subprocess": subprocess, "subprocess.Popen": subprocess.Popen}
    owners |= {"torch._C": torch._C, "torch.cuda": torch.cuda, "torch.autograd": torch.autograd}
    owners |= {"torch.cuda.CUDAGraph": torch.cuda.CUDAGraph, "torch.Tensor": torch.Tensor}
    owners["torch.fx._symbolic_trace"] = torch.fx._symbolic_trace
    found = {
        f"{prefix}.{name}": id(value)
        for prefix, owner in owners.items()
        for name, value in vars(owner).items()
        if callable(value) or name == "inspect"
    }
    found |= {f"${name}": value for name, value in os.environ.items()}
    found["sys.meta_path"] = [f for f in map(repr, sys.meta_path) if "gpumem" in f]
    found["torch.cuda._queued_calls"] = [
        repr(call) for call, _ in torch.cuda._queued_calls
        if not torch.cuda._initialized and "measure" in getattr(call, "__module__", "")
    ]
    found["threads"] = _thread._count()
    found["sockets"] = sum("socket" in os.path.realpath(f.path) for f in os.scandir("/dev/fd"))
    found["collector"] = gc.isenabled(), gc.get_threshold(), gc.callbacks[:], gc.get_freeze_count()
    found["history"] = torch.cuda._initialized and torch._C._cuda_isHistoryEnabled()
    return found

def changed(before):
    now = state()
    of_others = {"$PYTEST_VERSION", "$PYTEST_CURRENT_TEST", "torch.cuda._get_device_properties"}
    return sorted(k for k in {*before, *now} - of_others if before.get(k) != now.get(k))
"""

PROGRAM = """
import json, sys
from pytest_gpumem import simulator
if sys.argv[1]:
    simulator.activate(sys.argv[1])
import pytest, torch, torch.fx, watch

watch.BEFORE = watch.state()
for _ in range(2):
    status = pytest.main(["-q", "-p", "no:rerunfailures", *sys.argv[2:]])
    print(json.dumps([status, watch.DURING, watch.changed(watch.BEFORE)]), file=sys.stderr)
"""

TEST = """
    import watch

    @pytest.mark.gpumem(estimate="1 GiB")
    def test_it():
        watch.DURING = watch.changed(watch.BEFORE)
        if torch.cuda.is_available():
            torch.ones(8, device="cuda", requires_grad=True).sum().backward()
"""


def run_program(suite, program, *args, **environ):
    suite.write(STATE, "watch.py", prelude="")
    done = subprocess.run(
        [sys.executable, "-c", program, *args],
        env=simulator.without_simulation(os.environ) | environ,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return [json.loads(line) for line in done.stderr.splitlines() if line.startswith("[")]


def gpu():
    return "a100-40gb" if simulator.active() else ""


def test_with_a_gpu_each_change_is_expected_and_undone(suite):
    suite.write(TEST)
    first, second = run_program(suite, PROGRAM, gpu())
    for status, during, afterwards in (first, second):
        assert {"os.kill", "torch._C._cuda_memoryStats", "threads"} <= set(during)
        assert [name for name in during if not MAY_CHANGE.fullmatch(name)] == []
        assert (status, afterwards) == (0, [])


def test_with_no_gpu_nothing_changes_at_all(suite):
    suite.write(TEST)
    assert run_program(suite, PROGRAM, "", CUDA_VISIBLE_DEVICES="") == [[0, [], []]] * 2


def test_children_can_be_left_untracked(suite):
    suite.write(TEST)
    for status, during, afterwards in run_program(suite, PROGRAM, gpu(), "-ogpumem_children=false"):
        assert "torch._C._cuda_memoryStats" in during
        of_tracking = ("os.kill", "os._exit", "os.exec", "subprocess", "$", "sockets")
        assert [name for name in during if name.startswith(of_tracking)] == []
        assert (status, afterwards) == (0, [])


@pytest.mark.simulated
def test_a_simulation_leaves_the_environment_and_can_be_run_again(suite):
    suite.write("""
        import subprocess, sys

        @pytest.mark.gpumem(max_peak=MiB)
        def test_a_child_is_simulated():
            subprocess.run([sys.executable, "-c", "import pynvml; pynvml.nvmlInit()"], check=True)
    """)
    program = f"""if True:
        import json, os, subprocess, sys, pytest
        def state(): return dict(os.environ), subprocess.Popen.__init__, os.kill
        os.environ.pop("PYTEST_CURRENT_TEST")  # pytest would
        before = state()
        for _ in range(2):
            print(json.dumps([pytest.main({fresh_gpu()}), state() == before]), file=sys.stderr)
    """
    assert run_program(suite, program) == [[0, True]] * 2
