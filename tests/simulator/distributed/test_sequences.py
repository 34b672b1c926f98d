"""Seeded sequences of collectives, against what each should give by its definition."""

import random

import pytest
import torch
import torch.distributed as dist
from ranks import on_ranks, read

from pytest_gpumem import simulator

pytestmark = pytest.mark.fresh_process

RANKS, CALLS = 3, 80

# Each takes what every rank sends, as [rank][peer][element], and returns its own result and the
# right one. That is None where a rank that plays alone cannot even guess.


def all_reduce(sent, rank, root, group, alone):
    op, reduce = [(dist.ReduceOp.SUM, torch.sum), (dist.ReduceOp.MAX, torch.amax)][root % 2]
    dist.all_reduce(own := sent[rank].clone(), op, group)
    return own, reduce(sent, 0)


def reduce(sent, rank, root, group, alone):
    dist.reduce(own := sent[rank].clone(), root, dist.ReduceOp.PRODUCT, group)
    return own, sent.prod(0) if rank == root else sent[rank]


def broadcast(sent, rank, root, group, alone):
    dist.broadcast(own := sent[rank].clone(), root, group, async_op=True).wait()
    return own, sent[root]


def all_gather(sent, rank, root, group, alone):
    dist.all_gather(parts := list(torch.zeros_like(sent)), sent[rank], group)
    return torch.stack(parts), sent


def all_gather_into_tensor(sent, rank, root, group, alone):
    dist.all_gather_into_tensor(whole := torch.zeros_like(sent).flatten(0, 1), sent[rank], group)
    return whole, sent.flatten(0, 1)


def reduce_scatter(sent, rank, root, group, alone):
    part = torch.zeros_like(sent[0, 0])
    dist.reduce_scatter_tensor(part, sent[rank].flatten(), group=group)
    return part, sent.sum(0)[rank]


def scatter(sent, rank, root, group, alone):
    part = torch.zeros_like(sent[0, 0])
    dist.scatter(part, list(sent[rank]) if rank == root else None, root, group)
    return part, None if alone and rank != root else sent[root, rank]


def all_to_all(sent, rank, root, group, alone):
    dist.all_to_all_single(column := torch.zeros_like(sent[0]), sent[rank], group=group)
    return column, sent[:, rank]


def all_to_all_with_splits(sent, rank, root, group, alone):
    sizes = [min((peer + root) % RANKS, sent.shape[-1]) for peer in range(RANKS)]
    own = torch.cat([sent[rank, peer, :size] for peer, size in enumerate(sizes)])
    received = own.new_zeros(RANKS * sizes[rank])
    dist.all_to_all_single(received, own, [sizes[rank]] * RANKS, sizes, group)
    return received, sent[:, rank, : sizes[rank]].flatten()


def ring(sent, rank, root, group, alone):
    received, before = torch.zeros_like(sent[0]), (rank - 1) % RANKS
    receive = dist.P2POp(dist.irecv, received, before, group)
    send = dist.P2POp(dist.isend, sent[rank], (rank + 1) % RANKS, group)
    for work in dist.batch_isend_irecv([receive, send]):
        work.wait()
    return received, None if alone else sent[before]


def objects(sent, rank, root, group, alone):
    dist.all_gather_object(gathered := [None] * RANKS, sent[rank].tolist(), group)
    dist.barrier(group)
    return torch.tensor(gathered), sent


COLLECTIVES = [
    *(all_reduce, reduce, broadcast, all_gather, all_gather_into_tensor, reduce_scatter, scatter),
    *(all_to_all, all_to_all_with_splits, ring, objects),
]


def run_sequence(seed, rank, places, alone=False):
    """`places` are the groups to choose from, each with its tensors' device."""
    choices, numbers = random.Random(seed), torch.Generator().manual_seed(seed)
    for _ in range(CALLS):
        collective, (group, device) = choices.choice(COLLECTIVES), choices.choice(places)
        sent = torch.randint(1, 9, (RANKS, RANKS, choices.randint(1, 5)), generator=numbers)
        sent = sent.to(choices.choice([torch.long, torch.float]))
        if alone:
            sent = sent[rank].repeat(RANKS, 1, 1)
        got, right = collective(sent.to(device), rank, choices.randrange(RANKS), group, alone)
        case = collective.__name__, dist.get_backend(group), device
        if right is None:
            assert not got.any(), case
        else:
            assert (got.tolist() if alone else read(got)) == right.tolist(), case


@pytest.mark.parametrize("seed", [0, 1])
def test_on_several_ranks(seed):
    def run(rank):
        run_sequence(seed, rank, [(None, "cuda"), (dist.new_group(), "cuda")])

    on_ranks(RANKS, run, eager=True)


def test_on_one_rank():
    for seed in range(6):
        with simulator.one_rank(RANKS, rank := seed % RANKS):
            gloo = dist.new_group(backend="gloo")
            places = [(None, "cuda"), (dist.new_group(), "cuda"), (gloo, "cpu"), (gloo, "cuda")]
            run_sequence(seed, rank, places, alone=True)
