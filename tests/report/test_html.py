"""The HTML report in a real browser."""

import pytest
from baselines.repository import Git, isolate_git
from history.stored import line, store
from playwright.sync_api import expect
from report.samples import AWKWARD, FORMAT_1, awkward, many, run_of, sample
from support import MiB

from pytest_gpumem.data.sizes import format_size
from pytest_gpumem.report.files import read_results


def listed(page):
    return page.locator("#tests code")


def choose(page, name):
    page.locator("#tests button", has_text=name).click()


def charts(page):
    """Each chart's curves as Plotly has them: y values by name."""
    return page.locator(".chart").evaluate_all(
        "nodes => nodes.map(node => Object.fromEntries(node.data.map(t => [t.name, t.y])))"
    )


def test_filtering_and_opening_tests(open_report):
    page = open_report(read_results(FORMAT_1))
    expect(page.locator("header")).to_contain_text("These figures come from a simulated GPU.")
    expect(page.locator("h2")).to_have_text("test_layers.py::test_estimate")

    page.get_by_label("Filter tests").fill("MAX_RESIDUAL layers")
    expect(listed(page)).to_have_text(["test_cache"])
    choose(page, "test_cache")
    expect(page.locator(".failure")).to_contain_text("above max_residual of 1.00 MiB")
    expect(page.locator("h3:text('Held at the end') + .rows")).to_contain_text("test_layers.py:9")
    page.go_back()
    expect(page.locator("h2")).to_have_text("test_layers.py::test_estimate")

    page.get_by_text("Clear filters").click()
    page.locator("#models button[data-quant=fp16]").click()
    expect(listed(page)).to_have_text(["test_steady"])
    expect(page.locator("h3:has-text('Wider fixtures') + .rows")).to_contain_text("48.00 MiB")

    page.locator("#verdicts button[data-verdict=passed]").click()
    expect(listed(page)).to_have_text(["test_sweep", "test_two_cards", "test_steady"])
    page.get_by_label("Order").select_option("name")
    expect(listed(page)).to_have_text(["test_steady", "test_sweep", "test_two_cards"])


def test_charts_show_the_figures(open_report):
    page = open_report(read_results(FORMAT_1), "#test=test_layers.py%3A%3Atest_two_cards")
    timeline, devices = charts(page)
    assert (max(timeline["GPU 1"]), timeline["baseline"][0], devices["peak"]) == (40, 64, [64, 40])

    choose(page, "test_estimate")
    [timeline] = charts(page)
    # 4 MiB were expected on top of the 32 MiB that were loaded.
    assert (max(timeline["highest"]), timeline["estimate"][0]) == (48, 36)
    page.get_by_text("Lines that hold memory in load").click()
    expect(page.locator("details[open]")).to_contain_text("32.00 MiB")

    choose(page, "test_sweep")
    _, sweep = charts(page)
    assert (sweep["width=4"], len(sweep["out of memory"])) == ([1 / 16, 4, 16, None], 1)

    light = page.locator(".chart .js-line").first.get_attribute("style")
    page.emulate_media(color_scheme="dark")
    expect(page.locator(".chart .js-line").first).not_to_have_attribute("style", light)


def test_outside_text_stays_text(open_report):
    sweep = awkward("test_sweep")
    sweep["sweeps"][0]["axes"] = ["tokens", AWKWARD]
    for entry in sweep["sweeps"][0]["points"]:
        entry["point"][AWKWARD] = AWKWARD
    page = open_report(run_of(awkward("test_estimate"), sweep))
    for index in (0, 1):
        page.locator("#tests button").nth(index).click()
        expect(page.locator("h2")).to_have_text(AWKWARD)
        expect(page.locator("img, a")).to_have_count(0)
    expect(page.locator("#models tbody th")).to_have_text(AWKWARD)
    expect(page.locator(".legendtext", has_text="onerror")).to_have_text(f"{AWKWARD}={AWKWARD}")


def test_sizes_read_as_in_messages_and_unknown_is_not_zero(open_report):
    sizes = [MiB + MiB // 8, 1024, 1023, 0, -3 * MiB, None]
    process = {"pid": 7, "command": "worker", "devices": {}, "notes": ["was killed"]}
    page = open_report(run_of(*(sample(peak=size, processes=[process]) for size in sizes)))
    expect(page.locator("#tests span.number")).to_have_text([format_size(size) for size in sizes])
    expect(page.locator("h3:text('Processes') + .rows")).to_contain_text("not measured")


def test_the_list_shows_the_figure_that_rose(open_report):
    def moved(peak, managed):
        baseline = sample()["baseline"] | {"peak": 8 * MiB, "residual": 0, "managed": 6 * MiB}
        now = {"peak": (8 + peak) * MiB, "residual": 0, "managed": (6 + managed) * MiB}
        return sample(baseline=baseline, also_gate=["managed"], **now)

    page = open_report(run_of(moved(8, 2), moved(1, 18), moved(-1, 18), moved(-4, -5)))
    expect(page.locator("#tests small.number")).to_contain_text(
        ["+8.00 MiB", "managed +18.00 MiB", "managed +18.00 MiB", "-4.00 MiB"]
    )


def test_five_thousand_tests_make_few_elements(open_report):
    page = open_report(run_of(*many(5000, timeline={}, trace=None, fixtures=[])))
    expect(listed(page)).to_have_count(100)
    page.get_by_text("Show more").click()
    expect(listed(page)).to_have_count(200)
    page.get_by_label("Filter tests").fill("test_4999")
    expect(page.locator("#count")).to_have_text("1 of 5,000 tests")
    page.keyboard.press("Enter")
    expect(page.locator("h2")).to_have_text("test_it.py::test_4999")


def test_the_timeline_marks_the_parts_of_a_training_step(open_report):
    test = sample()
    start, end = test["timeline"]["0"][0][0], test["timeline"]["0"][-1][1]
    names, width = ["forward", "backward", "optimizer"], (end - start) / 3
    test["stages"] = [
        {"name": name, "start": start + width * n, "end": start + width * (n + 0.9)}
        for n, name in enumerate(names)
    ]
    page = open_report(run_of(test))
    expect(page.locator(".legendtext")).to_contain_text(names)
    curves = page.locator(".chart").first.evaluate("node => node.data.map(t => [t.name, t.x])")
    places = [x for name in names for x in dict(curves)[name] if x is not None]
    assert (len(places), places) == (9, sorted(set(places)))


@pytest.mark.parametrize(
    ("reserved", "curves"),
    [
        (20 * MiB, ["requested", "reserved"]),
        (1024 * MiB, ["requested", "reserved", "+ context"]),
        (30_000 * MiB, ["requested", "reserved", "+ context", "capacity"]),
    ],
)
def test_the_card_chart_has_a_scale_that_shows_the_test(open_report, reserved, curves):
    test, capacity = sample(), 40_000 * MiB
    card = {"capacity": capacity, "reserved": reserved, "room": capacity - reserved - 400 * MiB}
    levels = [[reserved // 2, reserved]] * len(test["timeline"]["0"])
    page = open_report(
        run_of(test | {"cards": {"0": card | {"lacks_context": False, "levels": levels}}})
    )
    assert list(drawn := charts(page)[1]) == curves
    top = page.locator(".chart.low").evaluate("node => node.layout.yaxis.range[1]")
    assert 0.5 < max(drawn["reserved"]) / top <= 1
    assert set(drawn.get("capacity", ())) <= {40_000 / 1024}


def test_an_error_of_the_whole_run_heads_the_page(open_report):
    page = open_report(run_of(sample()) | {"exit_status": 1, "errors": [AWKWARD]})
    expect(page.locator("h1")).to_contain_text("the run failed")
    expect(page.get_by_role("alert").locator("pre")).to_have_text(AWKWARD)


def test_the_log_draws_each_baseline_over_the_commits(open_report, cli, tmp_path, monkeypatch):
    isolate_git(monkeypatch)
    git = Git(tmp_path / "project")
    monkeypatch.chdir(git.path)
    other = line(f"a.py::{AWKWARD}", 1)
    store(git, line("test_step", 10, capacities={"tokens": 9}), other, commit=AWKWARD)
    store(git, line("test_step", 30, capacities={"tokens": 5}), other, commit="Grow")
    store(git, line("test_steps", 20, capacities={"tokens": 5}), commit="Rename")
    assert cli("log", f"--html={tmp_path / 'report.html'}").status == 0
    page = open_report()
    expect(listed(page)).to_have_text(["test_steps", AWKWARD])
    memory, capacity = charts(page)
    assert (memory["peak"], capacity["capacity tokens"]) == ([10, 30, 20, 20], [9, 5, 5, 5])
    expect(page.locator("td .tag")).to_have_text(["improved", "lost capacity", "added"])
    page.get_by_label("Filter baselines").fill("onerror")
    choose(page, "onerror")
    assert charts(page)[0]["peak"] == [1, 1, None, None]
    expect(page.locator("td small")).to_have_text(["Rename", AWKWARD])
    expect(page.locator("img, a")).to_have_count(0)


def test_no_tests(open_report):
    expect(open_report(run_of()).locator("#detail")).to_have_text("No test to show.")


def test_a_traced_training_loop_has_its_steps_marked(suite, open_report):
    suite.write("""
        def test_train(gpumem):
            layers = (torch.nn.Linear(512, 512, device="cuda") for _ in range(4))
            model = torch.nn.Sequential(*layers)
            optimizer = torch.optim.AdamW(model.parameters())
            for _ in range(3):
                model(torch.ones(2048, 512, device="cuda")).sum().backward()
                optimizer.step()
                optimizer.zero_grad()
    """)
    assert suite.run().tests["test_train"]["stages"] == []
    run = suite.run("--gpumem-trace")
    stages = run.tests["test_train"]["stages"]
    assert [stage["name"] for stage in stages] == ["forward", "backward", "optimizer"] * 3
    times = [stage[end] for stage in stages for end in ("start", "end")]
    assert times == sorted(times)
    timeline, _ = charts(open_report(run.results))
    assert {"forward", "backward", "optimizer"} <= timeline.keys()
