"""`start` and `serve` on the real engine. `make vllm` runs these; without vLLM they are skipped."""

import base64
import gc
import importlib.util
import io
import os
import socket
import subprocess
import sys

import pynvml
import pytest
from support import UPDATE, GiB, MiB, codes, fresh_gpu, phase

from pytest_gpumem import models
from pytest_gpumem.servers import ServerError, vllm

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
def test_an_engine_loads_a_shipped_format(quant):
    options = {"in_process": True, "enforce_eager": True, "gpu_memory_utilization": 0.2}
    with vllm.start(SMALL, quant, max_num_seqs=8, **options) as llm:
        [held] = llm.apply_model(lambda model: sum(each.nbytes for each in model.parameters()))
    assert held == pytest.approx(models.weight_bytes(SMALL, quant), rel=0.02)


@pytest.mark.gpumem(baseline=False)
def test_a_failed_start_leaves_the_card_to_the_next_engine():
    options = {"in_process": True, "enforce_eager": True, "max_num_seqs": 8}
    import torch

    torch.ones(1, device="cuda")  # the context lasts as long as the process
    before = used()
    with (
        pytest.raises(ValueError, match="KV cache") as kept,
        vllm.start(SMALL, kv_cache_memory_bytes=MiB, **options),
    ):
        pass
    assert used() - before <= 64 * MiB, kept
    with vllm.start(SMALL, gpu_memory_utilization=0.2, **options) as llm:
        assert llm.generate({"prompt_token_ids": [7]}, use_tqdm=False)


@pytest.mark.gpumem(baseline=False)
def test_a_server_that_cannot_start_says_why():
    with (
        pytest.raises(ServerError, match=r"max_model_len \(5000\)"),
        vllm.serve(SMALL, max_model_len=5000),
    ):
        pass


@pytest.mark.gpumem(baseline=False)
@pytest.mark.parametrize("name", ["gemma-3-12b", "qwen3-vl-8b"])
def test_a_server_takes_an_image(gpumem, name):
    from PIL import Image

    Image.new("RGB", (640, 480)).save(png := io.BytesIO(), "PNG")
    url = "data:image/png;base64," + base64.b64encode(png.getvalue()).decode()
    messages = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]
    model = models.load_config(name, num_hidden_layers=2)
    options = {"max_model_len": 4096, "max_num_seqs": 8, "gpu_memory_utilization": 0.3}
    with (
        vllm.serve(model, enforce_eager=True, **options) as server,
        gpumem.phase("serve", estimate=vllm.estimate(server)) as serve,
    ):
        answer = server.post("/v1/chat/completions", messages=messages, max_tokens=2)
    assert answer["usage"]["prompt_tokens"] > 256
    assert serve.peak > MiB


def test_sleep_mode_makes_room_and_must_go_on_doing_so(suite):
    source = f"""
        from pytest_gpumem.servers import vllm

        @pytest.mark.gpumem(max_total="37 GiB")
        def test_it(gpumem):
            options = dict(in_process=True, enforce_eager=True, enable_sleep_mode=True)
            model = {SMALL | {"vocab_size": 2**18}}
            with vllm.start(model, max_num_seqs=8, gpu_memory_utilization=0.8, **options) as llm:
                with gpumem.phase("sleep"):
                    llm.sleep(level=2)
                    WAKE_TOO_SOON
                with gpumem.phase("train"):
                    alloc(30 * 1024)
                    torch.cuda.empty_cache()
                with gpumem.phase("wake"):
                    llm.wake_up()
                llm.generate({{"prompt_token_ids": [7]}})
    """
    options = *fresh_gpu(), "--gpumem-value-limit=0"
    suite.write(source.replace("WAKE_TOO_SOON", ""))
    test = suite.run_fresh(UPDATE, *options).tests["test_it"]
    assert test["verdict"] == "passed"
    assert phase(test, "sleep")["gave_back"] > 25 * GiB
    assert 30 * GiB <= phase(test, "train")["total"] < 30.5 * GiB
    too_soon = 'llm.wake_up(tags=["weights"])'
    suite.write(source.replace("WAKE_TOO_SOON", too_soon))
    assert "gives_back_less" in codes(suite.run_fresh(*options))["test_it"]


@pytest.mark.simulated
@pytest.mark.parametrize("card", ["h100-80gb", "b200"])
def test_default_paths_start_with_no_option_and_name_their_kernels(suite, card):
    suite.write("""
        from pytest_gpumem import models
        from pytest_gpumem.servers import vllm

        @pytest.mark.gpumem
        def test_it():
            model = models.load_config("qwen3-30b-a3b", num_hidden_layers=1)
            options = dict(enforce_eager=True, max_model_len=512, max_num_seqs=8)
            with vllm.start(model, "fp8", kv_cache_dtype="fp8", **options) as llm:
                llm.generate({"prompt_token_ids": [7] * 300})
    """)
    run = suite.run_fresh(*fresh_gpu(card), "--gpumem-value-limit=0", timeout=900)
    run.assert_outcomes(passed=1)
    [note] = (n for n in run.tests["test_it"]["coded_notes"] if n["code"] == "other_kernels")
    assert all(kind in note["fields"]["ran"] for kind in ("attention", "Kernel", "Experts"))
