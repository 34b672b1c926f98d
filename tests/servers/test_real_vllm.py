"""`start` on the real engine. `make vllm` runs these; without vLLM they are skipped."""

import gc
import importlib.util
import os
import socket
import subprocess
import sys

import pynvml
import pytest
from support import MiB

from pytest_gpumem import models
from pytest_gpumem.servers import vllm

# Not a skipif: merely collecting a marked test makes this run track every other test's children.
if not importlib.util.find_spec("vllm"):
    pytest.skip("run `make vllm`", allow_module_level=True)

SMALL = {
    "model_type": "llama",
    "hidden_size": 1024,
    "intermediate_size": 4096,
    "num_hidden_layers": 2,
    "num_attention_heads": 8,
    "vocab_size": 8192,
    "max_position_embeddings": 1024,
    "dtype": "bfloat16",
}
GRAPHS = {"cudagraph_capture_sizes": [1, 2]}
CUTE_KERNEL = """
import torch
from cutlass import cute

@cute.kernel
def fill(tensor: cute.Tensor):
    tensor[cute.arch.thread_idx()[0]] = 1.0

@cute.jit
def launch(tensor: cute.Tensor):
    fill(tensor).launch(grid=(1, 1, 1), block=(32, 1, 1))

launch(cute.runtime.from_dlpack(torch.zeros(32, device="cuda")))
torch.cuda.synchronize()
"""


@pytest.fixture(scope="module")
def contacts(tmp_path_factory):
    """A file of the hosts that this process or its forks tried to reach, and were refused."""
    log = tmp_path_factory.mktemp("network") / "contacts"
    log.touch()

    def refuse(event, arguments):
        if event == "socket.getaddrinfo":
            host = arguments[0]
        elif event == "socket.connect" and arguments[0].family != socket.AF_UNIX:
            host = arguments[1][0]
        else:
            return
        if log.exists() and host not in (None, "localhost", "127.0.0.1", "::1"):
            with log.open("a") as file:
                print(host, file=file)
            raise OSError("this test has no network")

    sys.addaudithook(refuse)
    yield log
    log.unlink()  # a hook cannot be removed


def used():
    pynvml.nvmlInit()
    return pynvml.nvmlDeviceGetMemoryInfo(pynvml.nvmlDeviceGetHandleByIndex(0)).used


# Once CUDA has started here, vLLM can no longer fork, and imports itself anew. So that comes first.
@pytest.mark.gpumem(baseline=False)
@pytest.mark.parametrize(
    "options",
    [
        {"compilation_config": GRAPHS},
        {"in_process": True, "enforce_eager": True, "quant": "nf4"},
        {"in_process": True, "compilation_config": {"mode": 0, "cudagraph_mode": "FULL", **GRAPHS}},
        {"in_process": True, "compilation_config": GRAPHS},
    ],
    ids=[
        "own process, compiled, graphs",
        "in process, eager, nf4",
        "in process, graphs",
        "in process, compiled, graphs",
    ],
)
def test_an_engine_serves_within_its_profile_and_leaves_nothing(gpumem, contacts, options):
    import psutil
    import torch

    if in_process := options.get("in_process", False):
        torch.ones(1, device="cuda")  # the context lasts as long as the process
    before = used()
    with vllm.start(SMALL, max_num_seqs=8, gpu_memory_utilization=0.2, **options) as llm:
        from vllm import SamplingParams

        sampling = SamplingParams(max_tokens=4, detokenize=False)
        with gpumem.phase("serve", estimate=vllm.estimate(llm)) as serve:
            [answer] = llm.generate({"prompt_token_ids": [7] * 1000}, sampling, use_tqdm=False)
        assert len(answer.outputs[0].token_ids) == 4
        assert serve.peak > 1000 * 4096 * 2
        assert used() - before > 1024 * MiB
        engines = [p.pid for p in serve.processes if p.pid != os.getpid()]
        assert bool(engines) != in_process

    assert not list(filter(psutil.pid_exists, engines))
    assert used() - before <= (64 * MiB if in_process else 0)  # cuBLAS's and vLLM's lazy buffers
    kept = [each for each in gc.get_objects() if issubclass(type(each), torch.nn.Parameter)]
    assert not [each.shape for each in kept if type(each.data) is torch.Tensor and each.is_cuda]
    assert not [each for each in gc.get_objects() if type(each) is torch.cuda.CUDAGraph]
    assert contacts.read_text() == ""


@pytest.mark.gpumem(baseline=False)
def test_a_kernel_in_the_cute_dsl_runs(tmp_path):
    """FlashAttention 4 is written in it. vLLM brings the library."""
    (script := tmp_path / "kernel.py").write_text(CUTE_KERNEL)
    subprocess.run([sys.executable, script], check=True)


@pytest.mark.gpumem(baseline=False)
@pytest.mark.parametrize("quant", ["fp8", "gptq"])
def test_an_engine_loads_a_shipped_format(monkeypatch, quant):
    monkeypatch.setenv("VLLM_DISABLED_KERNELS", "HummingLinearKernel")  # it compiles for minutes
    options = {"in_process": True, "enforce_eager": True, "gpu_memory_utilization": 0.2}
    with vllm.start(SMALL, quant, max_num_seqs=8, **options) as llm:
        [held] = llm.apply_model(lambda model: sum(each.nbytes for each in model.parameters()))
    assert held == pytest.approx(models.weight_bytes(SMALL, quant), rel=0.02)
