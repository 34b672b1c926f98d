"""A mixture of experts trains on 64 cards, each with one expert, and one process plays the first.

The model has about the shape of OLMoE-1B-7B. FSDP2 shards all but its experts. There are two
faults, and each shows only at a step that a short trial run seldom reaches:

- Nothing bounds the tokens that an expert takes, so a router that favours it fills its card.
- The checkpoint gathers the whole model on the card before it is written.
"""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed._functional_collectives import all_to_all_single_autograd as exchange
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Shard, empty, init_device_mesh
from torch.nn import functional as F

from pytest_gpumem import simulator

LAYERS, WIDTH, HEADS, WORDS, TOKENS = 16, 2048, 16, 50304, 2048
EXPERTS, CHOSEN, EXPERT_WIDTH = 64, 8, 1024

FAULTY = [pytest.mark.xfail(strict=True), pytest.mark.gpumem(baseline=False)]
each_version = pytest.mark.parametrize("version", [pytest.param("faulty", marks=FAULTY), "mended"])
pytestmark = pytest.mark.gpumem(model="olmoe-1b-7b", world_size=EXPERTS, rank=0)


class Experts(nn.Module):
    def __init__(self, mesh):
        super().__init__()
        one_each = {"device_mesh": mesh, "placements": [Shard(0)]}
        self.up = nn.Parameter(empty(EXPERTS, WIDTH, 2 * EXPERT_WIDTH, **one_each))
        self.down = nn.Parameter(empty(EXPERTS, EXPERT_WIDTH, WIDTH, **one_each))

    def forward(self, tokens, sending):
        dist.all_to_all_single(receiving := torch.empty_like(sending), sending)
        receiving, sending = receiving.tolist(), sending.tolist()
        mine = exchange(tokens, receiving, sending, dist.group.WORLD)
        up, down = (weight.to_local()[0].to(tokens.dtype) for weight in (self.up, self.down))
        gate, value = (mine @ up).chunk(2, dim=-1)
        return exchange((F.silu(gate) * value) @ down, sending, receiving, dist.group.WORLD)


class Layer(nn.Module):
    def __init__(self, mesh):
        super().__init__()
        self.attend = nn.Linear(WIDTH, 3 * WIDTH, bias=False, device="meta")
        self.mix = nn.Linear(WIDTH, WIDTH, bias=False, device="meta")
        self.router = nn.Linear(WIDTH, EXPERTS, bias=False, device="meta")
        self.experts = Experts(mesh)

    def forward(self, x, capacity):
        heads = self.attend(F.rms_norm(x, [WIDTH])).view(1, TOKENS, 3, HEADS, -1)
        seen = F.scaled_dot_product_attention(*heads.permute(2, 0, 3, 1, 4), is_causal=True)
        x = x + self.mix(seen.transpose(1, 2).reshape(TOKENS, WIDTH))

        normed = F.rms_norm(x, [WIDTH])
        shares, chosen = self.router(normed).softmax(dim=-1).topk(CHOSEN)
        experts, routes = chosen.flatten().sort(stable=True)
        counts = experts.bincount(minlength=EXPERTS)
        place_in_queue = (
            torch.arange(len(routes), device="cuda") - (counts.cumsum(0) - counts)[experts]
        )
        routes = routes[place_in_queue < capacity]
        results = self.experts(normed[routes // CHOSEN], counts.clamp(max=capacity))
        return x.index_add(0, routes // CHOSEN, results * shares.flatten()[routes, None])


class Model(nn.Module):
    def __init__(self, mesh):
        super().__init__()
        self.embed = nn.Embedding(WORDS, WIDTH, device="meta")
        self.layers = nn.ModuleList(Layer(mesh) for _ in range(LAYERS))
        self.predict = nn.Linear(WIDTH, WORDS, bias=False, device="meta")

    def forward(self, words, capacity):
        x = self.embed(words)
        for layer in self.layers:
            x = layer(x, capacity)
        return F.cross_entropy(self.predict(x).float(), words)


class Job:
    def __init__(self):
        mesh = init_device_mesh("cuda", (EXPERTS,))
        self.model = model = Model(mesh)
        experts = {weight for layer in model.layers for weight in layer.experts.parameters()}
        precision = MixedPrecisionPolicy(param_dtype=torch.bfloat16)
        for module in (model.embed, *model.layers, model.predict, model):
            fully_shard(module, mesh=mesh, mp_policy=precision, ignored_params=experts)
        model.to_empty(device="cuda")
        self.optimizer = torch.optim.AdamW(model.parameters(), fused=True)

    def step(self, capacity=2 * TOKENS * CHOSEN // EXPERTS):
        """Each rank sends an expert at most `capacity` tokens: by default, twice an even share."""
        self.model(torch.ones(TOKENS, dtype=torch.long, device="cuda"), capacity).backward()
        self.optimizer.step()
        self.optimizer.zero_grad()


@each_version
def test_a_step_fits_however_tokens_are_routed(gpumem, version):
    job = Job()
    limits = {"capacity": TOKENS} if version == "faulty" else {}
    for routing in ("even", "skewed"):
        with gpumem.phase(routing, max_total="12 GiB"), simulator.routing(routing):
            job.step(**limits)


@each_version
def test_a_checkpoint_needs_no_room(gpumem, version, tmp_path):
    job = Job()
    job.step()
    with gpumem.phase("save", max_peak="64 MiB"):
        if version == "faulty":
            whole = get_model_state_dict(job.model, options=StateDictOptions(full_state_dict=True))
            with torch.serialization.skip_data():  # spares this example's disk 26 GiB
                torch.save(whole, tmp_path / "model.pt")
            return
        dcp.save(job.model.state_dict(), checkpoint_id=tmp_path)
    with gpumem.phase("load", max_peak="64 MiB"):
        dcp.load(job.model.state_dict(), checkpoint_id=tmp_path)
