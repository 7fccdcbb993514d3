"""Writes language.json: what Transformers and PyTorch, in f64, make of the parity tests' cases.

PYTHONPATH=benches python tests/pytorch/language.py
"""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from expected import Record, gradient, ids, ragged, train
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import AutoConfig, AutoModelForCausalLM

HERE = Path(__file__).parent


def transformer(name: str, rows: int, length: int) -> Record:
    """One plain step at a rate of one, so each change is a gradient."""
    network: Any = AutoModelForCausalLM.from_config(
        AutoConfig.for_model(**json.loads((HERE / f"{name}.json").read_text()))
    )
    tied = network.config.tie_word_embeddings

    def loss(_: Any) -> Tensor:
        logits = network(ids("inputs", 23, rows, length)).logits
        return F.cross_entropy(logits.flatten(0, 1), ids("targets", 23, rows * length))

    return gradient({"model": network.model} | ({} if tied else {"lm_head": network.lm_head}), loss)


def masked_lstm() -> Record:
    def loss(m: Any) -> Tensor:
        state = cell = torch.zeros(4, 6).double()
        for step in ragged("source", 4, 5).T:
            new_state, new_cell = m.cell(m.table(step), (state, cell))
            live = step[:, None] != 0
            state, cell = torch.where(live, new_state, state), torch.where(live, new_cell, cell)
        return F.cross_entropy(m.head(torch.cat([state, cell], 1)), ids("labels", 3, 4))

    return gradient({"table": nn.Embedding(23, 4), "cell": nn.LSTMCell(4, 6), "head": nn.Linear(12, 3)}, loss)


def char_rnn(kind: type[nn.LSTM] | type[nn.GRU]) -> Record:
    """An epoch of 3 streams of 14 characters, 5 at a time, with the state carried."""
    layers = {"embedding": nn.Embedding(7, 4), "rnn": kind(4, 6, 2, batch_first=True), "output": nn.Linear(6, 7)}
    model: Any = nn.ModuleDict(layers)
    text = ids("text", 7, 43)
    inputs, targets = text[:-1].reshape(3, 14), text[1:].reshape(3, 14)
    carried: list[Any] = [None]

    def window(start: int, end: int) -> Callable[[], Tensor]:
        def loss() -> Tensor:
            outputs, state = model.rnn(model.embedding(inputs[:, start:end]), carried[0] if start else None)
            carried[0] = state.detach() if kind is nn.GRU else tuple(part.detach() for part in state)
            return F.cross_entropy(model.output(outputs).flatten(0, 1), targets[:, start:end].flatten())

        return loss

    record = train(model, [window(start, start + 5) for start in (0, 5, 10)], lambda p: torch.optim.SGD(p, lr=1.0))
    return record | {"validation": window(0, 14)().item()}


if __name__ == "__main__":
    cases = {
        "llama": transformer("llama", 2, 301),
        "qwen2": transformer("qwen2", 3, 11),
        "masked lstm": masked_lstm(),
        "lstm": char_rnn(nn.LSTM),
        "gru": char_rnn(nn.GRU),
    }
    lines = [f"{json.dumps(name)}:{json.dumps(case, separators=(',', ':'))}" for name, case in cases.items()]
    (HERE / "language.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
