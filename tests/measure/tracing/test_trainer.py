"""Regressions in someone else's training loop, where every byte comes through one line."""

import re

from support import UPDATE, fresh_gpu

SUITE = """
    import os

    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM, LlamaConfig, Trainer, TrainingArguments

    def fine_tune(folder, planted):
        config = LlamaConfig(
            vocab_size=2048,
            hidden_size=1024,
            intermediate_size=2048,
            num_hidden_layers=4,
            num_attention_heads=8,
            use_cache=planted == "cache left on",
        )
        with torch.device("cuda"):
            model = AutoModelForCausalLM.from_config(
                config,
                dtype=torch.float32 if planted == "fp32 weights" else torch.bfloat16,
                attn_implementation="eager" if planted == "eager attention" else "sdpa",
            )
        model = get_peft_model(model, LoraConfig(r=128, target_modules=["q_proj", "v_proj"]))
        if planted == "unfrozen layer":
            model.base_model.model.model.layers[-1].mlp.requires_grad_()
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        optimizer = torch.optim.AdamW(trained, amsgrad=planted == "more optimizer state")
        tokens = torch.ones(2048 if planted == "longer sequence" else 1024, dtype=torch.long)
        samples = [{"input_ids": tokens, "labels": tokens}]
        arguments = TrainingArguments(
            folder,
            max_steps=2,
            per_device_train_batch_size=1,
            per_device_eval_batch_size=2,
            gradient_checkpointing=planted != "checkpointing off",
            use_cache=config.use_cache,
            report_to=[],
            save_strategy="no",
            disable_tqdm=True,
        )
        trainer = Trainer(model, arguments, train_dataset=samples * 2, optimizers=(optimizer, None))
        trainer.train()
        if planted == "logits kept":  # Trainer gathers them on the card for any metric
            trainer.compute_metrics = lambda predictions: {}
        trainer.evaluate(samples * 14)

    @pytest.mark.gpumem
    @pytest.mark.parametrize("fault", FAULTS)
    def test_it(fault, tmp_path):
        fine_tune(tmp_path, fault if os.environ.get("PLANT") else None)
"""

# The first row of each failure, and something that its lines must name.
EXPECTED = {
    "more optimizer state": (r"optimizer state.* in \S+layers\.\*\.self_attn", "optim/adam.py"),
    "checkpointing off": (r"activations.* in \S+layers\.\*", "trainer.train()"),
    "unfrozen layer": (r"optimizer state.* in \S+layers\.\*\.mlp", "optim/adam.py"),
    "fp32 weights": (r"parameters.* in \S+layers\.\*", "from_config("),
    "longer sequence": (r"activations", "trainer."),
    "eager attention": (r"activations.* in \S+layers\.\*\.self_attn", "eager_attention_forward"),
    "logits kept": (r"other|activations.* in \S+lm_head", "trainer.evaluate("),
    "cache left on": (r"KV cache.* in \S+layers\.\*\.self_attn", "cache_utils.py"),
}


def test_each_failure_leads_with_the_kind_and_the_place_that_grew(suite):
    options = ["--gpumem-trace", *fresh_gpu(), *["--gpumem-value-limit=0"] * bool(fresh_gpu())]
    suite.write(SUITE.replace("FAULTS", repr([*EXPECTED, "none"])))
    suite.run_fresh(*options, UPDATE).assert_outcomes(passed=9)
    run = suite.run_fresh(*options, env={"PLANT": "1"})
    run.assert_outcomes(failed=8, passed=1)
    for fault, (first_row, named) in EXPECTED.items():
        test = run.tests[f"test_it[{fault}]"]
        message = test["failures"][0]["message"]
        _, heading, row, *_ = message.splitlines()
        assert heading == "Grew since the baseline:"
        assert re.match(rf" *\+[\d.]+ \w+  ({first_row})", row), message
        assert named in message
        assert sum(test["kinds"].values()) == sum(test["modules"].values()) == test["peak"]
        assert not test["hints"]
