"""Compile the stand-in against the installed torch's CUDA headers, once, into a cache."""

from __future__ import annotations

import hashlib
import importlib.util
import os
import re
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path

from pytest_gpumem.simulator.errors import SimulatorError
from pytest_gpumem.simulator.symbols import remaining_source
from pytest_gpumem.simulator.toolkit import Toolkit

CACHE_VARIABLE = "PYTEST_GPUMEM_CACHE"
CORE = "libgpumem.so"

_HERE = Path(__file__).parent
_GET_COMPILER = (
    "Install gcc or clang (`apt-get install gcc libc6-dev`, `dnf install gcc`), or name one in CC."
)


def aliases(toolkit: Toolkit) -> list[str]:
    """The libraries that the stand-in answers for. NVML has a folder to itself, to go on a path."""
    return ["libcuda.so.1", f"libcudart.so.{toolkit.major}", "nvml/libnvidia-ml.so.1"]


def _link_names(toolkit: Toolkit) -> dict[str, tuple[str, str]]:
    """What `-lcuda` and `-lcudart` look for: each one's real library, and how its functions begin.

    They have a folder to themselves, which only the linker searches.
    """
    return {
        "link/libcuda.so": ("libcuda.so.1", "cu[A-Z]"),
        "link/libcudart.so": (f"libcudart.so.{toolkit.major}", "_*cuda"),
    }


def _files(toolkit: Toolkit) -> list[str]:
    return [CORE, *aliases(toolkit), *_link_names(toolkit)]


def built(toolkit: Toolkit) -> Path:
    """Return the folder that holds the compiled stand-in, building it if need be."""
    name = _fingerprint(toolkit)
    problems = []
    for cache in _caches():
        folder = cache / name
        try:
            cache.mkdir(mode=0o700, parents=True, exist_ok=True)
            # Anyone could have made a folder of this name in /tmp, and its code would run here.
            if cache.parent == Path(tempfile.gettempdir()) and cache.stat().st_uid != os.getuid():
                raise PermissionError(f"{cache} belongs to another user")
            if not all((folder / file).exists() for file in _files(toolkit)):
                _build_into(folder, toolkit)
        except OSError as error:
            problems.append(str(error))
        else:
            return folder
    raise SimulatorError(
        f"The simulator has nowhere to keep its compiled library ({'; '.join(problems)}). "
        f"Set {CACHE_VARIABLE} to a folder that you can write to."
    )


def cute_runtime(folder: Path, toolkit: Toolkit) -> Path | None:
    """The CuTe DSL's runtime, linked to the stand-in in `folder`. None if it is not installed.

    Its own shared library has CUDA's runtime built in, where nothing can stand in for it. Its wheel
    also has the same code as an archive without that.
    """
    package = importlib.util.find_spec("nvidia_cutlass_dsl")
    roots = map(Path, (package and package.submodule_search_locations) or ())
    archives = (root / f"cu{toolkit.major}/lib/libcuda_dialect_runtime_static.a" for root in roots)
    if not (archive := next(filter(Path.exists, archives), None)):
        return None
    library = folder / f"cute-{archive.stat().st_size}" / "libcute_dsl_runtime.so"
    if not library.exists():
        library.parent.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(prefix="building-", dir=folder.parent) as temporary:
            whole = ["-Wl,--whole-archive", str(archive), "-Wl,--no-whole-archive"]
            core = ["-Wl,--no-as-needed", str(folder / CORE)]
            _run([*_compiler(), "-shared", *whole, *core, "-o", library.name], Path(temporary))
            Path(temporary, library.name).replace(library)
    return library


def _caches() -> list[Path]:
    if chosen := os.environ.get(CACHE_VARIABLE):
        return [Path(chosen).absolute()]
    usual = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))  # noqa: PTH111
    spare = Path(tempfile.gettempdir(), f"pytest-gpumem-{os.getuid()}")
    return [usual / "pytest-gpumem", spare] if usual.is_absolute() else [spare]


def _sources() -> list[Path]:
    return sorted([*_HERE.glob("standin/*.c"), *_HERE.glob("values/*.c")])


def _fingerprint(toolkit: Toolkit) -> str:
    digest = hashlib.sha256(os.uname().machine.encode())
    recipe = [Path(__file__), _HERE / "symbols.py", *sorted(_HERE.glob("**/*.h"))]
    for path in (*_sources(), *recipe, toolkit.include / "cuda_runtime_api.h"):
        digest.update(path.read_bytes())
    for path in filter(None, (toolkit.runtime, *toolkit.blas, toolkit.pynvml, toolkit.nccl)):
        digest.update(f" {path.stat().st_size}".encode())
    return f"cuda{toolkit.major}-{digest.hexdigest()[:16]}"


def _build_into(folder: Path, toolkit: Toolkit) -> None:
    """Build aside and move each file in whole, so that builds can race and be killed safely."""
    compiler = _compiler()
    with tempfile.TemporaryDirectory(prefix="building-", dir=folder.parent) as temporary:
        work = Path(temporary)
        (work / "nvml").mkdir()
        (work / "rest.c").write_text(remaining_source(toolkit, _exports_of), encoding="utf-8")
        (work / "empty.c").write_text("typedef int nothing;\n", encoding="utf-8")
        link = [*compiler, "-shared", "-fPIC", "-pthread"]
        _run([*compiler, "-c", "-fPIC", "rest.c"], work)
        flags = ["-std=gnu11", "-O1", f"-I{toolkit.include}", "-idirafter", str(_HERE / "standin")]
        names = [f"-Wl,-Bsymbolic,-soname,{CORE}", "-o", CORE]
        _run([*link, *flags, *_sources(), "rest.o", *names, "-ldl"], work)
        # An alias is empty: it takes a real library's name, and lookups in it fall to the core.
        # Programs that link the runtime also expect a symbol version named after it.
        version = f"libcudart.so.{toolkit.major} {{ global: *; }};\n"
        (work / "versions").write_text(version, encoding="utf-8")
        for alias in aliases(toolkit):
            name = Path(alias).name
            options = f"-Wl,-soname,{name},--version-script,versions,-rpath,$ORIGIN:$ORIGIN/.."
            _run([*link, "empty.c", options, "-Wl,--no-as-needed", CORE, "-o", alias], work)
        _build_link_names(link, work, toolkit)
        for file in _files(toolkit):
            (folder / file).parent.mkdir(parents=True, exist_ok=True)
            (work / file).replace(folder / file)


def _build_link_names(link: list[str], work: Path, toolkit: Toolkit) -> None:
    """Libraries to link against and never to load, like the toolkit's own stubs.

    A linker takes no symbol from behind an empty alias. What is linked against these asks for the
    real library by name, so it also runs on a real GPU, from the same cache.
    """
    exports = _exports_of(work / CORE)
    (work / "link").mkdir()
    for file, (soname, prefix) in _link_names(toolkit).items():
        names = re.findall(rf" [TW] ({prefix}\w+)", exports)
        source = "".join(f"void {name}(void) {{}}\n" for name in names)
        (work / "stub.c").write_text(source, encoding="utf-8")
        _run([*link, "stub.c", f"-Wl,-soname,{soname}", "-o", file], work)


def _compiler() -> list[str]:
    chosen = shlex.split(os.environ.get("CC", ""))
    for command in [chosen] if chosen else [["cc"], ["gcc"], ["clang"]]:
        if shutil.which(command[0]):
            return command
    missing = f"CC names {chosen[0]!r}, which was not found" if chosen else "none was found"
    raise SimulatorError(
        f"The simulator needs a C compiler on first use, and {missing}. {_GET_COMPILER}"
    )


def _exports_of(library: Path) -> str:
    return _run(["nm", "-D", "--defined-only", library], library.parent)


def _run(command: list[str | Path], folder: Path) -> str:
    try:
        result = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    except OSError as error:
        raise SimulatorError(
            f"The simulator needs {command[0]} on first use ({error}). {_GET_COMPILER}"
        ) from None
    if result.returncode:
        raise SimulatorError(
            f"{command[0]} failed while building the simulator. {_GET_COMPILER}\n"
            f"{result.stderr[-2000:]}"
        )
    return result.stdout
