"""Find the CUDA headers and libraries that the installed torch uses, without importing it."""

from __future__ import annotations

import importlib.util
import os
import re
import sys
from dataclasses import dataclass
from pathlib import Path

from pytest_gpumem.simulator.errors import SimulatorError

_MAJOR_VERSIONS = (12, 13)
_GET_CUDA_BUILD = (
    "Install a CUDA 12 or 13 build, such as PyPI's for Linux (`pip install --force-reinstall "
    "torch`); it needs no GPU and no driver."
)


@dataclass(frozen=True)
class Toolkit:
    major: int
    include: Path
    runtime: Path
    blas: tuple[Path, ...]
    pynvml: Path | None
    nccl: Path | None
    nccl_header: Path | None


def find_toolkit() -> Toolkit:
    if not sys.platform.startswith("linux"):
        raise SimulatorError(
            f"The simulator runs only on Linux, and this is {sys.platform}. "
            "Run it in a Linux container or virtual machine, or under WSL."
        )
    torch = _source_of("torch")
    if torch is None:
        raise SimulatorError(f"The simulator needs torch, which is missing. {_GET_CUDA_BUILD}")
    major = _cuda_major(torch.with_name("version.py"))
    roots = _roots(torch.parent.parent, major)

    def search(name: str, *folders: str) -> Path | None:
        paths = (root / folder / name for root in roots for folder in folders)
        return next((path for path in paths if path.exists()), None)

    def find(name: str, *folders: str) -> Path:
        if path := search(name, *folders):
            return path
        raise SimulatorError(
            f"The simulator is built from the CUDA {major} files that come with torch, and {name} "
            f"is not among them. Set CUDA_HOME to a CUDA {major} toolkit, or install torch with "
            "its dependencies from PyPI."
        )

    runtime, *blas = (
        find(f"lib{name}.so.{major}", "lib", "lib64") for name in ("cudart", "cublas", "cublasLt")
    )
    include = find("cuda_runtime_api.h", "include").parent
    nccl = search("libnccl.so.2", "lib", "lib64"), search("nccl.h", "include")
    return Toolkit(major, include, runtime, tuple(blas), _source_of("pynvml"), *nccl)


def _source_of(module: str) -> Path | None:
    spec = importlib.util.find_spec(module)
    return Path(spec.origin) if spec and spec.origin else None


def _cuda_major(version_file: Path) -> int:
    text = version_file.read_text(encoding="utf-8") if version_file.exists() else ""
    match = re.search(r"""^cuda\b.*= *['"](\d+)\.""", text, re.MULTILINE)
    if not match:
        raise SimulatorError(
            f"The simulator runs torch's CUDA code, and the torch in {version_file.parent} is a "
            f"CPU-only or ROCm build. {_GET_CUDA_BUILD}"
        )
    if int(match[1]) not in _MAJOR_VERSIONS:
        raise SimulatorError(
            f"The simulator does not know CUDA {match[1]}, which this torch uses. {_GET_CUDA_BUILD}"
        )
    return int(match[1])


def _roots(site_packages: Path, major: int) -> list[Path]:
    """Where NVIDIA's wheels, conda and a system toolkit put their files, in that order."""
    wheels = [f"cu{major}"] if major >= 13 else ["cuda_runtime", "cublas"]
    return [
        *(
            Path(site, "nvidia", wheel)
            for site in [str(site_packages), *sys.path]
            for wheel in [*wheels, "nccl"]
        ),
        Path(sys.prefix, "targets", f"{os.uname().machine}-linux"),
        Path(os.environ.get("CUDA_HOME") or "/usr/local/cuda"),
        Path(sys.prefix),  # conda's NCCL
    ]
