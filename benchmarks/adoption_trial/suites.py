"""Which tests of which libraries the trial runs, and where they come from."""

from __future__ import annotations

import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path
from typing import NamedTuple


class Suite(NamedTuple):
    version: str
    package: str
    """Its folder in the source distribution."""
    files: list[str]
    keep: str = ""
    """A pattern that a test's id must contain."""
    drop: str = "$^"
    sample: int | None = None
    cards: int = 1
    repository: str | None = None
    """Where the tests are, if the distribution has none."""


_TEST_REQUIREMENTS = "parameterized", "httpx", "httpcore", "requests-mock"
_TIMM_MODELS = (
    r"test_\w+|resnet10t|convnext_atto|mobilenetv3_small_050|vit_tiny_patch16_224|regnetx_002"
)

SUITES = {
    "diffusers": Suite(
        "0.40.0",
        "src/diffusers",
        [
            *(f"models/unets/test_models_unet_{name}" for name in ("2d", "2d_condition")),
            "models/unets/test_unet_2d_blocks",
            *(f"models/autoencoders/test_models_autoencoder_{name}" for name in ("kl", "wan")),
            "models/autoencoders/test_models_vq",
            *(f"models/transformers/test_models_transformer_{n}" for n in ("flux", "sd3", "wan")),
            *("models/test_layers_utils", "hooks/test_group_offloading", "others/test_ema"),
        ],
        # These download, compile for minutes, or need a quantization library.
        drop="Compile|HotSwap|Backend|SingleFile|Hub|Integration"
        "|BitsAndBytes|Quanto|TorchAo|GGUF|ModelOpt|SDNQ",
        repository="https://github.com/huggingface/diffusers",
    ),
    "timm": Suite(
        "1.0.32",
        "timm",
        [f"test_{n}" for n in ("models", "layers", "layers_pool", "layers_pos_embed", "optim")],
        keep=rf"test_model_(forward|backward)\[\d-({_TIMM_MODELS})\]"
        r"|test_layers(_pool)?\.py|pos_embed.*cuda|capturable|cuda_graph",
    ),
    "peft": Suite("0.22.0", "src/peft", ["test_custom_models"], sample=500),
    "accelerate": Suite(
        "1.16.0",
        "src/accelerate",
        [
            f"test_{name}"
            for name in (
                *("accelerator", "activation_checkpointing_offload", "big_modeling", "data_loader"),
                *("grad_sync", "hooks", "kwargs_handlers", "modeling_utils", "multidevice"),
                "optimizer",
            )
        ],
        # Each launch starts three interpreters, so the trial keeps three launches of eight.
        drop="test_multi_device$|merge_fsdp|distributed_data_loop|pad_across|comm_hook|_cpu_multi",
        cards=2,
    ),
}


def download(name: str, folder: Path) -> Path:
    """Returns the folder that has the library's source and its tests."""
    suite = SUITES[name]
    source = folder / f"{name}-{suite.version}"
    if not source.exists():
        _pip("download", f"{name}=={suite.version}", "--no-binary", name, "--dest", folder)
        with tarfile.open(f"{source}.tar.gz") as archive:
            archive.extractall(folder, filter="data")
    if suite.repository and not (source / "tests/conftest.py").exists():
        with tempfile.TemporaryDirectory() as clone:
            tag = f"--branch=v{suite.version}"
            _run("git", "clone", "--quiet", "--bare", "--depth=1", tag, suite.repository, clone)
            _run("git", f"--git-dir={clone}", f"--work-tree={source}", "checkout", "HEAD", "tests")
    if not (folder / "site").exists():
        _pip("install", *_TEST_REQUIREMENTS, "--target", folder / "site")
    (source / "tests/__init__.py").touch()  # peft's is missing from its distribution
    return source


def _pip(*arguments: str | Path) -> None:
    _run(sys.executable, "-m", "pip", *arguments, "--quiet", "--no-deps")


def _run(*command: str | Path) -> None:
    subprocess.run(command, check=True)
