"""Starting a simulation: building, what can stop it, and what children inherit."""

import json
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from textwrap import dedent

import pytest

from pytest_gpumem.data.sizes import MiB

START = "import os, subprocess, sys\nfrom pytest_gpumem import simulator\n"
ACTIVATE = START + "simulator.activate('t4:2')\n"
EXECUTE = START + "sys.exit(simulator.exec_simulated('t4:2', sys.argv[1:]))"
SHOW_CARDS = dedent("""
    import pynvml
    pynvml.nvmlInit()
    card = pynvml.nvmlDeviceGetHandleByIndex(0)
    holders = pynvml.nvmlDeviceGetComputeRunningProcesses(card)
    print(pynvml.nvmlDeviceGetCount(), pynvml.nvmlDeviceGetName(card), len(holders))
""")
OPEN_CONTEXT = "import ctypes; ctypes.CDLL('libcudart.so').cudaSetDevice(0)\n"


def output_of(result):
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout.strip()


def complaint_of(result):
    assert "SimulatorError: " in result.stderr
    return result.stderr.rpartition("SimulatorError: ")[2]


def test_starting_imports_no_heavy_library(run_python):
    code = ACTIVATE + "print({'torch', 'pytest', 'pynvml', 'pandas'} & set(sys.modules))"
    assert output_of(run_python(code)) == "set()"


def test_builds_can_race_and_then_need_no_compiler(run_python, tmp_path):
    cache = tmp_path / "a cache"

    def start(**environ):
        return output_of(run_python(ACTIVATE + SHOW_CARDS, PYTEST_GPUMEM_CACHE=cache, **environ))

    with ThreadPoolExecutor() as threads:
        racing = [threads.submit(start) for _ in range(2)]
    assert [build.result() for build in racing] == ["2 Tesla T4 0"] * 2
    assert len(list(cache.iterdir())) == 1
    assert start(CC="no-such-compiler") == "2 Tesla T4 0"


@pytest.mark.parametrize(
    ("environ", "complaint"),
    [
        ({"PATH": "", "CC": ""}, "needs a C compiler on first use, and none was found. Install"),
        ({"CC": "no-such-compiler"}, "CC names 'no-such-compiler', which was not found"),
        ({"CC": "false"}, "false failed while building"),
        ({"PYTEST_GPUMEM_CACHE": "/dev/null/cache"}, "Set PYTEST_GPUMEM_CACHE to a folder"),
    ],
)
def test_a_build_that_cannot_happen_says_why(run_python, tmp_path, environ, complaint):
    result = run_python(ACTIVATE, **{"PYTEST_GPUMEM_CACHE": tmp_path} | environ)
    assert complaint in complaint_of(result)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("cuda", "complaint"), [(None, "CPU-only or ROCm build"), ("11.8", "does not know CUDA 11")]
)
def test_another_build_of_torch_is_named(run_python, tmp_path, cuda, complaint):
    (tmp_path / "torch").mkdir()
    (tmp_path / "torch" / "__init__.py").touch()
    (tmp_path / "torch" / "version.py").write_text(f"cuda: Optional[str] = {cuda!r}\n")
    assert complaint in complaint_of(run_python(ACTIVATE))


@pytest.mark.parametrize(
    ("before", "complaint"),
    [
        ("sys.platform = 'darwin'", "runs only on Linux, and this is darwin"),
        ("sys.modules['torch'] = sys", "torch was imported before the simulator could start"),
        ("simulator.activate('l4')", "already simulates 'l4'"),
        ("simulator.activate('t4')", "already simulates 't4'"),
        ("simulator.inject_error()", "No GPU is being simulated"),
        (
            "import ctypes; from pytest_gpumem.simulator import toolkit\n"
            "ctypes.CDLL(toolkit.find_toolkit().runtime)",
            "was loaded before the simulator could stand in for it",
        ),
    ],
)
def test_the_wrong_moment_or_place_is_named(run_python, before, complaint):
    assert complaint in complaint_of(run_python(f"{START}{before}\nsimulator.activate('t4:2')"))


def test_asking_again_for_the_same_cards_changes_nothing(run_python):
    code = ACTIVATE + "print(simulator.active() is simulator.activate(' T4 : 2'))"
    assert output_of(run_python(code)) == "True"


def test_the_value_limit_can_change_until_torch_is_imported(run_python):
    code = ACTIVATE + dedent("""
        print(simulator.activate("t4:2", value_limit=0).value_limit)
        sys.modules["torch"] = sys
        simulator.activate("t4:2", value_limit=1)
    """)
    result = run_python(code)
    assert result.stdout.strip() == "0"
    assert "cannot change once torch is imported" in complaint_of(result)


def test_descendants_share_a_users_card_without_its_file(run_python, tmp_path):
    (tmp_path / "card.json").write_text(json.dumps({"like": "l4", "name": "Mine 1"}))
    code = f"{START}simulator.activate('card.json:3'); os.remove('card.json')\n{OPEN_CONTEXT}"
    code += "subprocess.run(['sh', '-c', '\"$@\"; true', 'sh', sys.executable, '-c', sys.argv[1]])"
    assert output_of(run_python(code, SHOW_CARDS, TMPDIR=tmp_path)) == "3 Mine 1 1"
    assert not list(tmp_path.iterdir())


def test_a_child_that_outlives_the_run_keeps_its_cards(run_python):
    code = ACTIVATE + "subprocess.Popen([sys.executable, '-c', sys.argv[1]], stdin=-1); os._exit(0)"
    grandchild = f"subprocess.run([sys.executable, '-c', {SHOW_CARDS!r}])"
    orphan = f"{START}sys.stdin.read()\n{OPEN_CONTEXT}{grandchild}"
    assert output_of(run_python(code, orphan)) == "2 Tesla T4 1"


def test_a_child_can_leave_the_simulation(run_python):
    code = START + dedent("""
        before = dict(os.environ)
        simulator.exec_simulated("t4", ["true"])
        after = simulator.without_simulation(os.environ)
        print({name for name, _ in before.items() ^ after.items()} - {"PYTEST_GPUMEM_CACHE"})
        print(os.environ["TRITON_CACHE_DIR"], flush=True)
        subprocess.run([sys.executable, "-c", sys.argv[1]], env=after)
    """)
    result = run_python(code, START + "print(simulator.active())", TRITON_CACHE_DIR="mine")
    assert output_of(result).split() == ["set()", "mine/simulated", "None"]


def test_a_command_runs_unchanged_and_uses_the_async_back_end(run_python):
    # torch picks its back end as it loads, so this needs an interpreter of its own.
    script = dedent("""
        import torch
        torch.empty(2**20, device="cuda:1")
        total = torch.arange(4, device="cuda").sum().item()
        print(torch.cuda.get_allocator_backend(), torch.cuda.max_memory_allocated(1), total)
        print(round(torch.cuda.mem_get_info()[1], -9))
    """)
    environ = {"PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync"}
    result = run_python(EXECUTE, sys.executable, "-c", script, **environ)
    assert output_of(result).split() == ["cudaMallocAsync", str(4 * MiB), "6", str(16 * 10**9)]


def test_a_program_outside_python_sees_the_cards_through_nvml(run_python, tmp_path):
    (tmp_path / "count.c").write_text(
        dedent("""
            #include <dlfcn.h>
            int main(void) {
                void *nvml = dlopen("libnvidia-ml.so.1", RTLD_NOW);
                unsigned count = 0;
                ((int (*)(void))dlsym(nvml, "nvmlInit_v2"))();
                ((int (*)(unsigned *))dlsym(nvml, "nvmlDeviceGetCount_v2"))(&count);
                return count;
            }
        """)
    )
    subprocess.run(["cc", "count.c", "-ldl", "-o", "count"], cwd=tmp_path, check=True)
    assert run_python(EXECUTE, "./count").returncode == 2


@pytest.mark.parametrize(("script", "status"), [("exit 7", 7), ("kill -9 $$", 137)])
def test_a_commands_status_is_passed_on(run_python, script, status):
    assert run_python(EXECUTE, "sh", "-c", script).returncode == status


@pytest.mark.parametrize(
    ("command", "complaint"), [([], "no command"), (["no-such"], "Cannot run 'no-such'")]
)
def test_a_missing_command_is_named(run_python, command, complaint):
    assert complaint in complaint_of(run_python(EXECUTE, *command))


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_reaches_the_command(bare_environ, number):
    script = "import signal; signal.signal(2, signal.SIG_DFL); print(flush=True); signal.pause()"
    command = [sys.executable, "-c", EXECUTE, sys.executable, "-c", script]
    options = {"env": bare_environ, "stdout": subprocess.PIPE, "start_new_session": True}
    with subprocess.Popen(command, **options) as process:
        process.stdout.readline()
        process.send_signal(number)
        assert process.wait(60) == 128 + number


def test_python_does_not_end_while_autograds_thread_still_needs_it(run_python):
    # The real lag is too brief to arrange, so a hook keeps the thread busy instead.
    program = """if True:
        import atexit, os, threading, time
        started, finished = threading.Event(), threading.Event()
        atexit.register(lambda: os._exit(0 if finished.is_set() else 3))  # the last to run
        from pytest_gpumem import simulator
        simulator.activate("t4")
        import torch

        def linger(gradient):
            started.set()
            until = time.monotonic() + 0.5
            while time.monotonic() < until:
                pass
            finished.set()

        x = torch.ones(1, device="cuda", requires_grad=True)
        x.register_hook(linger)
        threading.Thread(target=x.sum().backward, daemon=True).start()
        started.wait()
    """
    result = run_python(program)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("before", ["pass", "gc.disable()", "gc.freeze()"])
def test_importing_torch_leaves_the_collector_as_the_program_had_it(run_python, before):
    done = run_python(
        "import gc\n"
        "from pytest_gpumem import simulator\n"
        "simulator.activate('t4')\n"
        f"{before}\n"
        "def state(): return gc.isenabled(), gc.get_freeze_count() > 2000\n"
        "first = state()\n"
        "import torch\n"
        "assert state() == first\n"
    )
    assert done.returncode == 0, done.stderr
