"""Writes layers.json: what PyTorch, in f64, makes of the parity tests' cases.

PYTHONPATH=benches python tests/pytorch/layers.py
"""

import json
from pathlib import Path
from typing import Any

import numpy as np
import torch
from expected import Record, gradient, ids, noise, ragged
from torch import Tensor, nn
from torch.nn import functional as F


def learned(**shapes: tuple[int, ...]) -> nn.Module:
    return nn.ParameterDict({name: nn.Parameter(torch.zeros(shape)) for name, shape in shapes.items()})


def encoder() -> Record:
    def loss(m: Any) -> Tensor:
        pixels = (ids("pixels", 256, 3, 8, 12, 3).double() / 255 - torch.tensor([0.5, 0.25, 0.75])) / 0.5
        patches = m.patches(pixels.permute(0, 3, 1, 2)).flatten(2).transpose(1, 2)
        x = torch.cat([m.free.token.expand(3, 1, 10), patches], 1) + m.free.positions[:7]
        x = x + m.down(F.gelu(m.up(m.norm(x))))
        return F.cross_entropy(m.head(x[:, 0] + x[:, 4]), ids("labels", 4, 3))

    layers = {
        "patches": nn.Conv2d(3, 10, 4, 4),
        "free": learned(token=(1, 1, 10), positions=(9, 10)),
        "norm": nn.LayerNorm(10, 1e-3),
        "up": nn.Linear(10, 12),
        "down": nn.Linear(12, 10),
        "head": nn.Linear(10, 4),
    }
    return gradient(layers, loss)


def elementwise() -> Record:
    def loss(m: Any) -> Tensor:
        x = m.first(noise("x", 2, 3, 4, 5) * 3)
        x = F.gelu(x, approximate="tanh") * m.free.gains + F.silu(x) * x.sigmoid() + m.free.shifts
        x = x.permute(2, 0, 3, 1)
        x = torch.cat([x[:, :, 1:4], x * x[:, :1]], 2)
        return F.cross_entropy(x.reshape(-1, 3), ids("labels", 3, 72), reduction="sum") / 72

    return gradient({"first": nn.Linear(5, 6), "free": learned(gains=(3, 1, 6), shifts=(2, 1, 4, 1))}, loss)


def unet() -> Record:
    def loss(m: Any) -> Tensor:
        top = F.silu(m.norm(m.first(noise("x", 2, 6, 4, 3).permute(0, 3, 1, 2))))
        low = m.down(top)
        smooth = F.interpolate(low, scale_factor=2, mode="bilinear")
        y = m.last(torch.cat([smooth, top], 1)).permute(0, 2, 3, 1)
        blocks, blend = (F.interpolate(low, scale_factor=3, mode=mode) for mode in ("nearest", "bilinear"))
        return F.mse_loss(y, noise("y", 2, 6, 4, 1)) + F.mse_loss(blocks, blend, reduction="sum") / 48

    layers = {
        "first": nn.Conv2d(3, 6, 3, padding=1),
        "norm": nn.GroupNorm(2, 6, 1e-3),
        "down": nn.Conv2d(6, 2, 3, 2, 1),
        "last": nn.Conv2d(8, 1, 1),
    }
    return gradient(layers, loss)


def distances() -> Record:
    def loss(m: Any) -> Tensor:
        x = noise("x", 7, 5) * 4
        first, second = m.first(x), m.second(x)
        absolute = F.l1_loss(first, noise("y", 7, 3)) + F.l1_loss(first, second)
        binary = F.binary_cross_entropy_with_logits
        return absolute + binary(first, ids("labels", 2, 7, 3).double()) + binary(first, second.sigmoid())

    return gradient({"first": nn.Linear(5, 3), "second": nn.Linear(5, 3)}, loss)


def weighted() -> Record:
    def loss(m: Any) -> Tensor:
        logits, labels = m.head(noise("x", 9, 5) * 3), ids("labels", 4, 9)
        weight = torch.tensor([0.5, 2.0, 0.0, 1.25]).double()
        options: list[dict[str, Any]] = [
            {"weight": weight},
            {"label_smoothing": 0.1},
            {"weight": weight, "label_smoothing": 0.2, "ignore_index": 1},
        ]
        return torch.stack([F.cross_entropy(logits, labels, reduction="sum", **each) for each in options]).sum() / 9

    return gradient({"head": nn.Linear(5, 4)}, loss)


def split_mix(z: int) -> int:
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        z = (z ^ (z >> shift)) * factor % 2**64
    return z ^ (z >> 31)


def random_bits(key: int, index: int) -> int:
    return split_mix((key + (index + 1) * 0x9E3779B97F4A7C15) % 2**64)


def kept_weights(rate: float, examples: int, heads: int, steps: int, length: int) -> Tensor:
    """The mask of the first dropout in the first block of the first step, with a seed of zero."""
    key = split_mix(0)
    for index in (*b"dropout", 0, 0, 1):
        key = split_mix(random_bits(key, index))
    seeds = np.array([random_bits(key, query) % 2**32 for query in range(examples * steps * heads)], np.uint32)
    bits = seeds[:, None] ^ (np.arange(length, dtype=np.uint32) * np.uint32(0x9E3779B9))
    bits = (bits ^ (bits >> 16)) * np.uint32(0x85EBCA6B)
    bits = (bits ^ (bits >> 13)) * np.uint32(0xC2B2AE35)
    kept = torch.from_numpy((bits ^ (bits >> 16)) >= rate * 2**32)
    return kept.reshape(examples, steps, heads, length).transpose(1, 2)


def attention(seen: Tensor, scale: float | None = None, dropout: float = 0.0) -> Record:
    """Four query heads and two key heads of 3. `seen` is `[examples, queries, keys]`."""
    examples, steps, length = seen.shape

    def loss(m: Any) -> Tensor:
        def heads(layer: nn.Module, name: str, count: int) -> Tensor:
            x: Tensor = layer(noise(name, examples, count, 5) * 2)
            return x.unflatten(2, (-1, 3)).transpose(1, 2)

        queries = heads(m.queries, "x", steps)
        keys = heads(m.key, "memory", length).repeat_interleave(2, 1)
        values = heads(m.value, "memory", length).repeat_interleave(2, 1)
        if dropout and m.training:
            weights = (queries @ keys.mT / 3**0.5).masked_fill(~seen[:, None], -torch.inf).softmax(3)
            mixed = weights * kept_weights(dropout, examples, 4, steps, length) / (1 - dropout) @ values
        else:
            mixed = F.scaled_dot_product_attention(queries, keys, values, seen[:, None], scale=scale)
        return F.cross_entropy(mixed.transpose(1, 2).reshape(-1, 12), ids("labels", 12, examples * steps))

    return gradient({"queries": nn.Linear(5, 12), "key": nn.Linear(5, 6, False), "value": nn.Linear(5, 6)}, loss)


def attentions() -> dict[str, Record]:
    present = (ragged("mask", 3, 29) != 0)[:, None]
    behind = torch.arange(29)[:, None] - torch.arange(29)
    segments = (torch.arange(29) // 8 + 1) * present[:, 0]
    together = (segments[:, :, None] == segments[:, None]) & present
    return {
        "padded attention": attention(present.expand(3, 29, 29), dropout=0.25),
        "cross attention": attention(present.expand(3, 40, 29), scale=0.3),
        "local attention": attention(present & (behind.abs() < 4)),
        "sliding attention": attention((present & (behind >= 0) & (behind < 12))[:, 4:]),
        "packed attention": attention(together & (behind >= 0)),
    }


if __name__ == "__main__":
    cases = {case.__name__: case() for case in (encoder, elementwise, unet, distances, weighted)} | attentions()
    lines = [f"{json.dumps(name)}:{json.dumps(case, separators=(',', ':'))}" for name, case in cases.items()]
    Path(__file__).with_suffix(".json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
