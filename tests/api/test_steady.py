"""`gpumem.assert_steady`."""

import itertools
import random

import pytest
from support import STRICT, checks_failed, failed

from pytest_gpumem.checks.growth import NewBlocks, staircase_in, trend_of
from pytest_gpumem.data.results import notes_with_code

LOOP = """
    import collections, itertools, random

    def train(steps, after=id, optimizer=torch.optim.AdamW, accumulate=1, device=0):
        layer = torch.nn.Linear(64, 64, device=device)
        optimizer = optimizer(layer.parameters(), lr=0.1)
        for step in range(1, steps + 1):
            layer(torch.ones(8, 64, device=device)).sum().backward()
            after(step)
            if step % accumulate == 0:
                optimizer.step()
                optimizer.zero_grad()

    def keep(size=300):
        KEPT.append(torch.empty(size, dtype=torch.uint8, device="cuda"))  # the fault

    @pytest.fixture(autouse=True)
    def forget():
        yield
        KEPT.clear()
"""


@pytest.fixture(autouse=True, scope="module")
def imported_early():
    """An optimizer imports this, and each reading would walk all of its objects."""
    import torch._dynamo  # noqa: F401


def messages(run):
    return {name: "\n".join(f["message"] for f in t["failures"]) for name, t in run.tests.items()}


def assert_only_leaks_fail(run):
    assert {name: checks_failed(test) for name, test in run.tests.items()} == {
        name: ["leak"] * ("leaks" in name) for name in run.tests
    }
    leaks = sum("leaks" in name for name in run.tests)
    run.assert_outcomes(failed=leaks, passed=len(run.tests) - leaks)


def grows(levels):
    return trend_of(levels) or staircase_in(levels)


TEETH = {
    "ramp": lambda phase: phase << 20,
    "descent": lambda phase: -phase << 20,
    "spike": lambda phase: (phase == 0) << 20,
}


@pytest.mark.parametrize("tooth", TEETH.values(), ids=TEETH)
def test_a_sawtooth_neither_fakes_nor_hides_a_leak(tooth):
    for period, cycles in itertools.product((2, 3, 4, 5, 8, 16), (5, 6, 11)):
        for start, extra in itertools.product(range(period), (2, period + 1)):
            levels = [tooth((start + n) % period) for n in range(period * cycles + extra)]
            assert not grows(levels), (period, cycles, start)
            assert grows([level + 4 * n for n, level in enumerate(levels)]), (period, cycles, start)


def test_noise_is_no_leak_and_one_that_outgrows_it_is():
    chance = random.Random(0)
    for length in [9, 12, 20, 50, 100] * 60:
        levels = [chance.randrange(1 << 20) for _ in range(length)]
        assert not grows(levels)
        assert grows([level + (n << 24) // length for n, level in enumerate(levels)])


@pytest.mark.parametrize(
    ("levels", "leaks"),
    [
        ("012345678", True),
        ("000000000000012345678", True),  # begins late
        ("001122334", True),
        ("0000111122223333", True),  # at each evaluation
        ("0000111111114444", False),  # two things made once
        ("0001133333777", False),  # a buffer for the longest input so far
        ("012344444", False),
        ("0123456789012345678", False),  # emptied as an epoch ends
        ("876543210", False),
    ],
)
def test_growth_is_told_from_bounded_state(levels, leaks):
    assert bool(grows([int(level) for level in levels])) == leaks


def test_a_plain_loop(suite):
    suite.write(
        LOOP
        + """
    @pytest.mark.parametrize("leak", [lambda: None, keep], ids=["steady", "leaks"])
    class TestBothSides:
        def test_fewest_steps(self, gpumem, leak):
            with gpumem.assert_steady():
                train(10, lambda step: leak())

        def test_accumulation(self, gpumem, leak):
            with gpumem.assert_steady() as steady:
                train(26, lambda step: (leak(), steady.step()), accumulate=4)

        def test_evaluation(self, gpumem, leak):
            def after(step, held=[]):
                held[:] = [alloc(8)] if step % 5 == 0 else []
                leak()

            with gpumem.assert_steady():
                train(24, after)

        def test_at_each_evaluation(self, gpumem, leak):
            with gpumem.assert_steady():
                train(16, lambda step: step % 5 or leak())

        def test_batches_of_any_size(self, gpumem, leak):
            def after(step, batch=[], sizes=random.Random(0)):
                batch[:] = [alloc(sizes.uniform(1, 9))]
                leak()

            with gpumem.assert_steady():
                train(10, after)

        def test_optimizers_that_take_turns(self, gpumem, leak, request):
            weights = [torch.ones(8, device="cuda", requires_grad=True) for _ in range(12)]
            for weight in weights:
                optimizer = torch.optim.Adam([weight])
                hook = weight.register_post_accumulate_grad_hook(lambda _, o=optimizer: o.step())
                request.addfinalizer(hook.remove)
            with gpumem.assert_steady():
                for _ in range(10):
                    sum(weights).sum().backward()
                    leak()

        def test_phases_around_and_within(self, gpumem, leak):
            def after(step):
                with gpumem.phase("log", baseline=False):
                    leak()

            with gpumem.phase("fit"), gpumem.assert_steady():
                train(10, after)

    def test_one_tensor_leaks(gpumem):
        history = [alloc(0)]
        with gpumem.assert_steady():
            train(10, lambda step: history.append(torch.cat([history.pop(), alloc(1)])))

    @pytest.mark.parametrize("warmup", [2, 12], ids=["leaks", "filled"])
    def test_a_slow_cache(gpumem, warmup):
        cache = collections.deque(maxlen=12)
        with gpumem.assert_steady(warmup):
            train(warmup + 8, lambda step: cache.append(alloc(1)))

    def test_warmup_of_zero(gpumem):
        with gpumem.assert_steady(warmup=0):
            train(8)

    def test_epochs(gpumem):
        with gpumem.assert_steady():
            train(36, lambda step: keep() if step % 12 else KEPT.clear())

    def test_caught_leaks(gpumem):
        with pytest.raises(pytest_gpumem.CheckFailed), gpumem.assert_steady():
            train(10, lambda step: keep())
    """
    )
    run = suite.run("--gpumem-trace")
    assert_only_leaks_fail(run)
    said = messages(run)
    for name in failed(run):
        if name.startswith("TestBothSides"):
            assert said[name].splitlines()[3].endswith("# the fault"), said[name]
    assert said["TestBothSides::test_fewest_steps[leaks]"].startswith(
        "memory on cuda:0 in the whole test grows by 300 B per step, from step 2 to step 10.\n"
    )
    assert "2.34 KiB  test_it.py" in said["TestBothSides::test_fewest_steps[leaks]"]
    assert "in phase 'fit' grows" in said["TestBothSides::test_phases_around_and_within[leaks]"]
    assert "blocks on cuda:0 in the whole test grows by 1 per step" in run.text
    [note] = run.tests["test_epochs"]["notes"]
    assert "from step 12 to step 23, and then stopped; if an epoch's end" in note


def test_what_cannot_be_told_does_not_pass(suite):
    suite.write(
        LOOP
        + """
    from torch.optim import optimizer as hooks

    class Wrapping(torch.optim.SGD):
        def step(self):
            super().step()

    @pytest.mark.parametrize("optimizer", [torch.optim.SGD, Wrapping])
    def test_too_few(gpumem, optimizer):
        with gpumem.assert_steady():
            train(9, optimizer=optimizer)

    def test_no_optimizer(gpumem):
        with gpumem.assert_steady():
            alloc(1)

    def test_not_entered(gpumem):
        gpumem.assert_steady()
        train(10)

    def test_on_the_processor(gpumem):
        with gpumem.assert_steady():
            train(10, device="cpu")

    def test_the_loop_raises(gpumem):
        before = dict(hooks._global_optimizer_post_hooks)
        with pytest.raises(ZeroDivisionError), gpumem.assert_steady() as steady:
            train(10, lambda step: 1 / (step - 3))
        assert hooks._global_optimizer_post_hooks == before
        with pytest.raises(RuntimeError, match="after the block had ended"):
            steady.step()

    @pytest.mark.parametrize("given", [{"warmup": -1}, {"warmup": None}, {"also_gate": ["peak"]}])
    def test_usage(gpumem, given):
        with pytest.raises(pytest.UsageError, match=f"gpumem.assert_steady: {[*given][0]}"):
            gpumem.assert_steady(**given)
    """
    )
    suite.pytester.makeconftest("""
        import pytest

        def pytest_collection_modifyitems(items):
            for item in items:
                item.add_marker(pytest.mark.gpumem(baseline=False, max_peak="1 GiB"))
    """)
    run = suite.run(STRICT)
    run.assert_outcomes(passed=4, failed=5)
    said = messages(run)
    for optimizer in ("SGD", "Wrapping"):
        assert (
            "tell: 9, where it needs 2 to warm up and 8 more" in said[f"test_too_few[{optimizer}]"]
        )
    assert "call `steady.step()`" in said["test_no_optimizer"]
    assert "Write `with gpumem.assert_steady():`" in said["test_not_entered"]
    assert "the loop did not use the GPU" in said["test_on_the_processor"]


def test_other_growth_is_a_note_with_its_line_and_fails_on_request(suite):
    suite.write(
        LOOP
        + """
    def reserved(step):
        torch.empty(20 * step * MiB, dtype=torch.uint8, device="cuda")

    def collected(step):
        cycle = [torch.ones(8, device="cuda")]
        cycle.append(cycle)

    @pytest.mark.parametrize("gated", [False, True], ids=["note", "leaks"])
    @pytest.mark.parametrize("fault", [reserved, collected])
    def test_it(gpumem, fault, gated):
        torch.cuda.empty_cache()
        with gpumem.assert_steady(also_gate=[fault.__name__] * gated):
            train(10, fault)

    def test_mended(gpumem):
        with gpumem.assert_steady(also_gate=["reserved", "collected"]):
            train(10)
    """
    )
    run = suite.run("--gpumem-trace")
    assert_only_leaks_fail(run)
    for figure in ("reserved", "collected"):
        assert f" in {figure}" in messages(run)[f"test_it[{figure}-leaks]"]
        notes = "\n".join(run.tests[f"test_it[{figure}-note]"]["notes"])
        assert f" in {figure}; also_gate=['{figure}'] fails that" in notes


def test_lightning(suite):
    pytest.importorskip("lightning")
    suite.write("""
        import lightning

        class Module(lightning.LightningModule):
            def __init__(self, leaks):
                super().__init__()
                self.leaks, self.layer, self.losses = leaks, torch.nn.Linear(64, 64), []

            def training_step(self, batch):
                loss = self.layer(batch).mean()  # the fault
                if self.leaks:
                    self.losses.append(loss.detach())
                self.log("loss", loss, on_epoch=True)
                return loss

            def validation_step(self, batch):
                self.log("validation loss", self.layer(batch).mean())

            def on_train_epoch_end(self):
                self.losses.clear()

            def configure_optimizers(self):
                return torch.optim.AdamW(self.parameters())

        def fit(leaks, batches, **options):
            quiet = dict(logger=False, enable_checkpointing=False, enable_progress_bar=False)
            trainer = lightning.Trainer(accelerator="gpu", devices=1, **quiet, **options)
            loaders = [torch.utils.data.DataLoader(torch.ones(n, 64)) for n in (batches, 2)]
            trainer.fit(Module(leaks), *loaders)

        @pytest.mark.parametrize("leaks", [False, True], ids=["steady", "leaks"])
        @pytest.mark.parametrize("accumulate", [1, 3])
        def test_it(gpumem, accumulate, leaks):
            options = dict(accumulate_grad_batches=accumulate, val_check_interval=7)
            with gpumem.assert_steady():
                fit(leaks, 10 * accumulate, max_epochs=1, **options)

        def test_epochs(gpumem):
            with gpumem.assert_steady():
                fit(False, 4, max_epochs=4)
    """)
    run = suite.run("--gpumem-trace")
    assert_only_leaks_fail(run)
    for name in failed(run):
        assert messages(run)[name].splitlines()[3].endswith("# the fault")


def test_the_trainer_of_transformers(suite):
    pytest.importorskip("transformers")
    suite.write("""
        import random

        import transformers

        class Trainer(transformers.Trainer):
            def training_step(self, *args):
                loss = super().training_step(*args)
                if self.leaks:
                    self.kept.append(torch.ones(75, device="cuda"))  # the fault
                return loss

        @pytest.mark.parametrize("leaks", [False, True], ids=["steady", "leaks"])
        def test_it(gpumem, tmp_path, leaks):
            config = transformers.GPT2Config(n_layer=1, n_head=2, n_embd=16, vocab_size=64)
            lengths = random.Random(0).choices(range(8, 200), k=11)
            texts = [dict.fromkeys(["input_ids", "labels"], torch.arange(n) % 64) for n in lengths]
            arguments = transformers.TrainingArguments(
                tmp_path,
                max_steps=12,
                per_device_train_batch_size=1,
                per_device_eval_batch_size=1,
                gradient_accumulation_steps=2,
                eval_strategy="steps",
                eval_steps=4,
                logging_steps=3,
                save_strategy="no",
                disable_tqdm=True,
            )
            arguments._n_gpu = 1
            model = transformers.GPT2LMHeadModel(config)
            trainer = Trainer(model, arguments, train_dataset=texts, eval_dataset=texts[:2])
            trainer.leaks, trainer.kept = leaks, []
            with gpumem.assert_steady():
                trainer.train()
    """)
    run = suite.run("--gpumem-trace")
    assert_only_leaks_fail(run)
    assert messages(run)["test_it[leaks]"].splitlines()[3].endswith("# the fault")


def test_both_leak_checks_see_pinned_memory(suite):
    suite.write(
        LOOP
        + """
    @pytest.mark.parametrize("kept", [3, None], ids=["bounded", "leaks"])
    class TestBothSides:
        @pytest.fixture(params=["copies", "loader"])
        def pin(self, request, kept):
            buffers = collections.deque(maxlen=kept)
            data = torch.ones(100, 1024)
            if request.param == "loader":
                batches = iter(torch.utils.data.DataLoader(data, num_workers=1, pin_memory=True))
            else:
                batches = (row.pin_memory() for row in data)

            def pin(*_):
                buffers.append(next(batches))
                buffers[-1].to("cuda", non_blocking=True)

            yield pin
            batches = None
            buffers.clear()

        def test_calls(self, gpumem, pin):
            gpumem.assert_no_leak(pin)

        def test_steps(self, gpumem, pin):
            with gpumem.assert_steady():
                train(24, pin)

        def test_to_the_end_of_a_deep_queue(self, gpumem, kept):
            options = dict(num_workers=1, prefetch_factor=12, pin_memory=True)
            buffers = collections.deque(maxlen=kept)
            with gpumem.assert_steady() as steady:
                for batch in torch.utils.data.DataLoader(torch.ones(40, 1024), **options):
                    buffers.append(batch)
                    steady.step()
    """
    )
    run = suite.run()
    assert_only_leaks_fail(run)
    for name in failed(run):
        assert messages(run)[name].startswith("pinned memory in the whole test grows by ")
    assert "4.00 KiB per step" in run.text
    assert "4.00 KiB per call" in run.text


def test_a_compiled_optimizer_a_graph_and_a_child(suite):
    suite.write(
        LOOP
        + """
    import subprocess, sys

    SERVER = '''
    import sys, torch
    kept = []
    for line in sys.stdin:
        kept += [torch.ones(75, device="cuda")] * int(line)
        print(flush=True)
    '''

    @pytest.fixture(scope="module")
    def server():
        pipes = dict(stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        with subprocess.Popen([sys.executable, "-c", SERVER], **pipes) as server:
            yield server

    @pytest.mark.parametrize("leak", [0, 1], ids=["steady", "leaks"])
    class TestBothSides:
        def test_compiled(self, gpumem, leak):
            def compiled(*args, **kwargs):
                optimizer = torch.optim.SGD(*args, **kwargs)
                optimizer.step = torch.compile(optimizer.step, backend="eager")
                return optimizer

            with gpumem.assert_steady():
                train(10, lambda step: leak and keep(), compiled)

        def test_graph(self, gpumem, leak):
            weight = torch.ones(8, device="cuda", requires_grad=True)
            weight.grad, optimizer = weight.detach().clone(), torch.optim.SGD([weight])
            with gpumem.assert_steady() as steady:
                with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                    optimizer.step()
                for _ in range(10):
                    graph.replay()
                    leak and keep()
                    steady.step()
            graph.reset()

        def test_child(self, gpumem, server, leak):
            with gpumem.assert_steady() as steady:
                for _ in range(10):
                    print(leak, file=server.stdin, flush=True)
                    server.stdout.readline()
                    steady.step()
    """
    )
    assert_only_leaks_fail(suite.run())


BOTH_CHECKS = """
    @pytest.fixture(params=["steps", "calls"])
    def check(request, gpumem):
        def steps(step):
            with gpumem.assert_steady() as steady:
                for _ in range(24):
                    step()
                    steady.step()

        return steps if request.param == "steps" else gpumem.assert_no_leak
"""


@pytest.mark.parametrize("counted_by", ["the driver", "bitsandbytes"])
def test_both_leak_checks_see_managed_memory(suite, monkeypatch, counted_by):
    pytest.importorskip("bitsandbytes")
    if counted_by == "bitsandbytes":
        monkeypatch.setattr("pytest_gpumem.measure.cuda.managed._simulators_count", lambda: None)
    suite.write(
        LOOP
        + BOTH_CHECKS
        + """
    import bitsandbytes

    @pytest.mark.parametrize("most", [3, 1000], ids=["bounded", "leaks"])
    def test_it(check, most):
        def page():
            if len(KEPT) < most:
                device = torch.device("cuda", 0)
                KEPT.append(bitsandbytes.functional.get_paged(MiB // 4, device=device))

        check(page)
    """
    )
    run = suite.run()
    assert_only_leaks_fail(run)
    for name in failed(run):
        assert messages(run)[name].startswith("managed memory in the whole test grows by 1.00 MiB")
    assert all(notes_with_code(run.tests[name], "managed") for name in failed(run))


def test_batches_of_changing_length_and_a_tensor_that_accumulates(suite):
    suite.write(
        LOOP
        + BOTH_CHECKS
        + """
    def lengths(order):
        drawn = random.Random(0).choices(range(8, 128), k=40)
        return iter(drawn if order == "random" else sorted(drawn, reverse=order == "falling"))

    def batch(length):
        return torch.ones(length, 64, device="cuda")

    @pytest.mark.parametrize("piece", [0, 1, None], ids=["steady", "leaks", "leaks unevenly"])
    @pytest.mark.parametrize("order", ["random", "falling", "rising"])
    def test_it(check, order, piece):
        held, sizes = {"history": torch.ones(1, device="cuda")}, lengths(order)

        def step():
            if order == "rising":
                held.pop("batch", None)
            held["batch"] = x = batch(next(sizes))
            held["history"] = torch.cat([held["history"], x[:piece, 0]])  # the fault

        check(step)

    @pytest.mark.parametrize("accumulates", [False, True], ids=["seems it leaks", "leaks"])
    def test_twins(check, accumulates):
        held, sizes, rows = [batch(1)], lengths("rising"), batch(128)

        def step():
            n = next(sizes)
            held[0] = torch.cat([held[0], rows[len(held[0]) : n]]) if accumulates else batch(n)
            held[0].relu().sum()

        check(step)

    @pytest.mark.parametrize("most", [12, 1000], ids=["window", "leaks"])
    def test_beside_logging(gpumem, most):
        held, sizes = {"history": torch.ones(1, device="cuda")}, lengths("random")

        def after(step):
            held["batch"] = x = batch(next(sizes))
            held["history"] = torch.cat([held["history"][-most:], x[:1, 0]])  # the fault
            if step % 3 == 0:
                held["logged"] = x.sum()

        with gpumem.assert_steady():
            train(24, after)
    """
    )
    run = suite.run("--gpumem-trace")
    assert_only_leaks_fail(run)
    said = messages(run)
    for name in failed(run):
        assert "as with torch.cat, that is the leak" in said[name]
        assert "sorted by length, there is none: shuffle them" in said[name]
        assert "warmup" not in said[name]
    for name in ("test_it[steps-random-leaks]", "test_beside_logging[leaks]"):
        assert " grows by 4 B per step" in said[name]
        assert said[name].splitlines()[3].endswith("# the fault")
    assert " grows by 4 B per call" in said["test_it[calls-random-leaks]"]
    for check in ("steps", "calls"):
        [note] = run.tests[f"test_it[{check}-rising-steady]"]["notes"]
        assert "that is no leak, since all of it is freed in between" in note
        twins = (said[f"test_twins[{check}-{each}]"] for each in ("seems it leaks", "leaks"))
        assert len({message.splitlines()[0] for message in twins}) == 1


def test_no_block_seems_to_grow_by_chance():
    chance = random.Random(0)
    for steps in [8, 12, 20, 100, 2000] * 40:
        new, longest = NewBlocks(), 0
        for step in range(steps):
            length = chance.randrange(1, 1 << 20)
            buffer = [length] * (length > longest)  # it fits the longest input so far
            new.add(step, [4 * length, 256 * length, 4, *buffer])
            longest = max(longest, length)
        assert not new.trend(steps)


def test_a_leak_under_a_sawtooth_has_its_true_rate_or_a_note(suite):
    suite.write(
        LOOP
        + """
    @pytest.mark.parametrize("leak", [0, 4])
    @pytest.mark.parametrize("period, steps", [(5, 40), (10, 60), (5, 12), (10, 25), (12, 18)])
    def test_it(gpumem, period, steps, leak):
        window = []

        def after(step):
            keep(leak)
            window.append(torch.ones(1, device="cuda"))
            if step % period == 0:
                window.clear()

        with gpumem.assert_steady():
            train(steps, after)
    """
    )
    run = suite.run()
    assert failed(run) == {"test_it[5-40-4]", "test_it[10-60-4]"}
    for name in failed(run):
        assert " grows by 4 B per step" in messages(run)[name]
        assert "Find what each step leaves behind" in messages(run)[name]
    notes = {name[8:-1]: " ".join(test["notes"]) for name, test in run.tests.items()}
    undecided = {name for name, note in notes.items() if "too few cycles" in note}
    assert undecided == {"5-12-4", "10-25-4", "12-18-0", "12-18-4"}
    assert {name for name, note in notes.items() if "stopped" in note} == {"10-60-0", "10-25-0"}
