"""The `pytest-gpumem` command."""

from __future__ import annotations

import argparse
import gc
import io
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar, get_args

from pytest_gpumem.baselines.store import BaselineError
from pytest_gpumem.data.jsonfile import DamagedFile
from pytest_gpumem.data.results import Results
from pytest_gpumem.data.sizes import Allowance, parse_size
from pytest_gpumem.fit import command as fit
from pytest_gpumem.measure.environment import own_version
from pytest_gpumem.report import (
    Kind,
    ReportError,
    check_destination,
    comparison_formats,
    render_report,
    save_report,
    terminal,
    upkeep,
)
from pytest_gpumem.report.comparison import compare
from pytest_gpumem.report.files import read_results
from pytest_gpumem.report.markup import log_line, one_line, some_of

if TYPE_CHECKING:
    from pytest_gpumem.hardware.steps import Step

_T = TypeVar("_T")

BREACH, ERROR = 1, 2
_STDOUT = "-"
_OUTPUT_TO_STDOUT = {
    "fit": ("--csv", ".csv"),
    "log": ("--csv", ".csv"),
    "diff": ("--markdown", ".md"),
}
"""By command: the option whose path may be left out, and the suffix of such a path."""


class _Refused(Exception):
    """The command cannot do as asked; the message says why."""


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    command: list[str] = []
    if words[:1] == ["simulate"] and "--" in words:
        # Split here, because what argparse does with "--" differs between Python versions.
        at = words.index("--")
        words, command = words[:at], words[at + 1 :]
    parser, words = _parser(), _with_bare_outputs(words)
    options, unknown = parser.parse_known_args(words, argparse.Namespace(command=command))
    if unknown:
        advice = "; put `--` before the command" if options.run is _simulate else ""
        parser.error(f"unrecognized arguments: {' '.join(unknown)}{advice}")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        status: int = options.run(options)
        sys.stdout.flush()
    except (_Refused, DamagedFile, ReportError, BaselineError) as error:
        print(f"pytest-gpumem: error: {error}", file=sys.stderr)
        return ERROR
    except BrokenPipeError:  # `| head`; Python would complain again as it flushed at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return ERROR
    return status


def _with_bare_outputs(words: list[str]) -> list[str]:
    """In `fit --csv MODEL`, the model is no path: a path follows "=", or has the right suffix."""
    if not words or words[0] not in _OUTPUT_TO_STDOUT:
        return words
    option, suffix = _OUTPUT_TO_STDOUT[words[0]]
    return [
        f"{option}={_STDOUT}"
        if word == option and following != _STDOUT and not following.lower().endswith(suffix)
        else word
        for word, following in zip(words, [*words[1:], ""], strict=True)
    ]


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="pytest-gpumem",
        description="Work with GPU memory results, check a GPU or simulate one.",
    )
    parser.add_argument("--version", action="version", version=own_version())
    commands = parser.add_subparsers(title="commands", required=True, metavar="COMMAND")

    def add(
        name: str, run: Callable[[argparse.Namespace], int], text: str, usage: str | None = None
    ) -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=text, description=text, usage=usage)
        command.set_defaults(run=run)
        return command

    def add_results(command: argparse.ArgumentParser) -> None:
        command.add_argument(
            "results", nargs="+", type=Path, metavar="RESULTS", help="written by --gpumem-json"
        )

    def add_outputs(command: argparse.ArgumentParser, kinds: Iterable[str]) -> None:
        for kind in kinds:
            command.add_argument(f"--{kind}", metavar="PATH", help=f"write {kind}; - is stdout")

    def add_bare_output(command: argparse.ArgumentParser, kind: str) -> None:
        text = f"write {kind}; by default to stdout"
        command.add_argument(f"--{kind}", nargs="?", const=_STDOUT, metavar="PATH", help=text)

    def add_fail_above(command: argparse.ArgumentParser, text: str) -> None:
        parse = _argument(Allowance.parse)
        command.add_argument("--fail-above", type=parse, metavar="SIZE|N%", help=text)

    def add_folder(command: argparse.ArgumentParser, default: str) -> None:
        command.add_argument("--baselines", type=Path, metavar="DIR", help=f"default: {default}")

    diff = add("diff", _diff, "show how the baselines differ from those at a git revision")
    diff.add_argument(
        "revision", nargs="?", metavar="REF", help="default: the merge base with the main branch"
    )
    add_bare_output(diff, "markdown")
    add_fail_above(diff, "exit with 1 if a figure rose by more, or a capacity fell")
    add_folder(diff, "all in the repository")

    log = add("log", _log, "show each change to the baselines in git's history")
    log.add_argument(
        "pattern",
        nargs="?",
        default="",
        metavar="PATTERN",
        help="part of a test's id, or of model/quant/card; * stands for anything",
    )
    add_bare_output(log, "csv")
    add_outputs(log, ["html"])
    add_folder(log, "all in the repository")

    report = add("report", _report, "show saved results, or turn them into reports")
    add_results(report)
    add_outputs(report, get_args(Kind))
    report.add_argument(
        "--rows",
        choices=("tests", "phases", "devices", "modules", "capacities"),
        default="tests",
        help="what each CSV row is (default: tests)",
    )

    comparing = add("compare", _compare, "compare two runs: two branches, cards or torch versions")
    comparing.add_argument("old", type=Path, metavar="OLD", help="the results to compare against")
    comparing.add_argument("new", type=Path, metavar="NEW", help="the results to judge")
    add_outputs(comparing, ("markdown", "csv"))
    add_fail_above(comparing, "exit with 1 if a figure rose by more, or is no longer measured")

    accept = add("accept", _accept, "update baselines from a run's results")
    add_results(accept)
    accept.add_argument(
        "--prune", action="store_true", help="also drop the entries that the run found unused"
    )
    add_folder(accept, "the folder that pytest reads when it is started here")

    resolve = add("resolve", _resolve, "merge conflicted baseline files, entry by entry")
    resolve.add_argument(
        "files", nargs="*", type=Path, metavar="FILE", help="default: every one that conflicts"
    )

    simulate = add(
        "simulate",
        _simulate,
        "run a command on simulated GPUs",
        usage="pytest-gpumem simulate [--value-limit SIZE] GPU[:N] -- COMMAND...",
    )
    simulate.add_argument("gpu", metavar="GPU[:N]", help="such as a100-40gb or h100-80gb:8")
    simulate.add_argument(
        "--value-limit",
        type=_argument(parse_size),
        metavar="SIZE",
        help="how much tensor data is really computed",
    )

    fitting = add("fit", _fit, "say what a model needs on simulated cards, and whether it fits")
    fit.add_arguments(fitting)
    add_bare_output(fitting, "csv")

    doctor = add("doctor", _doctor, "test the plugin's assumptions on this machine's first GPU")
    doctor.add_argument("--json", type=Path, metavar="PATH", help="record what was found")

    trial = add("trial", _trial, "run the doctor, the plugin's main paths and real workloads")
    trial.add_argument(
        "--json",
        type=Path,
        default=Path("recording.json"),
        metavar="PATH",
        help="the recording, written step by step (default: %(default)s)",
    )
    trial.add_argument("-k", default="", metavar="REGEX", help="only the steps whose name matches")
    trial.add_argument(
        "--minutes",
        type=_argument(_minutes),
        default=8,
        metavar="N",
        help="the most time to take (default: %(default)s)",
    )

    replay = add("replay", _replay, "compare a recording with a simulation of its card")
    replay.add_argument(
        "recording", type=Path, metavar="RECORDING", help="written by trial, or by doctor --json"
    )
    return parser


def _minutes(text: str) -> float:
    if not (re.fullmatch(r"[0-9]*\.?[0-9]+", text) and float(text)):
        raise ValueError(f"{text!r} is not a number of minutes above 0")
    return float(text)


def _argument(parse: Callable[[str], _T]) -> Callable[[str], _T]:
    """argparse shows the message of an ArgumentTypeError, but not that of a ValueError."""

    def convert(text: str) -> _T:
        try:
            return parse(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return convert


@contextmanager
def _collector_paused() -> Iterator[None]:
    """It would walk the parsed baselines over and over, and they hold no cycle."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


@_collector_paused()
def _diff(options: argparse.Namespace) -> int:
    from pytest_gpumem.history import diff, diff_formats, repository, words

    with closing(repository.Repository(Path.cwd(), options.baselines)) as found:
        result = diff.diff(found, options.revision)
    limit = options.fail_above
    breaches = [words.title(c) for c in result.changes if limit is not None and c.exceeds(limit)]
    markdown = partial(diff_formats.as_markdown, result, breaches)
    _write(options, {"markdown": markdown}, partial(diff_formats.as_text, result), [])
    if options.fail_above is None:
        return 0
    if not result.has_baselines:
        raise _Refused("--fail-above has nothing to check: no baselines are committed here")
    if moved := result.on_other_cards:
        raise _Refused(
            f"--fail-above cannot compare {one_line(some_of(moved))}: the old baselines were "
            "dropped, and the new ones are for another card"
        )
    return _breaches(breaches)


@_collector_paused()
def _log(options: argparse.Namespace) -> int:
    from pytest_gpumem.history import log, log_formats, repository

    with closing(repository.Repository(Path.cwd(), options.baselines)) as found:
        revisions = log.log(found, options.pattern, _warn)
    if not revisions:
        which = f" matches {options.pattern!r}" if options.pattern else " was found"
        raise _Refused(f"no committed baseline{which} in the history of this branch")
    outputs: dict[Kind, Callable[[], str]] = {
        "csv": partial(log_formats.as_csv, revisions),
        "html": partial(log_formats.as_html, revisions),
    }
    _write(options, outputs, partial(log_formats.as_text, revisions), [])
    return 0


def _warn(text: str) -> None:
    print(f"pytest-gpumem: warning: {log_line(text)}", file=sys.stderr)


def _breaches(names: list[str]) -> int:
    for name in names:
        print(f"fails --fail-above: {log_line(name)}", file=sys.stderr)
    return BREACH if names else 0


def _report(options: argparse.Namespace) -> int:
    results = read_results(*options.results)
    outputs: dict[Kind, Callable[[], str]] = {
        kind: partial(render_report, kind, results) for kind in get_args(Kind)
    }
    outputs["csv"] = partial(_csv, results, options)
    _write(options, outputs, partial(_summary, results), options.results)
    return 0


def _csv(results: Results, options: argparse.Namespace) -> str:
    from pytest_gpumem.report import frame

    return frame.render(results, options.rows)


def _summary(results: Results) -> str:
    tests = results["tests"]
    lines = []
    for test in tests:
        if test["failures"]:
            messages = [*(failure["message"] for failure in test["failures"]), *test["hints"]]
            lines.append(f"FAILED {one_line(test['nodeid'])}")
            lines += [f"    {line}" for message in messages for line in message.splitlines()]
            lines.append("")
    table = [terminal.title(tests), *terminal.summary_lines(tests, everything=True)]
    errors = (line for error in results["errors"] for line in f"ERROR: {error}".split("\n"))
    return "\n".join(map(log_line, [*lines, *table, *errors, terminal.counts(tests)])) + "\n"


def _compare(options: argparse.Namespace) -> int:
    comparison = compare(read_results(options.old), read_results(options.new))
    outputs: dict[Kind, Callable[[], str]] = {
        "markdown": partial(comparison_formats.as_markdown, comparison),
        "csv": partial(comparison_formats.as_csv, comparison),
    }
    text = partial(comparison_formats.as_text, comparison)
    _write(options, outputs, text, [options.old, options.new])
    if options.fail_above is None:
        return 0
    if not comparison.overlaps:
        raise _Refused(
            f"--fail-above has nothing to check: {options.old} and {options.new} "
            "have no measured test in common"
        )
    return _breaches([pair.label for pair in comparison.pairs if pair.exceeds(options.fail_above)])


def _write(
    options: argparse.Namespace,
    outputs: Mapping[Kind, Callable[[], str]],
    summary: Callable[[], str],
    inputs: Sequence[Path],
) -> None:
    """Write each output that was asked for, and the summary unless one of them takes stdout."""
    places = {kind: place for kind in outputs if (place := getattr(options, kind)) is not None}
    files = {kind: Path(place).expanduser() for kind, place in places.items() if place != _STDOUT}
    if len(places) - len(files) > 1:
        raise _Refused("only one report can go to standard output; give the others a path")
    for kind, path in files.items():
        if os.path.realpath(path) in map(os.path.realpath, inputs):
            raise _Refused(
                f"--{kind}={path} would overwrite a results file that is being read; "
                "give another path"
            )
        check_destination(kind, path, {k: other for k, other in files.items() if k < kind})
    errors = []
    for kind in places:
        try:
            if kind in files:
                save_report(kind, outputs[kind](), files[kind])
            else:  # a file's bytes, whatever the terminal's encoding
                sys.stdout.buffer.write(outputs[kind]().encode("utf-8", "backslashreplace"))
        except ReportError as error:
            errors.append(str(error))
    if _STDOUT not in places.values():
        sys.stdout.write(summary())
    if errors:
        raise _Refused("; ".join(errors))


def _accept(options: argparse.Namespace) -> int:
    from pytest_gpumem.config.accept import accept

    results = read_results(*options.results)
    changes = accept(results, options.baselines, options.prune, _warn)
    lines = [*upkeep.noted_renames(results["tests"]), *upkeep.change_lines(changes)]
    if not options.prune and (unused := [each["baseline_id"] for each in results["unused"]]):
        lines.append(
            f"unused, and kept for want of --prune: {some_of(list(dict.fromkeys(unused)))}"
        )
    print(*map(os.path.relpath, changes.files), *map(log_line, lines), sep="\n")
    return 0


def _resolve(options: argparse.Namespace) -> int:
    from pytest_gpumem.baselines.resolve import resolve

    resolutions = resolve([file.expanduser() for file in options.files])
    for line in upkeep.resolution_lines(resolutions):
        print(one_line(line))
    errors = [resolution.error for resolution in resolutions if resolution.error]
    for error in errors:
        print(f"pytest-gpumem: error: {one_line(error)}", file=sys.stderr)
    return ERROR if errors else BREACH if any(each.conflicts for each in resolutions) else 0


def _simulate(options: argparse.Namespace) -> int:
    from pytest_gpumem.simulator import SimulatorError, exec_simulated

    try:
        return exec_simulated(options.gpu, options.command, value_limit=options.value_limit)
    except SimulatorError as error:
        raise _Refused(error) from None


def _fit(options: argparse.Namespace) -> int:
    from pytest_gpumem.simulator import SimulatorError

    _require_linux()
    if options.csv not in (None, _STDOUT):
        check_destination("csv", Path(options.csv).expanduser(), {})
    try:
        answers = fit.ask(options)
    except (SimulatorError, ValueError, OSError, ImportError) as error:
        raise _Refused(error) from None
    except KeyboardInterrupt:
        raise _Refused("interrupted") from None
    _write(options, {"csv": partial(fit.as_csv, answers)}, partial(fit.as_text, answers), [])
    return ERROR if all(answer.fits is None for answer in answers) else 0


def _doctor(options: argparse.Namespace) -> int:
    from pytest_gpumem import simulator
    from pytest_gpumem.hardware.probes import PROBES
    from pytest_gpumem.measure.cuda import nvml

    status = _examine(PROBES, options.json)
    if status and not (simulator.active() or nvml.visible_cards(None)):
        print(
            "This machine shows no NVIDIA GPU, and the simulator needs none:\n"
            "    pytest --gpumem-simulate=a100-40gb\n"
            "    pytest-gpumem simulate a100-40gb -- pytest-gpumem doctor"
        )
    return status


def _trial(options: argparse.Namespace) -> int:
    from pytest_gpumem.hardware.probes import CUDA
    from pytest_gpumem.hardware.trial import STEPS

    try:
        chosen = [step for step in STEPS if re.search(options.k, step.name)]
    except re.error as error:
        raise _Refused(f"-k {options.k!r} is not a regular expression: {error}") from None
    if not chosen:
        names = "; ".join(step.name for step in STEPS)
        raise _Refused(f"-k {options.k!r} matches no step. They are: {names}")
    steps = chosen if CUDA in chosen else [CUDA, *chosen]
    return _examine(steps, options.json, 60 * options.minutes)


def _examine(steps: Sequence[Step], path: Path | None, seconds: float | None = None) -> int:
    from pytest_gpumem.hardware.trial import examine

    _require_linux()
    if path:
        path = path.expanduser()
        check_destination("json", path, {})
    try:
        return 0 if examine(steps, path, seconds) else BREACH
    except KeyboardInterrupt:
        kept = f"; {path} has the steps that ended" if path else ""
        raise _Refused(f"interrupted{kept}") from None


def _replay(options: argparse.Namespace) -> int:
    from pytest_gpumem.hardware.replay import replay
    from pytest_gpumem.simulator import SimulatorError

    _require_linux()
    try:
        return 0 if replay(options.recording.expanduser()) else BREACH
    except SimulatorError as error:
        raise _Refused(error) from None


def _require_linux() -> None:
    if sys.platform != "linux":
        raise _Refused(f"this command needs Linux, and this machine runs {sys.platform}")
