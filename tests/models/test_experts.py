"""A mixture of experts runs its experts, though its router's scores are unknown or all alike."""

import pytest
import torch

from pytest_gpumem import simulator

pytestmark = pytest.mark.simulated


@pytest.mark.parametrize("width", [128, 1024], ids=["computed", "skipped"])
def test_routing_is_even_unless_skewed_and_is_marked(suite, tiny, width):
    experts = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 2 * width}
    config = tiny("qwen3_moe", hidden_size=width, num_key_value_heads=2, **experts)
    suite.write(f"""
        from pytest_gpumem import models, simulator

        @pytest.mark.parametrize("how", ["eager", "grouped_mm"])
        @pytest.mark.parametrize(("kind", "loads"), [("even", [64] * 8), ("skewed", [256] * 2)])
        def test_it(gpumem, how, kind, loads):
            model = models.load({config}, "bf16", experts_implementation=how).train()
            experts, chosen = model.model.layers[0].mlp.experts, []
            experts.register_forward_pre_hook(lambda _, args: chosen.append(args[1].cpu()))
            ids = torch.ones(1, 256, dtype=torch.long, device="cuda")
            with simulator.routing(kind):
                model(ids, labels=ids).loss.backward()
            assert chosen[0].flatten().bincount().tolist() == loads
            assert experts.down_proj.grad is not None
    """)
    run = suite.run()
    run.assert_outcomes(passed=4)
    for name, test in run.tests.items():
        assert f"routing assumed: {'even' if 'even' in name else 'skewed'}" in test["notes"]
        assert ("values skipped" in test["notes"]) == (width == 1024)


def test_known_scores_choose_for_themselves():
    scores = torch.tensor([[0.0, 3.0, 1.0], [2.0, 0.0, 5.0]], device="cuda")
    with simulator.routing("skewed"):
        assert scores.topk(2).indices.tolist() == [[1, 2], [2, 0]]


def test_an_unknown_routing_is_refused():
    with pytest.raises(ValueError, match="give 'even' or 'skewed'"), simulator.routing("skew"):
        pass


@pytest.mark.parametrize("dtype", [torch.float32, torch.int32, torch.int64])
def test_histc_counts_integers_too(dtype):
    chosen = torch.tensor([0, 1, 1, 3], dtype=dtype, device="cuda")
    counts = torch.histc(chosen, 4, 0, 3)
    assert (counts.tolist(), counts.dtype) == ([1, 2, 0, 1], dtype)
