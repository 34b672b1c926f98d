"""`pytest-gpumem fit`."""

import csv
import json

import pytest
from support import GiB

from pytest_gpumem import cli, models

pytestmark = pytest.mark.simulated


@pytest.fixture
def folder(tiny, tmp_path):
    """A model of 2 GiB in bf16."""
    config = tiny(hidden_size=4096, intermediate_size=16384, num_hidden_layers=4)
    models.load_config(config).save_pretrained(tmp_path / "model")
    return str(tmp_path / "model")


def fit(capsys, *arguments):
    status = cli.main(["fit", *arguments, "--csv"])
    rows = csv.DictReader(capsys.readouterr().out.splitlines())
    return status, {(row["quant"], row["gpu"]): row for row in rows}


def test_it_gives_the_gates_figures_and_the_need_of_what_does_not_fit(suite, capsys, folder):
    card = suite.path / "small.json"
    card.write_text(json.dumps({"like": "l4", "memory": "2 GiB"}))
    options = "--quant=bf16, nf4,awq", "--gpu=small.json", "--tokens=16", "--batch=2"
    status, rows = fit(capsys, folder, *options)
    fits = {quant: row["fits"] for (quant, _), row in rows.items()}
    assert (status, fits) == (0, {"bf16": "False", "nf4": "True", "awq": ""})
    assert "gptqmodel" in rows["awq", "small.json"]["note"]
    assert int(rows["awq", "small.json"]["weights"]) == models.weight_bytes(folder, "awq")

    suite.write(f"""
        from pytest_gpumem import models

        @pytest.mark.parametrize("quant", ["bf16", "nf4"])
        def test_it(gpumem, quant):
            model = models.load({folder!r}, quant, weights=False)
            ids = torch.ones(2, 16, dtype=torch.long, device="cuda")
            inputs = dict(input_ids=ids, attention_mask=torch.ones_like(ids))
            model.generate(**inputs, min_new_tokens=2, max_new_tokens=2)
    """)
    for test in suite.run_fresh("--gpumem-simulate=l4").tests.values():
        assert int(rows[test["quant"], "small.json"]["total"]) == test["total"]


def test_training_needs_gradients_and_the_optimizers_state(capsys, folder):
    options = folder, "--quant=bf16,nf4", "--tokens=16"
    _, full = fit(capsys, *options, "--gpu=l4", "--train=full")
    assert int(full["bf16", "l4"]["total"]) > 4 * 2 * GiB
    assert "--train=lora" in full["nf4", "l4"]["note"]
    _, lora = fit(capsys, *options, "--gpu=l4:2", "--train=lora")
    assert int(lora["nf4", "l4:2"]["total"]) < int(lora["bf16", "l4:2"]["total"]) < 2 * GiB


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        (["qwen3-8b", "--gpu=l4", "--quant=bf16,fp7"], "fp7"),
        (["qwen3-8b", "--gpu=l4,h900"], "h900"),
        (["./absent", "--gpu=l4"], "absent"),
    ],
)
def test_a_wrong_name_is_refused_before_anything_is_simulated(capsys, arguments, named):
    assert cli.main(["fit", *arguments]) == cli.ERROR
    error = capsys.readouterr().err
    assert named in error
    assert "simulating" not in error
