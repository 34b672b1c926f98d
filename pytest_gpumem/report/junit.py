"""What the plugin adds to pytest's JUnit XML: each test's figures, and the whole run's errors."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from xml.etree import ElementTree

from pytest_gpumem.data.figures import FIGURES, IN_BASELINES
from pytest_gpumem.data.results import Result, SectionData, size_of
from pytest_gpumem.report import capacities
from pytest_gpumem.report.markup import one_line


def junit_properties(result: Result) -> list[tuple[str, object]]:
    """Return pairs for `user_properties`. Sizes are bytes, and unknown ones are left out."""
    checks = dict.fromkeys(failure["check"] for failure in result["failures"])
    properties: dict[str, object] = {
        "verdict": result["verdict"],
        "model": result["model"],
        "quant": result["quant"],
        "gpu": result["gpu"],
        **dict(_sizes(result)),
        "failed_checks": ", ".join(checks) or None,
        "notes": "; ".join(result["notes"]) or None,
    }
    for row in capacities.rows_of(result):
        name = f"fixture.{row.fixture}." * bool(row.fixture) + f"capacity.{row.name}"
        properties |= {name: row.data["number"], f"baseline.{name}": row.data["baseline"]}
    for phase in result["phases"]:
        properties |= {f"phase.{phase['name']}.{n}": size_of(phase, n) for n in IN_BASELINES}
    # pytest makes a property's value fit for XML, but not its name.
    return [
        (one_line(f"gpumem.{n}"), value) for n, value in properties.items() if value is not None
    ]


def add_errors(path: Path, errors: list[str]) -> None:
    """Add one failed case to the file, since JUnit has no other place for a run's own errors."""
    tree = ElementTree.parse(path)
    suite = next(tree.iter("testsuite"))
    lines = [one_line(line) for error in errors for line in error.split("\n")]
    case = ElementTree.SubElement(suite, "testcase", classname="gpumem", name="run", time="0")
    ElementTree.SubElement(case, "error", message=lines[0]).text = "\n".join(lines)
    for count in ("tests", "errors"):
        suite.set(count, str(int(suite.get(count, 0)) + 1))
    tree.write(path, encoding="utf-8", xml_declaration=True)


def _sizes(section: SectionData) -> Iterator[tuple[str, object]]:
    for name in FIGURES:
        yield name, size_of(section, name)
    for name in IN_BASELINES:
        yield f"baseline.{name}", size_of(section["baseline"] or {}, name)
    if estimate := section["estimate"]:
        yield "estimate", estimate["peak"]
