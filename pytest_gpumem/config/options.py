"""Command-line options and ini keys. The command line wins."""

from __future__ import annotations

import itertools
import os
import re
import shlex
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import pytest

from pytest_gpumem.config.project import DEFAULT_BASELINES, find_project, ini_text, parse_path
from pytest_gpumem.data.sizes import Allowance, parse_size

if TYPE_CHECKING:
    from pytest_gpumem.report import Kind

T = TypeVar("T")

WORKER_VARIABLE = "PYTEST_GPUMEM_WORKER"
"""What an xdist worker must do before torch is imported."""

_REPORTS: dict[Kind, str] = {"json": "JSON", "markdown": "Markdown", "html": "HTML"}
_ONE_OFF_FLAGS = {
    "update-baselines": "Record the tests that ran and passed every check but the baseline's.",
    "prune-baselines": "Drop the baselines of files and functions that are gone or renamed.",
    "prune-cases": "Prune, and also drop the cases that this run did not generate.",
}
_FLAGS = {
    "strict": "Fail a test that is not measured or has no baseline; the default where CI is set.",
    "complete": "As strict, and fail a baseline that could be lowered or was not compared.",
    "report-only": "Measure and report; no check fails a test.",
    "all": "Measure unmarked tests too.",
    "share-gpus": "Under xdist, spread workers over the GPUs and admit tests by memory.",
    "trace": "Record which source lines hold the memory.",
    "debug": "Log what the plugin does, to the logger pytest_gpumem.",
}
_VALUES: dict[str, tuple[str, str]] = {
    "baselines": ("DIR", "Where baselines are kept, relative to the project (baselines)."),
    "simulate": (
        "GPU[:N]",
        "Run on N simulated GPUs, such as a100-40gb:8. With 'auto:' in front, only where there is "
        "no real one and simulation works. 'off' undoes it.",
    ),
    "against": (
        "GPU",
        "Gate on the baselines of that card, and never write them; 'off' undoes it.",
    ),
    "value-limit": ("SIZE", "How much tensor data the simulator really computes."),
    **{str(kind): ("PATH", f"Write the results as {name}.") for kind, name in _REPORTS.items()},
}
_INI_ONLY = {
    "tolerance": "Default for the tolerance keyword (2%, and at least 1 MiB for peak).",
    "non-torch-allowance": "What an estimate's non_torch may miss (128 MiB; simulated, 0).",
}
_CHILDREN = "Count child processes towards the test that uses them (true)."
_INI_LISTS = {
    "also-gate": "Figures to hold to the usual tolerance, such as reserved or non_torch.",
    "libraries": "Further libraries whose versions baselines record, as pip names them.",
    "own-code": "Installed packages whose lines count as yours in traces.",
    "model-params": "Parameters that name the model (model).",
    "quant-params": "Parameters that name the quantization (quant quantization).",
}
_NO = ("", "0", "false", "no", "off")
_PATH_OPTIONS = {f"--gpumem-{name}" for name in ("baselines", "simulate", *_REPORTS)}


@dataclass(frozen=True)
class Settings:
    root: Path
    baselines: Path
    """As the user gave it. `Stores` works out what it is relative to."""
    against: str | None
    """The card whose baselines are compared, if not the run's own."""
    update_baselines: bool
    prune_baselines: bool
    prune_cases: bool
    strict: bool
    strict_by_ci: bool
    """It is strict only because the variable CI is set."""
    complete: bool
    report_only: bool
    measure_all: bool
    share_gpus: bool
    trace: bool
    own_code: tuple[str, ...]
    libraries: tuple[str, ...]
    reports: dict[Kind, Path]
    track_children: bool
    debug: bool
    default_keywords: dict[str, object]
    """The check keywords that the ini file sets for every test."""
    non_torch_allowance: int | None
    model_params: tuple[str, ...]
    quant_params: tuple[str, ...]
    invocation_dir: Path
    to_repeat: tuple[str, ...]
    """The options that a rerun of one test needs, to be measured and compared as it was."""


settings_key = pytest.StashKey[Settings]()


def add_options(parser: pytest.Parser) -> None:
    group = parser.getgroup("gpumem", "GPU memory")
    for name, text in (_ONE_OFF_FLAGS | _FLAGS).items():
        group.addoption(f"--gpumem-{name}", action="store_true", help=text)
    for name, text in _FLAGS.items():
        parser.addini(_key(name), text, type="bool", default=None)
    for name, (metavar, text) in _VALUES.items():
        group.addoption(f"--gpumem-{name}", metavar=metavar, help=text)
        parser.addini(_key(name), text)
    for name, text in _INI_ONLY.items():
        parser.addini(_key(name), text)
    parser.addini(_key("children"), _CHILDREN, type="bool", default=True)
    for name, text in _INI_LISTS.items():
        parser.addini(_key(name), text, type="args")


def read_settings(config: pytest.Config) -> Settings:
    def flag(name: str) -> bool:
        return bool(getattr(config.option, _key(name)) or _ini(config, name))

    folder = _value(config, config.option, "baselines", parse_path) or DEFAULT_BASELINES
    if (baselines := config.rootpath / folder).is_file():
        raise pytest.UsageError(f"--gpumem-baselines: {baselines} is a file; give a folder")
    defaults = {
        "tolerance": _value(config, None, "tolerance", Allowance.parse),
        "also_gate": _also_gate(config),
    }
    is_asked_for = flag("strict") or flag("complete")
    is_ci = os.environ.get("CI", "").strip().lower() not in _NO
    strict_by_ci = is_ci and not is_asked_for and _ini(config, "strict") is None
    return Settings(
        root=config.rootpath,
        baselines=Path(folder),
        against=_against(config),
        update_baselines=config.option.gpumem_update_baselines,
        prune_baselines=config.option.gpumem_prune_baselines or config.option.gpumem_prune_cases,
        prune_cases=config.option.gpumem_prune_cases,
        strict=is_asked_for or strict_by_ci,
        strict_by_ci=strict_by_ci,
        complete=flag("complete"),
        report_only=flag("report-only"),
        measure_all=flag("all"),
        share_gpus=flag("share-gpus"),
        trace=flag("trace"),
        own_code=_names(config, "own-code", "a package as it is imported"),
        libraries=_libraries(config),
        reports=_reports(config),
        track_children=_ini(config, "children"),
        debug=flag("debug"),
        default_keywords={name: value for name, value in defaults.items() if value is not None},
        non_torch_allowance=_value(config, None, "non-torch-allowance", parse_size),
        model_params=_names(config, "model-params") or ("model",),
        quant_params=_names(config, "quant-params") or ("quant", "quantization"),
        invocation_dir=config.invocation_params.dir,
        to_repeat=tuple(_to_repeat(config)),
    )


def _against(config: pytest.Config) -> str | None:
    """A run that records does so for its own card, whatever the ini file says."""
    card = _value(config, config.option, "against", str.strip)
    if not card or card.lower() == "off":
        return None
    changing = [name for name in _ONE_OFF_FLAGS if getattr(config.option, _key(name))]
    if changing and config.option.gpumem_against:
        raise pytest.UsageError(
            f"--gpumem-against never writes that card's baselines, so it cannot go with "
            f"--gpumem-{changing[0]}; leave one of them out"
        )
    return None if changing else card


def _to_repeat(config: pytest.Config) -> Iterator[str]:
    for name in ("all", "baselines", "against", "value-limit"):
        if value := getattr(config.option, _key(name)):
            yield f"--gpumem-{name}" if value is True else f"--gpumem-{name}={value}"
    if config.option.inifilename:
        yield from ("-c", config.option.inifilename)
    if config.option.rootdir:
        yield f"--rootdir={config.option.rootdir}"
    # Those of the ini file's addopts, and those that pytest makes of its flags, come by themselves.
    typed = _typed(config)
    for override in config.option.override_ini or ():
        # Another plugin's setting may be a secret, and the command gets printed.
        name, _, value = override.partition("=")
        is_harmless = not value or name.startswith(("gpumem_", "python", "asyncio_"))
        if is_harmless and any(word.endswith(override) for word in typed):
            yield from ("-o", override)


def _typed(config: pytest.Config) -> list[str]:
    added = shlex.split(os.environ.get("PYTEST_ADDOPTS", ""))
    return [*added, *map(str, config.invocation_params.args)]


def read_simulation(config: pytest.Config, options: object) -> tuple[str | None, int | None]:
    """The GPU to simulate and the value limit. `options` may be the early, partial parse."""
    spec = _value(config, options, "simulate", str.strip)
    limit = _value(config, options, "value-limit", parse_size)
    return None if spec is None or spec.lower() == "off" else spec, limit


def refuse_moved_root(config: pytest.Config) -> None:
    """pytest picks its root before it knows our options, and takes their values for test paths."""
    here = config.invocation_params.dir
    for option, value in itertools.pairwise(_typed(config)):
        if option in _PATH_OPTIONS and (here / value).exists():
            given = config.option
            intended = find_project(here, given.file_or_dir, given.inifilename, given.rootdir)
            if intended.root != config.rootpath:
                raise pytest.UsageError(
                    f"pytest took {value} for a test path and moved its root directory to "
                    f"{config.rootpath}, which changes every node id. "
                    f"Write {option}={value}, with '='."
                )


def _reports(config: pytest.Config) -> dict[Kind, Path]:
    """Checked now, since a run may take hours to reach the point of writing them."""
    reports: dict[Kind, Path] = {}
    for kind in _REPORTS:
        if path := _value(config, config.option, kind, parse_path):
            from pytest_gpumem.report import ReportError, check_destination  # most runs write none

            typed = getattr(config.option, _key(kind)) is not None
            path = (config.invocation_params.dir if typed else config.rootpath) / path
            if path.is_dir():
                raise pytest.UsageError(f"--gpumem-{kind}: {path} is a folder; give a file")
            try:
                check_destination(kind, path, reports)
            except ReportError as error:
                raise pytest.UsageError(f"--gpumem-{kind}: {error}") from None
            reports[kind] = path
    return reports


def _names(config: pytest.Config, name: str, what: str = "a parameter") -> tuple[str, ...]:
    names = _words(config, name)
    if wrong := [word for word in names if not word.isidentifier()]:
        raise pytest.UsageError(
            f"ini key {_key(name)}: {wrong[0]!r} cannot name {what}; "
            "give only the names, with spaces between them"
        )
    return tuple(names)


def _libraries(config: pytest.Config) -> tuple[str, ...]:
    names = _words(config, "libraries")
    if wrong := [word for word in names if not re.fullmatch(r"\w([\w.-]*\w)?", word, re.ASCII)]:
        raise pytest.UsageError(
            f"ini key {_key('libraries')}: {wrong[0]!r} cannot name a library; "
            "give only the names that pip knows, with no versions and with spaces between them"
        )
    return tuple(re.sub(r"[-_.]+", "-", name).lower() for name in names)  # as in PEP 503


def _words(config: pytest.Config, name: str) -> list[str]:
    return " ".join(map(str, _ini(config, name))).replace(",", " ").split()


def _also_gate(config: pytest.Config) -> tuple[str, ...] | None:
    if not (names := _words(config, "also-gate")):
        return None
    from pytest_gpumem.checks.table import PARSERS  # most runs set none

    try:
        return tuple(PARSERS["also_gate"](names))
    except ValueError as error:
        raise pytest.UsageError(f"ini key {_key('also-gate')}: {error}") from None


def _key(name: str) -> str:
    return f"gpumem_{name.replace('-', '_')}"


def _ini(config: pytest.Config, name: str) -> Any:
    try:
        return config.getini(_key(name))
    except (TypeError, ValueError, pytest.UsageError) as error:
        forms = "; give true or false" if name in (*_FLAGS, "children") else ""
        raise pytest.UsageError(f"ini key {_key(name)}: {error}{forms}") from None


def _value(
    config: pytest.Config, options: object, name: str, parse: Callable[[str], T]
) -> T | None:
    typed = getattr(options, _key(name), None)
    try:
        if typed is not None:
            return parse(typed)
        text = ini_text(_ini(config, name), config.inipath)
        return parse(text) if text else None
    except ValueError as error:
        place = f"ini key {_key(name)}" if typed is None else f"--gpumem-{name}"
        raise pytest.UsageError(f"{place}: {error}") from None
