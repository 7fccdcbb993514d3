"""Writes expected.json: what PyTorch, in f64, makes of the parity tests' cases.

    PYTHONPATH=benches python tests/pytorch/expected.py

Weights and batches come from `noise`, which the Rust side repeats, so no tensor is stored. A tensor's
change is recorded as its norm and its projections on a few noise vectors.
"""

import json
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torchvision
from peer import Seq2Seq, loss_of
from torch import Tensor, nn
from torch.nn import functional as F

PROJECTIONS = 3
Record = dict[str, Any]


def noise(name: str, *dims: int) -> Tensor:
    """Uniform in [-1, 1), in steps that f32 holds exactly."""
    bits = np.arange(int(np.prod(dims)), dtype=np.uint32) + np.uint32(zlib.crc32(name.encode()))
    for _ in range(2):
        bits = (bits ^ (bits >> 16)) * np.uint32(0x45D9F3B)
    return torch.from_numpy(((bits ^ (bits >> 16)) >> 16) / 32768.0 - 1.0).reshape(dims)


def ids(name: str, bound: int, *dims: int) -> Tensor:
    return ((noise(name, *dims) + 1) / 2 * bound).long()


def ragged(name: str, rows: int, length: int) -> Tensor:
    lengths = 1 + ids(f"{name}.lengths", length, rows, 1)
    return (2 + ids(name, 21, rows, length)) * (torch.arange(length) < lengths)


def fill(model: nn.Module) -> dict[str, Tensor]:
    """Gives every tensor its first values, and returns a copy of them."""
    for name, tensor in model.double().state_dict().items():
        if tensor.dim() > 1:
            tensor.copy_((noise(name, *tensor.shape) * (3 / tensor[0].numel()) ** 0.5).float())
        elif tensor.dim() == 1:
            tensor.copy_(noise(name, *tensor.shape) / 4 + name.endswith((".weight", "_var")))
    return {name: tensor.clone() for name, tensor in model.state_dict().items()}


def train(
    model: nn.Module,
    losses: list[Callable[[], Tensor]],
    make: Callable[..., torch.optim.Optimizer],
    clip: float | None = None,
) -> Record:
    """A step on each loss, with cosine decay if there is clipping; then the first loss in evaluation."""
    before, optimizer, values = fill(model), make(model.parameters()), []
    decay = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, len(losses))
    for compute in losses:
        optimizer.zero_grad()
        loss = compute()
        torch.autograd.backward(loss)
        if clip:
            nn.utils.clip_grad_norm_(model.parameters(), clip)
        optimizer.step()
        if clip:
            decay.step()
        values.append(loss.item())
    changes = {}
    for name, tensor in model.state_dict().items():
        change = (tensor - before[name]).double().flatten()
        figures = [change.norm(), *(change @ noise(f"{name}.{i}", len(change)) for i in range(PROJECTIONS))]
        changes[name] = [list(tensor.shape), [float(f"{figure:.7g}") for figure in figures]]
    model.eval()
    return {"losses": values, "validation": losses[0]().item(), "changes": changes}


def gradient(layers: dict[str, nn.Module], loss: Callable[[Any], Tensor]) -> Record:
    """One plain step at a rate of one, so each change is a gradient."""
    model = nn.ModuleDict(layers)
    return train(model, [lambda: loss(model)], lambda parameters: torch.optim.SGD(parameters, lr=1.0))


def dense() -> Record:
    def loss(m: Any) -> Tensor:
        x = m.table(ids("ids", 7, 4, 5))
        hidden = m.first(x).tanh() + m.second(x).relu()
        tied = F.linear(hidden.reshape(20, 6), m.table.weight)
        return F.cross_entropy(tied, ids("targets", 7, 20), ignore_index=0)

    return gradient({"table": nn.Embedding(7, 6, 0), "first": nn.Linear(6, 6), "second": nn.Linear(6, 6)}, loss)


def image() -> Record:
    def loss(m: Any) -> Tensor:
        pixels = ids("pixels", 256, 3, 29, 38, 3).double() / 255
        x = ((pixels - torch.tensor([0.5, 0.25, 0.75])) / torch.tensor([0.5, 0.25, 1.0])).permute(0, 3, 1, 2)
        x = F.max_pool2d(m.n0(m.c0(x)).relu(), 3, 2, 1)
        x = (m.n2(m.c2(m.n1(m.c1(x)).relu())) + m.n3(m.c3(x))).relu()
        return F.cross_entropy(m.head(F.max_pool2d(x, 2, 1).mean((2, 3))), ids("labels", 4, 3))

    shapes = [(3, 5, 7, 2, 3), (5, 6, 3, 2, 1), (6, 7, 3, 1, 1), (5, 7, 1, 2, 0)]
    layers: dict[str, nn.Module] = {"head": nn.Linear(7, 4)}
    for i, shape in enumerate(shapes):
        layers |= {f"c{i}": nn.Conv2d(*shape, bias=False), f"n{i}": nn.BatchNorm2d(shape[1])}
    return gradient(layers, loss)


def recurrent() -> Record:
    def loss(m: Any) -> Tensor:
        source = ragged("source", 4, 5).T
        state, states = torch.zeros(4, 6).double(), []
        for step in source:
            state = torch.where(step[:, None] != 0, m.cell(m.table(step), state), state)
            states.append(state)
        memory = torch.stack(states)
        energy = m.score((memory + state).tanh()).masked_fill(source[..., None] == 0, -torch.inf)
        context = (energy.softmax(0) * memory).sum(0)
        rows = torch.cat([torch.cat([context, state], 1), torch.cat([memory[1], memory[2]], 1)])
        return F.cross_entropy(m.head(rows), ids("labels", 3, 8))

    layers = {"table": nn.Embedding(23, 4), "cell": nn.GRUCell(4, 6), "score": nn.Linear(6, 1)}
    return gradient({**layers, "head": nn.Linear(12, 3)}, loss)


def whole(model: nn.Module, inputs: Tensor, targets: Tensor, steps: int, **options: Any) -> Record:
    batches = zip(inputs.chunk(steps), targets.chunk(steps), strict=True)

    def bound(x: Tensor, y: Tensor) -> Callable[[], Tensor]:
        return lambda: loss_of(model, x, y)

    return train(model, [bound(x, y) for x, y in batches], **options)


def cases() -> dict[str, Record]:
    records = {"dense": dense(), "image": image(), "recurrent": recurrent()}
    for kind in ("resnet18", "resnet34", "resnet50"):
        network = getattr(torchvision.models, kind)(num_classes=5)
        records[kind] = whole(
            network,
            noise("images", 6, 3, 45, 67),
            ids("labels", 5, 6),
            1,
            make=lambda p: torch.optim.SGD(p, lr=0.01, momentum=0.9, weight_decay=0.01),
        )
    optimizers: dict[str, Callable[..., torch.optim.Optimizer]] = {
        "sgd": lambda p: torch.optim.SGD(p, lr=0.5, momentum=0.9, weight_decay=0.01),
        "rmsprop": lambda p: torch.optim.RMSprop(p, momentum=0.5, weight_decay=0.01),
        "adam": lambda p: torch.optim.Adam(p, lr=0.01, weight_decay=0.01),
        "adamw": lambda p: torch.optim.AdamW(p, lr=0.01),
    }
    for name, make in optimizers.items():
        source, target = ragged("source", 12, 11), ragged("target", 12, 9)
        records[name] = whole(Seq2Seq(23, 6, 10, 7), source, target, 4, make=make, clip=0.3)
    return records


if __name__ == "__main__":
    lines = [f"{json.dumps(name)}:{json.dumps(case, separators=(',', ':'))}" for name, case in cases().items()]
    Path(__file__).with_suffix(".json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
