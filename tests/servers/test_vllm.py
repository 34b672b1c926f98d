"""What `start` and `estimate` do around the engine, with a few lines in place of vLLM."""

import contextlib
import importlib.util
import json
import multiprocessing
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch
from support import UPDATE, MiB, codes

from pytest_gpumem.models import NotQuantizedError
from pytest_gpumem.servers import processes, vllm
from pytest_gpumem.servers.internals import UnknownLayoutError
from pytest_gpumem.servers.vllm.launcher import command_line

TINY = {"model_type": "llama", "hidden_size": 64, "num_hidden_layers": 2, "vocab_size": 128}

ENGINE = """
import os, pathlib, pkgutil, types
from vllm.v1.worker.worker_base import WorkerBase

AT_IMPORT = dict(os.environ)

class LLM:
    def __init__(self, ranks=(), build=lambda: None, **arguments):
        self.arguments, self.environment = arguments, dict(os.environ)
        self.files = {p.name: p.read_bytes() for p in pathlib.Path(arguments["model"]).iterdir()}
        module, _, name = arguments["worker_extension_cls"].rpartition(".")
        extension = getattr(pkgutil.resolve_name(module), name)
        self.workers = [type("Worker", (WorkerBase, extension), vars(rank))() for rank in ranks]
        os.environ["SET_BY_VLLM"] = "1"
        self.built = build()
        core = types.SimpleNamespace(shutdown=lambda: None)
        cache = types.SimpleNamespace(kv_cache_size_tokens=arguments.get("tokens", 1000))
        config = types.SimpleNamespace(cache_config=cache)
        self.llm_engine = types.SimpleNamespace(engine_core=core, vllm_config=config)

    def collective_rpc(self, method):
        return [getattr(worker, method)() for worker in self.workers]
"""


@pytest.fixture
def stub(tmp_path, monkeypatch):
    files = {
        "vllm/__init__.py": ENGINE,
        "vllm/envs.py": "VLLM_MEMORY_PROFILER_ESTIMATE_CUDAGRAPHS = True",
        "vllm/v1/worker/worker_base.py": "class WorkerBase: pass",
        "vllm-9.8.7.dist-info/METADATA": "Name: vllm\nVersion: 9.8.7",
        "vllm_bnb_plugin.py": "",
        "users_extension.py": "class Greeter:\n    def greet(self): return 'hello'",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    yield tmp_path
    for name in [name for name in sys.modules if name.partition(".")[0] == "vllm"]:
        del sys.modules[name]


def rank(device=0, peak=900, graphs=100, **cache):
    return SimpleNamespace(
        device=torch.device("cuda", device),
        cache_config=SimpleNamespace(**{"kv_cache_memory_bytes": None, **cache}),
        peak_activation_memory=peak * MiB,
        cudagraph_memory_estimate=graphs * MiB,
    )


@pytest.mark.skipif(bool(importlib.util.find_spec("vllm")), reason="vLLM is installed")
def test_without_vllm_the_error_says_what_to_install():
    with pytest.raises(ModuleNotFoundError, match="pip install vllm"), vllm.start(TINY):
        pass


def test_a_plain_model_is_a_config_and_no_weights(stub):
    with vllm.start("llama-3-8b", max_model_len=64) as llm:
        assert list(llm.files) == ["config.json"]
        assert json.loads(llm.files["config.json"])["architectures"] == ["LlamaForCausalLM"]
        wanted = {"load_format": "dummy", "skip_tokenizer_init": True, "max_model_len": 64}
        assert llm.arguments.items() >= wanted.items()
        folder = Path(llm.arguments["model"])
    assert not folder.exists()


@pytest.mark.parametrize(("quant", "tensor"), [("int8", b"q_proj.SCB"), ("nf4", b"weight.absmax")])
def test_a_quantized_model_is_a_checkpoint_shaped_after_the_overrides(stub, quant, tensor):
    model = TINY | {"intermediate_size": 64}
    with vllm.start(model, quant=quant, hf_overrides={"num_hidden_layers": 3}) as llm:
        weights = b"".join(data for name, data in llm.files.items() if "safetensors" in name)
        config = json.loads(llm.files["config.json"])
        assert llm.arguments["load_format"] == "auto"
    assert tensor in weights
    assert b"layers.2." in weights
    assert config["quantization_config"]["load_in_8bit"] == (quant == "int8")


def test_vllm_is_offline_from_its_import_and_the_environment_comes_back(stub, monkeypatch):
    monkeypatch.setenv("VLLM_NO_USAGE_STATS", "0")
    monkeypatch.delenv("VLLM_ENABLE_V1_MULTIPROCESSING", raising=False)
    before = dict(os.environ)
    first, second = vllm.start(TINY, in_process=True), vllm.start(TINY)
    assert first.__enter__().environment["VLLM_ENABLE_V1_MULTIPROCESSING"] == "0"
    assert "VLLM_ENABLE_V1_MULTIPROCESSING" not in second.__enter__().environment
    first.__exit__(None, None, None)
    for environment in (sys.modules["vllm"].AT_IMPORT, os.environ):
        assert environment["VLLM_NO_USAGE_STATS"] == environment["HF_HUB_OFFLINE"] == "1"
    second.__exit__(None, None, None)
    assert dict(os.environ) == before


def test_vllm_is_not_told_of_kernels_that_it_lacks(stub):
    with vllm.start(TINY) as llm:
        assert "VLLM_HAS_FLASHINFER_CUBIN" not in llm.environment


def test_each_engine_gives_its_capacity_to_the_test_or_fixture_that_starts_it(stub, suite):
    source = f"""
        from pytest_gpumem.servers import vllm

        @pytest.fixture(scope="module")
        def llm():
            with vllm.start({TINY}, tokens=TOKENS) as llm:
                yield llm

        @pytest.mark.gpumem
        def test_it(llm):
            for tokens in (10, 20):
                with vllm.start({TINY}, tokens=tokens):
                    pass
    """
    suite.write(source.replace("TOKENS", "1000"))
    suite.run(UPDATE)
    assert suite.line("test_it")["capacities"] == {"kv_cache_tokens": 10, "kv_cache_tokens#2": 20}
    assert suite.line("test_it", "llm")["capacities"] == {"kv_cache_tokens": 1000}
    suite.write(source.replace("TOKENS", "500"))
    assert codes(suite.run()) == {"test_it": ["capacity_fell"]}


def test_a_failed_start_frees_its_tensors_though_the_caller_keeps_the_error(stub):
    def build():
        weights = torch.empty(MiB, device="cuda")
        raise LookupError(weights.shape)

    before = torch.cuda.memory_allocated()
    with pytest.raises(LookupError) as kept, vllm.start(TINY, build=build):
        pass
    assert (torch.cuda.memory_allocated(), kept.type) == (before, LookupError)


@pytest.mark.parametrize(
    "method", ["UnquantizedLinearMethod", "Fp8KVCacheMethod", "Fp8LinearMethod"]
)
def test_a_model_that_loads_with_no_quantized_layer_is_refused(stub, method):
    worker, layer = rank(), torch.nn.Linear(1, 1)
    layer.quant_method, worker.get_model = type(method, (), {})(), lambda _: layer
    model = TINY | {"hidden_size": 128, "intermediate_size": 128}
    refusal = pytest.raises(NotQuantizedError)
    expected = contextlib.nullcontext() if method == "Fp8LinearMethod" else refusal
    with expected, vllm.start(model, "fp8", ranks=[worker]):
        pass
    with vllm.start(model, "fp8", ranks=[worker], allow_fallback=True):
        pass


def test_arguments_become_the_commands_options():
    given = {
        "max_model_len": 64,
        "enforce_eager": True,
        "seed": None,
        "api_key": ["a", "b"],
        "enable_prefix_caching": False,
        "headless": False,
        "misspelt": False,
        "hf_overrides": {"eps": 1e-05},
    }
    known = {"--enable-prefix-caching", "--no-enable-prefix-caching", "--headless"}
    assert list(command_line(given, known)) == [
        *("--max-model-len", "64", "--enforce-eager", "--api-key", "a", "b"),
        *("--no-enable-prefix-caching", "--no-misspelt", "--hf-overrides", '{"eps": 1e-05}'),
    ]


def test_each_card_gets_its_ranks_profile_less_the_graphs(stub):
    with vllm.start(TINY, ranks=[rank(0, 900), rank(1, 700)]) as llm:
        estimate = vllm.estimate(llm)
    assert [estimate.for_device(device).peak / MiB for device in (0, 1)] == [800, 600]


def test_a_cache_that_is_sized_after_warming_up_gives_the_room_that_it_left(stub):
    worker = rank(enable_extensible_kv_cache=True)
    cache = SimpleNamespace(reserved_headroom_bytes=950 * MiB)
    worker.model_runner = SimpleNamespace(extensible_kv_cache=cache)
    with vllm.start(TINY, ranks=[worker]) as llm:
        assert vllm.estimate(llm).peak == 950 * MiB


def test_the_users_worker_extension_stays(stub):
    with vllm.start(TINY, ranks=[rank()], worker_extension_cls="users_extension.Greeter") as llm:
        assert llm.collective_rpc("greet") == ["hello"]
        assert vllm.estimate(llm).peak == 800 * MiB


def test_an_unknown_layout_names_the_version(stub):
    worker = rank()
    del worker.peak_activation_memory
    wanted = r"vLLM 9\.8\.7 has no Worker\.peak_activation_memory"
    with vllm.start(TINY, ranks=[worker]) as llm, pytest.raises(UnknownLayoutError, match=wanted):
        vllm.estimate(llm)

    del sys.modules["vllm.v1.worker.worker_base"].WorkerBase
    with pytest.raises(UnknownLayoutError, match=r"9\.8\.7 has no .*WorkerBase"), vllm.start(TINY):
        pass


def test_there_is_no_estimate_without_a_profile_or_an_engine(stub):
    with (
        vllm.start(TINY, ranks=[rank(kv_cache_memory_bytes=MiB)]) as llm,
        pytest.raises(ValueError, match="no memory profile when kv_cache_memory_bytes"),
    ):
        vllm.estimate(llm)
    with pytest.raises(ValueError, match="inside its with block"):
        vllm.estimate(llm)


def test_leaving_frees_the_tensors_though_the_caller_keeps_the_engine(stub):
    before = torch.cuda.memory_allocated()
    with vllm.start(TINY, build=lambda: torch.empty(MiB, device="cuda")) as llm:
        assert torch.cuda.memory_allocated() == before + llm.built.nbytes
    assert torch.cuda.memory_allocated() == before


def sleep_with_a_child(pipe):
    child = subprocess.Popen(["sleep", "60"])
    pipe.send([os.getpid(), child.pid])
    child.wait()


@pytest.mark.filterwarnings("ignore:.*use of fork")
@pytest.mark.parametrize("fails", [None, "starting", "serving"])
def test_processes_that_ignore_the_shutdown_are_ended_and_no_others(stub, monkeypatch, fails):
    monkeypatch.setattr(processes, "_GRACE_SECONDS", 0.2)
    context, engines = multiprocessing.get_context("fork"), []

    def fork():
        ours, theirs = context.Pipe()
        context.Process(target=sleep_with_a_child, args=[theirs]).start()
        return list(map(psutil.Process, ours.recv()))

    def build():
        engines.extend(fork())
        if fails == "starting":
            raise LookupError

    bystanders = fork()
    try:
        expected = pytest.raises(LookupError) if fails else contextlib.nullcontext()
        with expected, vllm.start(TINY, build=build):
            if fails:
                raise LookupError
        assert [processes._is_alive(p) for p in engines + bystanders] == [False, False, True, True]
    finally:
        processes.kill({bystanders[0].pid})
