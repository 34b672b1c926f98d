"""A large job's steps take the same memory on one played rank as on that rank of a full run."""

import importlib
import tempfile

import pytest
import torch
import torch.distributed as dist
from ranks import in_processes, on_ranks, outside_torch, read
from torch import nn
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard

from pytest_gpumem import simulator

pytestmark = pytest.mark.fresh_process
two_and_four = pytest.mark.parametrize("count", [2, 4])

WIDTH = 256


def figures():
    """Since the last call."""
    stats = torch.cuda.memory_stats()
    torch.cuda.reset_peak_memory_stats()
    names = ("requested_bytes.all.peak", "requested_bytes.all.current", "reserved_bytes.all.peak")
    return [*(stats[name] for name in names), outside_torch()]


def together_and_alone(count, job):
    def alone(rank):
        torch.cuda.set_device(rank)
        with simulator.one_rank(count, rank), tempfile.TemporaryDirectory() as own:
            return job(rank, own)

    with tempfile.TemporaryDirectory() as shared:
        together = on_ranks(count, lambda rank: job(rank, shared), eager=True)
    return together, in_processes(count, alone)


def sharded_model(seed=0, **options):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(WIDTH, 5 * WIDTH), nn.Tanh(), nn.Linear(5 * WIDTH, WIDTH))
    for module in (model[0], model[2], model):
        fully_shard(module, **options)
    return model


@two_and_four
def test_dispatch(count):
    from torch.distributed._functional_collectives import all_to_all_single_autograd as exchange

    def job(rank, _):
        expert, seen = nn.Linear(WIDTH, WIDTH).cuda(), []
        for spread in (count, 1):  # over every rank, and then all to the first
            tokens = torch.ones(64, WIDTH, device="cuda", requires_grad=True)
            sending = (torch.arange(64, device="cuda") % spread).bincount(minlength=count)
            dist.all_to_all_single(receiving := torch.empty_like(sending), sending)
            sizes = receiving.tolist(), sending.tolist()
            mine = exchange(tokens, *sizes, dist.group.WORLD)
            exchange(expert(mine), *sizes[::-1], dist.group.WORLD).sum().backward()
            seen.append((len(mine), figures()))
        return seen

    together, alone = together_and_alone(count, job)
    assert together == alone
    assert [skewed[0] for _, skewed in alone] == [64 * count] + [0] * (count - 1)


@two_and_four
def test_a_checkpoint(count):
    dcp = importlib.import_module("torch.distributed.checkpoint")

    def job(rank, folder):
        model, restored, seen = sharded_model(), sharded_model(seed=1), []
        for group in (None, dist.new_group(backend="gloo")):
            where = {"checkpoint_id": f"{folder}/{len(seen)}", "process_group": group}
            figures()
            dcp.save({"model": model.state_dict(), "step": 7}, **where)
            seen.append(figures())
            dcp.load(state := {"model": restored.state_dict(), "step": 0}, **where)
            seen.append(figures())
            assert state["step"] == 7
        for saved, loaded in zip(model.parameters(), restored.parameters(), strict=True):
            assert read(loaded.to_local()) == saved.to_local().tolist()
        return seen

    for together, alone in zip(*together_and_alone(count, job), strict=True):
        assert together[2:] == alone[2:]
        # Over NCCL the pickled plans lie on the card, and other ranks' are not quite this one's.
        for (peak, *rest), (own_peak, *own_rest) in zip(together[:2], alone[:2], strict=True):
            assert (rest, peak) == (own_rest, pytest.approx(own_peak, abs=4096))


@pytest.mark.parametrize("rank", [0, 1])
def test_a_checkpoint_saves_in_the_background_and_reports_its_own_errors(rank):
    import torch.distributed.checkpoint as dcp

    with simulator.one_rank(2, rank), tempfile.TemporaryDirectory() as folder:
        state, gloo = sharded_model().state_dict(), dist.new_group(backend="gloo")
        saved = dcp.async_save(state, checkpoint_id=folder, process_group=gloo).result()
        assert saved.state_dict_metadata.keys() == state.keys()
        with pytest.raises(dcp.CheckpointException, match="Missing key"):
            dcp.load({"other": torch.ones(1, device="cuda")}, checkpoint_id=folder)


@two_and_four
@pytest.mark.parametrize("shapes", ["given", "inferred"])
def test_each_stage_of_a_pipeline(count, shapes):
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B

    def job(rank, _):
        def activations(stage, rows):
            return torch.ones(rows, WIDTH * (stage + 1), device="cuda")

        examples = {"input_args": activations(rank, 8).requires_grad_(shapes == "given")}
        if shapes == "given":
            examples["output_args"] = activations(rank + 1, 8).requires_grad_()
        part = nn.Sequential(nn.Linear(WIDTH * (rank + 1), WIDTH * (rank + 2)), nn.Tanh()).cuda()
        stage = PipelineStage(part, rank, count, torch.device("cuda", rank), **examples)
        schedule, seen = Schedule1F1B(stage, 4, loss_fn=nn.functional.mse_loss), []
        for _ in range(2):
            inputs = [activations(0, 32)] if rank == 0 else []
            schedule.step(*inputs, target=activations(count, 32) if stage.is_last else None)
            seen.append(figures())
        assert part[0].weight.grad is not None
        return seen

    together, alone = together_and_alone(count, job)
    assert together == alone


def test_a_later_stage_needs_an_example_of_its_inputs():
    from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

    with simulator.one_rank(4, 2):
        stage = PipelineStage(nn.Linear(4, 4).cuda(), 2, 4, torch.device("cuda", 0))
        with pytest.raises(simulator.SimulatorError, match=r"Stage 2 .* input_args"):
            ScheduleGPipe(stage, 4).step()


@pytest.mark.parametrize("offload", [False, True])
def test_a_small_models_loss_is_worked_out_and_marked(offload):
    """With the same shards on every rank, the guess is right."""
    options = {"offload_policy": CPUOffloadPolicy()} if offload else {}

    def step(rank):
        model = sharded_model(**options)
        for parameter in model.parameters():
            torch.manual_seed(0)
            parameter.detach().to_local().normal_(std=0.05)
        loss = model(torch.ones(4, WIDTH, device="cuda")).square().mean()
        loss.backward()
        return model, loss

    [right, _] = on_ranks(2, lambda rank: read(step(rank)[1]), eager=True)
    with simulator.one_rank(2, 1):
        model, loss = step(1)
        assert (loss.item(), read(loss)) == (pytest.approx(right), None)
        assert nn.utils.clip_grad_norm_(model.parameters(), 1).full_tensor() > 0
    assert right > 0.1
