"""Write a body for every CUDA, cuBLAS, NCCL and NVML function that standin/ does not define.

The bodies are weak, so a hand-written one wins. None is left to the real libraries, which would
answer for a machine with no GPU, or worse, for a real one.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from pathlib import Path

from pytest_gpumem.simulator.toolkit import Toolkit

_DRIVER_NOT_SUPPORTED, _BLAS_NOT_SUPPORTED, _NVML_NOT_SUPPORTED = 801, 15, 3

_BLAS_COMPUTES = re.compile(
    r"cublas(Lt(Matmul|MatrixTransform)|[SDCZH](?!et|estroy|reate)[a-z]\w+|I[sdcz]?a\w+"
    r"|[A-Z]\w+Ex(_64)?)"
)
_BLAS_SETS_OPTION = re.compile(r"cublas(Set(?!Matrix|Vector)\w+|Lt\w+SetAttribute)")
_BLAS_NEEDS_NO_GPU = re.compile(r"cublas\w*Get(Version|CudartVersion|Property|StatusName)\w*")

_PRELUDE = """\
#define WEAK __attribute__((weak)) int
int refuse(const char *, int), refuse_quietly(const char *, int), refuse_runtime(const char *);
int gpumem_blas_compute(void), refuse_nccl(const char *);
"""


def remaining_source(toolkit: Toolkit, exports_of: Callable[[Path], str]) -> str:
    """Return the C source. `exports_of` lists a library's symbols, as `nm` does."""
    driver = _driver_functions((toolkit.include / "cuda.h").read_text(encoding="utf-8"))
    bodies = dict(_bodies(toolkit, exports_of))
    for name in {*driver, *driver.values()}:
        bodies[name] = f'refuse("{name}", {_DRIVER_NOT_SUPPORTED})'
    return "".join(
        [
            _PRELUDE,
            *(f"WEAK {name}(void) {{ return {bodies[name]}; }}\n" for name in sorted(bodies)),
            _nccl_version(toolkit),
            "const struct { const char *name; void *function; } gpumem_entry_points[] = {\n",
            *(f'{{"{name}", {symbol}}},\n' for name, symbol in driver.items()),
            "{0}};\n",
        ]
    )


def _bodies(toolkit: Toolkit, exports_of: Callable[[Path], str]) -> Iterator[tuple[str, str]]:
    for name in re.findall(r" T (_*cuda\w+)", exports_of(toolkit.runtime)):
        yield name, f'refuse_runtime("{name}")'
    for name in re.findall(r" T (cublas\w+)", "".join(map(exports_of, toolkit.blas))):
        if _BLAS_COMPUTES.fullmatch(name):
            yield name, "gpumem_blas_compute()"
        elif _BLAS_SETS_OPTION.fullmatch(name):
            yield name, "0"
        elif not _BLAS_NEEDS_NO_GPU.fullmatch(name):
            yield name, f'refuse("{name}", {_BLAS_NOT_SUPPORTED})'
    for name in re.findall(r" [TW] (nccl\w+)", exports_of(toolkit.nccl) if toolkit.nccl else ""):
        if name != "ncclGetVersion" and not name.startswith("ncclParam"):
            yield name, f'refuse_nccl("{name}")'
    bindings = toolkit.pynvml.read_text(encoding="utf-8") if toolkit.pynvml else ""
    # torch asserts that these exist whenever it runs out of memory.
    always = ["nvmlDeviceGetNvLinkRemoteDeviceType", "nvmlDeviceGetNvLinkRemotePciInfo_v2"]
    for name in (*always, *re.findall(r'FunctionPointer\("(nvml\w+)"\)', bindings)):
        # Real cards lack many of NVML's queries too, so programs try them and move on.
        yield name, f'refuse_quietly("{name}", {_NVML_NOT_SUPPORTED})'


def _nccl_version(toolkit: Toolkit) -> str:
    """That of the real library, since programs choose their calls by it."""
    header = toolkit.nccl_header.read_text(encoding="utf-8") if toolkit.nccl_header else ""
    code = re.search(r"define NCCL_VERSION_CODE (\d+)", header)
    return f"int ncclGetVersion(int *out) {{ *out = {code[1]}; return 0; }}\n" if code else ""


def _driver_functions(header: str) -> dict[str, str]:
    """Map each function in cuda.h to its symbol, such as cuMemAlloc to cuMemAlloc_v2."""
    declared = re.findall(r"CUDAAPI (cu[A-Z]\w+)\s*\(", header)
    renamed = re.findall(r"#\s*define +(cu[A-Z]\w+) +(?:\w+\()?(cu[A-Z]\w+_v\d)\b", header)
    return {name: name for name in declared} | dict(renamed)
