"""The HTML report in a real browser."""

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


def test_no_tests(open_report):
    expect(open_report(run_of()).locator("#detail")).to_have_text("No test to show.")
