"""One process plays one rank of many."""

import importlib
import os
import random
import signal
import sys
import tempfile
import types

import pytest
import torch
import torch.distributed as dist
from ranks import outside_torch, read

from pytest_gpumem import simulator
from pytest_gpumem.data.sizes import MiB
from pytest_gpumem.simulator.values import events

pytestmark = pytest.mark.fresh_process


def cuda(*values):
    return torch.tensor(values, device="cuda")


@pytest.mark.parametrize("rank", [0, 300])
def test_what_absent_ranks_would_send_is_marked_and_its_own_is_not(rank):
    with simulator.one_rank(512, rank):
        assert (dist.get_rank(), dist.get_world_size(), dist.get_backend()) == (rank, 512, "nccl")
        start = events.checkpoint()
        dist.broadcast(own := cuda(1.0), src=rank)
        dist.reduce(own, dst=1)
        dist.send(own, 7)
        assert read(own) == [1]
        assert not events.since(start).values_skipped

        dist.all_reduce(total := cuda(1.0))
        dist.broadcast(copy := cuda(1.0), src=1)
        dist.recv(received := cuda(1.0), 7)
        dist.reduce_scatter_tensor(part := cuda(1.0), cuda(*[1.0] * 512))
        dist.all_gather_into_tensor(
            large := torch.zeros(512, 1024, device="cuda"), cuda(*[1.0] * 1024)
        )
        dist.barrier()
        assert [read(t) for t in (total, copy, received, part, large[0])] == [None] * 5
        assert events.since(start).not_computable == ["what the other ranks would send"]


def test_small_messages_are_taken_to_be_like_this_ranks():
    with simulator.one_rank(4, 2):
        dist.all_reduce(tokens := cuda(100))
        assert (tokens.item(), read(tokens)) == (400, None)
        dist.all_gather_object(shapes := [None] * 4, (3, 5))
        assert shapes == [(3, 5)] * 4
        dist.all_gather(counts := [cuda(0) for _ in range(4)], cuda(7))
        assert ([count.item() for count in counts], read(counts[0])) == ([7] * 4, None)


def test_a_mesh_has_a_communicator_for_each_dimension_and_all_is_undone():
    before = dict(os.environ)
    with simulator.one_rank(512, 259):
        assert (os.environ["RANK"], os.environ["WORLD_SIZE"]) == ("259", "512")
        mesh = dist.device_mesh.init_device_mesh("cuda", (256, 2))
        for group in mesh.get_all_groups():
            dist.all_reduce(cuda(1), group=group)
        # The default group's, and then those of 256 ranks and of 2.
        assert (list(mesh.get_coordinate()), outside_torch()) == ([129, 1], 688 + 688 + 544)
    assert (dist.is_initialized(), outside_torch(), dict(os.environ)) == (False, 0, before)
    with simulator.one_rank(1):
        dist.all_reduce(only := cuda(3.0))
        assert read(only) == [3]


def test_a_rank_inherits_no_mesh_or_seed_from_the_one_played_before():
    from torch.distributed.tensor import DTensor, Replicate, Shard

    def play(rank):
        with simulator.one_rank(8, rank):
            mesh = dist.device_mesh.init_device_mesh("cuda", (2, 4), mesh_dim_names=("dp", "tp"))
            whole = DTensor.from_local(torch.ones(5, device="cuda"), mesh["tp"], [Replicate()]) * 2
            sharded = whole.redistribute(placements=[Shard(0)]).uniform_()
            sharded.full_tensor()
            assert [torch.cuda.memory_reserved(card) for card in (1, 2, 3)] == [0] * 3
            return len(sharded.to_local()), outside_torch()

    first, last, again = play(0), play(7), play(0)
    assert (first[0], last[0], again) == (2, 0, first)


@pytest.mark.parametrize("backend", ["nccl", "gloo"])
def test_objects_from_absent_ranks_are_copies_of_this_ones_and_are_marked(backend):
    importer = sys.modules["importer"] = types.ModuleType("importer")
    importer.gather_object = dist.gather_object  # as by `from ... import`, before the play

    with simulator.one_rank(4, 1):
        group, start = dist.new_group([1, 2, 3], backend=backend), events.checkpoint()
        dist.broadcast_object_list(["ours"], src=1, group=group)
        dist.send_object_list(["ours"], dst=2, group=group)
        assert not events.since(start).not_computable

        importer.gather_object({"step": 1}, gathered := [None] * 3, dst=1, group=group)
        assert (gathered, gathered[0] is gathered[1]) == ([{"step": 1}] * 3, False)
        for source in (1, 3):
            dist.scatter_object_list(part := [None], ["a", "b", "c"], src=source, group=group)
            assert part == ["a"]
        for transfer in (dist.broadcast_object_list, dist.recv_object_list):
            start = events.checkpoint()
            transfer(objects := ["ours", None], src=2, group=group)
            activity = events.since(start)
            assert (objects, activity.read_skipped_value) == (["ours", None], True)
            assert "the objects that other ranks would send" in activity.not_computable


def test_gloo_has_its_place_serves_ddp_and_is_real_again_afterwards():
    with simulator.one_rank(8, 5):
        gloo = dist.new_group([1, 5], backend="gloo")
        assert (gloo.rank(), gloo.size(), dist.get_backend(gloo)) == (1, 2, "gloo")
        dist.monitored_barrier(gloo)
        model, start = torch.nn.Linear(1, 1, bias=False), events.checkpoint()
        parallel = torch.nn.parallel.DistributedDataParallel(model, process_group=gloo)
        parallel(torch.full((1, 1), 3.0)).backward()
        assert model.weight.grad.item() == 3
        assert events.since(start).not_computable == ["what the other ranks would send"]
        dist.all_reduce(on_card := cuda(2.0), group=gloo)
        assert (on_card.item(), read(on_card)) == (4, None)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    assert dist.group.WORLD._get_backend(torch.device("cpu")).name() == "gloo"
    with pytest.raises(RuntimeError, match="invalid root rank"):
        dist.group.WORLD.broadcast(torch.ones(1), 3).wait()


@pytest.mark.parametrize(("size", "total"), [(32 * MiB, 4), (32 * MiB + 4, 0)])
def test_a_result_is_worked_out_up_to_a_size(size, total):
    with simulator.one_rank(4, 1):
        for device in ("cuda", "cpu"):
            dist.all_reduce(numbers := torch.ones(size // 4, device=device))
            assert numbers[-1].item() == total


def test_libraries_forget_the_groups_of_the_play_before():
    from accelerate import PartialState

    groups = sys.modules["deepspeed.utils.groups"] = types.ModuleType("groups")
    groups.world, groups.by_name = None, {}
    assert PartialState().num_processes == 1
    for world_size in (8, 2):
        with simulator.one_rank(world_size, 1):
            assert (groups.world, groups.by_name) == (None, {})
            groups.world = groups.by_name["experts"] = dist.new_group()
            assert PartialState().num_processes == world_size
    assert PartialState().num_processes == 1


def test_what_needs_a_real_peer_is_refused():
    with simulator.one_rank(4, 1):
        with pytest.raises(simulator.SimulatorError, match="no other will set"):
            dist.distributed_c10d._get_default_store().get("address")
        with pytest.raises(simulator.SimulatorError, match="exists already"), simulator.one_rank(2):
            pass


@pytest.mark.parametrize(("world_size", "rank"), [(0, 0), (2, 2), (2, -1), ("2", 0), (2**31, 0)])
def test_a_rank_that_cannot_be_is_refused(world_size, rank):
    with pytest.raises(simulator.SimulatorError, match="There is no rank"):
        simulator.one_rank(world_size, rank).__enter__()


@pytest.mark.parametrize("seed", range(3))
def test_a_timeout_in_a_loop_of_receives_is_never_lost(seed):
    class Timeout(BaseException):
        pass

    def interrupt(*_):
        raise Timeout

    def loop(seconds):
        signal.setitimer(signal.ITIMER_REAL, seconds)
        while signal.getitimer(signal.ITIMER_REAL)[0]:
            dist.recv(received, 0)
        dist.recv(received, 0)

    signal.signal(signal.SIGALRM, interrupt)
    with simulator.one_rank(4, 1):
        dist.recv(received := cuda(0.0), 0)
        for moment in random.Random(seed).sample(range(1000, 5000), 20):
            with pytest.raises(Timeout):
                loop(moment / 1e6)


def test_another_ranks_checkpoint_is_refused():
    import torch.distributed.checkpoint as dcp
    from torch.distributed.tensor import DTensor, Shard, init_device_mesh

    def state():
        return {"w": DTensor.from_local(cuda(1.0), init_device_mesh("cuda", (4,)), [Shard(0)])}

    with tempfile.TemporaryDirectory() as folder:
        with simulator.one_rank(4, 1):
            dcp.save(state(), checkpoint_id=folder)
            dcp.load(state(), checkpoint_id=folder)
        with simulator.one_rank(4, 2), pytest.raises(dcp.CheckpointException, match="lacks this"):
            dcp.load(state(), checkpoint_id=folder)


def test_a_default_group_that_was_bound_at_import_serves_the_next_test_too():
    sys.modules.pop("torch.distributed.nn.functional", None)
    for _ in range(2):
        with simulator.one_rank(4):
            functional = importlib.import_module("torch.distributed.nn.functional")
            assert functional.all_reduce(cuda(1.0)).item() == 4


def test_gloo_refuses_what_could_not_work():
    with simulator.one_rank(2, 1):
        group = dist.new_group(backend="gloo")
        for source in (1, None):
            with pytest.raises(simulator.SimulatorError):
                dist.recv(torch.zeros(1), source, group)
        with pytest.raises(simulator.SimulatorError, match="sends itself 2 elements"):
            dist.all_to_all_single(torch.zeros(6), torch.zeros(4), group=group)
