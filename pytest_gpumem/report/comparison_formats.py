"""A comparison as text, Markdown or CSV."""

from __future__ import annotations

from collections import Counter
from typing import Any

from pytest_gpumem.data.capacities import movement
from pytest_gpumem.data.figures import FIGURES, NOTABLE_ON_HOST, OF_HOST
from pytest_gpumem.data.results import location
from pytest_gpumem.data.sizes import format_size
from pytest_gpumem.report import markup, overview
from pytest_gpumem.report.comparison import STATUSES, Comparison, Pair
from pytest_gpumem.report.markup import code, log_line

_MOST_SITES = 3
_UNSET = "not recorded"


def as_text(comparison: Comparison) -> str:
    lines = [
        f"{key}: {old or _UNSET} -> {new or _UNSET}"
        for key, (old, new) in comparison.environment.items()
    ]
    for pair in _changed(comparison):
        lines += ["", f"{pair.status}: {pair.label}" + (f" ({pair.remark})" if pair.remark else "")]
        lines += [f"    {name:<9} {_movement(pair, name)}" for name in _shown([pair])]
        lines += [f"    {detail}" for detail in _details(pair)]
    lines += ["", _totals(comparison)]
    return "\n".join(map(log_line, lines)).lstrip("\n") + "\n"


def as_markdown(comparison: Comparison) -> str:
    parts = [f"## GPU memory, old against new\n\n{_totals(comparison)}"]
    if comparison.environment:
        head = markup.header(["Differs", "Old", "New"], text_columns=3)
        rows = [
            markup.row([code(key), *(code(value) if value else _UNSET for value in values)])
            for key, values in comparison.environment.items()
        ]
        parts.append("\n".join([head, *markup.fitting(rows, markup.MAX_SIZE // 50, "rows")]))
    if changed := _changed(comparison):
        shown = _shown(changed)
        head = markup.header(["Change", "Test", *map(str.capitalize, shown)], text_columns=2)
        rows = [
            markup.row(
                [
                    pair.status + (f" ({pair.remark})" if pair.remark else ""),
                    "<br>".join(map(code, [pair.label, *_details(pair)])),
                    *(_movement(pair, name, arrow="→", gap="<br>") for name in shown),
                ]
            )
            for pair in changed
        ]
        budget = markup.MAX_SIZE - markup.size("".join(parts)) - 1000
        parts.append("\n".join([head, *markup.fitting(rows, budget, "rows")]))
    return "\n\n".join(parts) + "\n"


def as_csv(comparison: Comparison) -> str:
    from pytest_gpumem.report import frame

    columns = dict.fromkeys(("nodeid", "phase", "status", "remark", "gpu_old", "gpu_new"), "string")
    columns |= {f"{name}_{end}": "Int64" for name in FIGURES for end in ("old", "new", "change")}
    columns["rank"] = "Int64"
    return frame.to_csv(frame.table([_record(pair) for pair in comparison.pairs], columns))


def _record(pair: Pair) -> dict[str, Any]:
    record: dict[str, Any] = pair.key._asdict() | {"status": pair.status, "remark": pair.remark}
    for end, side in (("old", pair.old), ("new", pair.new)):
        record[f"gpu_{end}"] = side.test["gpu"] if side else None
    for name in FIGURES:
        record[f"{name}_old"], record[f"{name}_new"] = pair.figures(name)
        record[f"{name}_change"] = pair.rise(name)
    return record


def _changed(comparison: Comparison) -> list[Pair]:
    return [pair for pair in comparison.pairs if pair.status != "same"]


def _shown(pairs: list[Pair]) -> list[str]:
    """The gated figures. Few tests use pinned or unified memory."""
    used = {
        name
        for pair in pairs
        for name in pair.gated
        if name not in OF_HOST
        or pair.rise(name)
        or any((size or 0) >= NOTABLE_ON_HOST for size in pair.figures(name))
    }
    return [name for name in FIGURES if name in used]


def _movement(pair: Pair, name: str, arrow: str = "->", gap: str = "  ") -> str:
    old, new = pair.figures(name)
    if not (pair.old and pair.new) or old == new:
        return format_size(new if pair.new else old)
    sizes = f"{format_size(old)} {arrow} {format_size(new)}"
    return gap.join(filter(None, [sizes, overview.change(new, old)]))


def _details(pair: Pair) -> list[str]:
    """The capacities that moved, and the lines that grew."""
    grown = pair.grown_sites() if pair.status == "grew" else []
    return [f"{each.capacity}: {movement(each.old, each.new)}" for each in pair.capacities] + [
        f"+{format_size(rise)}  {location(site)}  {site['code']}".rstrip()
        for rise, site in grown[:_MOST_SITES]
    ]


def _totals(comparison: Comparison) -> str:
    found = Counter(pair.status for pair in comparison.pairs)
    counts = ", ".join(f"{found[status]:,} {status}" for status in STATUSES if found[status])
    text = f"Tests and phases: {counts or 'none'}."
    if not comparison.overlaps:
        text += " No test was measured in both runs."
    if comparison.simulated:
        text += f" The {' and '.join(comparison.simulated)} figures come from a simulated GPU."
    return text
