"""Time and peak memory of one epoch of DPO with LoRA on pairs of mixed lengths, beside TRL's DPOTrainer, on the CPU.

    python benches/dpo.py target/release/ckpt-train SMOLLM2_135M_INSTRUCT_FOLDER

Needs Linux, GNU time, TRL, PEFT and a machine that is doing nothing else. Every run trains the same adapters on the
same pairs. Our whole process counts, since it scores the reference before its steps, against TRL's steps alone.
Exits 1 unless ours takes 0.7 of the time of TRL's fastest run, in a tenth of that run's memory.
"""

import argparse
import json
import random
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from chat import SAMPLE, Result, measure, verdict
from peer_settings import has_bf16, lean_python, tuned_python

BATCH, LENGTH, RATE = 8, 512, 5e-5
# Its default, gradient checkpointing, saves memory and costs time.
PEERS: dict[str, dict[str, Any]] = {
    "checkpointing": {"gradient_checkpointing": True},
    "no checkpointing": {"gradient_checkpointing": False},
}


def write_pairs(path: Path, count: int) -> None:
    """Conversations of about 50 tokens to 450, most of them short. One answer is up to twice as long as the other."""
    turns = [turn for line in SAMPLE.read_text().splitlines() for turn in json.loads(line)["messages"]]
    words = " ".join(turn["content"] for turn in turns).split()
    chance = random.Random(0)

    def turn(role: str, length: float) -> list[dict[str, str]]:
        start = chance.randrange(len(words) - int(length))
        return [{"role": role, "content": " ".join(words[start : start + int(length)])}]

    with path.open("w") as file:
        for _ in range(count):
            length = 12 * 24 ** chance.random()
            answers = {key: turn("assistant", length * chance.uniform(1, 2) / 3) for key in ["chosen", "rejected"]}
            print(json.dumps({"prompt": turn("user", length / 3)} | answers), file=file)


def peer(model: str, rows: Path, way: str) -> None:
    """Trains in f32, or under autocast where that is faster, and prints a report like ours."""
    import torch
    from datasets import Dataset
    from peft import LoraConfig
    from trl import DPOConfig, DPOTrainer

    settings: dict[str, Any] = {
        "output_dir": str(rows.parent / "trl"),
        "model_init_kwargs": {"dtype": torch.float32},
        "per_device_train_batch_size": BATCH,
        "max_length": LENGTH,
        "learning_rate": RATE,
        "num_train_epochs": 1,
        "use_cpu": True,
        "bf16": has_bf16(),
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }
    trainer = DPOTrainer(
        model,
        args=DPOConfig(**settings | PEERS[way]),
        train_dataset=Dataset.from_list([json.loads(line) for line in rows.read_text().splitlines()]),
        peft_config=LoraConfig(r=8, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM"),
    )
    result = trainer.train()
    print(json.dumps({"losses": [result.training_loss], "step_seconds": [result.metrics["train_runtime"]]}))


def ours(given: argparse.Namespace, rows: Path) -> Result:
    config = rows.with_name("dpo.toml")
    config.write_text(f"""
        model.weights = {json.dumps(str(Path(given.model).resolve()))}
        lora = {{ rank = 8, alpha = 16 }}
        data = {{ kind = "preferences", train = "{rows.name}", batch_size = {BATCH}, max_length = {LENGTH} }}
        optimizer = {{ lr = {RATE}, warmup_steps = 0 }}
        train.epochs = 1
        checkpoint.save = false
    """)
    started = time.monotonic()
    command = [given.binary, str(config), "--json", "--device", "cpu", "--budget", given.budget]
    return Result(measure(f"`--budget {given.budget}`", command).peak_mib, time.monotonic() - started)


def main(given: argparse.Namespace) -> str | None:
    with tempfile.TemporaryDirectory() as folder:
        rows = Path(folder) / "rows.jsonl"
        write_pairs(rows, given.pairs)
        print("| Run | Mean loss | Peak, MiB | Steps, s | Whole, s |\n|---|--:|--:|--:|--:|")
        own = ours(given, rows)
        peers = []
        for way, settings in PEERS.items():
            python = lean_python() if settings["gradient_checkpointing"] else tuned_python()
            peers.append(measure(f"TRL, {way}", [*python, *sys.argv, f"--rows={rows}", f"--be={way}"]))
    return verdict(own, peers, most_time=0.7, most_memory=0.1)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="One epoch of DPO with LoRA, beside TRL.")
    parser.add_argument("binary")
    parser.add_argument("model")
    parser.add_argument("--pairs", type=int, default=48)
    parser.add_argument("--budget", default="512MiB")
    parser.add_argument("--be", choices=PEERS, help="be one of the runs of TRL")
    parser.add_argument("--rows", type=Path, help="the pairs for --be")
    arguments = parser.parse_args()
    if arguments.be:
        peer(arguments.model, arguments.rows, arguments.be)
        sys.exit()
    sys.exit(main(arguments))
