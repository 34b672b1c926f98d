"""The manual's examples run, its quoted output is real, and its links and lists are whole."""

import importlib.util
import re
from importlib.metadata import version
from pathlib import Path

import pytest
from support import KEEPS_WORKSPACES, UPDATE, checks_failed, fresh_gpu

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "examples/README.md", *sorted(ROOT.glob("docs/*.md"))]
LIBRARY, TRAINING, SERVING = (ROOT / f"docs/{n}.md" for n in ("library", "training", "serving"))
REFERENCE = ROOT / "docs/reference.md"
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def blocks(page, language):
    found = re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)
    return [text for name, text in found if name == language]


def examples(page):
    """The Python blocks that hold a test, and need no inference engine."""
    return [b for b in blocks(page, "python") if "def test_" in b and ".servers import" not in b]


def changed(source, old, new):
    assert source.count(old) == 1
    return source.replace(old, new)


@pytest.mark.parametrize("page", list(filter(examples, PAGES)), ids=lambda page: page.name)
def test_examples_pass(suite, page):
    for number, block in enumerate(examples(page)):
        suite.write(block, f"test_example_{number}.py", prelude="")
    run = suite.run()
    assert run.ret == 0
    assert len(run.tests) >= len(examples(page))


def test_the_library_guide_leads_to_a_gate_that_fails_on_growth(suite):
    source = examples(LIBRARY)[0]
    suite.write(source, prelude="")
    for options in (["--gpumem-all", "--gpumem-report-only"], [UPDATE], []):
        assert " ".join(["pytest", *options]) in LIBRARY.read_text()
        suite.run(*options).assert_outcomes(passed=2)

    suite.write(changed(source, "dtype=dtype))", "dtype=dtype)).double()"), prelude="")
    run = suite.run()
    run.assert_outcomes(failed=2)
    for test in run.tests.values():
        assert "in phase 'serve'" in test["failures"][-1]["message"]


@pytest.mark.skipif(not importlib.util.find_spec("vllm"), reason="run `make vllm`")
def test_the_server_guide_runs_vllm(suite):
    [source] = (block for block in blocks(SERVING, "python") if "import vllm" in block)
    suite.write(source, prelude="")
    run = suite.run_fresh(*fresh_gpu(), timeout=900)
    if version("vllm").startswith("0.33."):  # as the guide says
        assert [checks_failed(test) for test in run.tests.values()] == [["estimate"]] * 2
    else:
        run.assert_outcomes(passed=2)


def test_the_server_guide_catches_a_kept_request_and_a_low_profile(suite):
    loop = "for tokens in sys.stdin:"
    leaky = f"kept = []\n{loop}\n    kept.append(torch.empty(100, device='cuda'))"
    source = changed(examples(SERVING)[0], loop, leaky)
    low = changed(source.partition("def test_requests")[2], "ask(8192)", "ask(4096)")
    suite.write(f"{source}\ndef test_low{low}", prelude="")  # one server for both
    tests = suite.run().tests
    assert "leak" in checks_failed(tests["test_requests"])
    assert "The simplest:\n    ask(tokens=4097)" in tests["test_low"]["failures"][0]["message"]


@pytest.mark.simulated
def test_the_readme_quotes_the_failure_of_the_training_guide_with_another_optimizer(suite):
    source = examples(TRAINING)[0]
    suite.write(source, "test_train.py", prelude="")
    suite.run(UPDATE, "--gpumem-trace").assert_outcomes(passed=1)
    suite.write(changed(source, "optim.SGD", "optim.AdamW"), "test_train.py", prelude="")
    run = suite.run("--gpumem-trace")
    run.assert_outcomes(failed=1)
    [quoted] = blocks(ROOT / "README.md", "")
    # The README quotes a current torch. An older one's workspaces give other sizes.
    assert ("optimizer state" if KEEPS_WORKSPACES else quoted) in run.text


@pytest.mark.simulated
def test_the_training_guide_quotes_its_leak(suite):
    source = changed(examples(TRAINING)[0], "loss.item()", "loss.detach()")
    suite.write(source, "test_train.py", prelude="")
    [failure] = suite.run("--gpumem-trace").tests["test_training"]["failures"]
    [quoted] = blocks(TRAINING, "")
    assert failure["message"].startswith(quoted)


@each_page
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        file = page.parent / target if target else page
        assert file.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", file.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]


def test_the_reference_has_every_option_and_ini_key(suite):
    def names(text):
        return set(re.findall(r"(?:--gpumem-|\bgpumem_)[a-z_-]*[a-z]", text))

    offered, listed = names(suite.run("--help").text), names(REFERENCE.read_text())
    # The page gives one rule for the ini keys that are spelled like an option.
    options = {name for name in listed if name.startswith("--")}
    with_a_key = options - {UPDATE, "--gpumem-prune-baselines", "--gpumem-prune-cases"}
    assert len(offered) > 20
    assert offered == listed | {name[2:].replace("-", "_") for name in with_a_key}


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in PAGES[2:] if f"(docs/{page.name})" not in readme] == []
