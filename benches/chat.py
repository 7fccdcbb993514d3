"""Time and peak memory of one epoch of LoRA on conversations of mixed lengths, beside TRL's SFTTrainer, on the CPU.

    python benches/chat.py target/release/ckpt-train SMOLLM2_135M_INSTRUCT_FOLDER

Needs Linux, GNU time, TRL, PEFT and a machine that is doing nothing else. Every run trains the same adapters on the
answers of the same conversations. "Steps" is the epoch's own time, and "whole" that of the process.
Exits 1 unless ours takes half the time of TRL's fastest run, in a fifth of that run's memory.
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from peer_settings import has_bf16, lean_python, tuned_python

SAMPLE = Path(__file__).resolve().parent.parent / "src/bin/ckpt-train/data/samples/sailor-train.jsonl"
BATCH, LENGTH, RATE = 8, 512, 2e-4
# TRL's ways to waste little on padding. Its default, gradient checkpointing, saves memory and costs time.
PEERS: dict[str, dict[str, Any]] = {
    "grouped by length": {"train_sampling_strategy": "group_by_length", "gradient_checkpointing": False},
    "padding-free": {"padding_free": True, "max_length": None, "gradient_checkpointing": False},
    "padding-free, checkpointing": {"padding_free": True, "max_length": None, "gradient_checkpointing": True},
}


@dataclass
class Result:
    peak_mib: float
    seconds: float


def write_conversations(path: Path, count: int) -> None:
    """From about 50 tokens to 450, most of them short."""
    turns = [turn for line in SAMPLE.read_text().splitlines() for turn in json.loads(line)["messages"]]
    words = " ".join(turn["content"] for turn in turns).split()
    chance = random.Random(0)

    def turn(role: str, length: int) -> list[dict[str, str]]:
        start = chance.randrange(len(words) - length)
        return [{"role": role, "content": " ".join(words[start : start + length])}]

    with path.open("w") as file:
        for _ in range(count):
            length = int(12 * 24 ** chance.random())
            row = {"prompt": turn("user", length // 3), "completion": turn("assistant", length - length // 3)}
            print(json.dumps(row), file=file)


def peer(model: str, rows: Path, way: str) -> None:
    """Trains in f32, or in bf16 where that is faster, and prints a report like ours."""
    import torch
    from datasets import Dataset
    from peft import LoraConfig
    from trl import SFTConfig, SFTTrainer

    settings: dict[str, Any] = {
        "output_dir": str(rows.parent / "trl"),
        "model_init_kwargs": {"dtype": torch.bfloat16 if has_bf16() else torch.float32},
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
    trainer = SFTTrainer(
        model,
        args=SFTConfig(**settings | PEERS[way]),
        train_dataset=Dataset.from_list([json.loads(line) for line in rows.read_text().splitlines()]),
        peft_config=LoraConfig(r=8, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM"),
    )
    result = trainer.train()
    print(json.dumps({"losses": [result.training_loss], "step_seconds": [result.metrics["train_runtime"]]}))


def measure(name: str, command: list[str]) -> Result:
    """Runs a command, and prints its row."""
    done = subprocess.run(["/usr/bin/time", "-f", "%e %M", *command], capture_output=True, text=True, check=False)
    if done.returncode != 0:
        sys.exit(f"{' '.join(command)} failed:\n{done.stderr}")
    report = json.loads(done.stdout.splitlines()[-1])
    whole, peak = map(float, done.stderr.split()[-2:])
    result = Result(peak / 1024, sum(report["step_seconds"]))
    loss = sum(report["losses"]) / len(report["losses"])
    print(f"| {name} | {loss:.3f} | {result.peak_mib:,.0f} | {result.seconds:.1f} | {whole:.1f} |", flush=True)
    return result


def verdict(own: Result, peers: list[Result], most_time: float, most_memory: float) -> str | None:
    """Holds our run to shares of the time and the memory of TRL's fastest."""
    fastest = min(peers, key=lambda result: result.seconds)
    time, memory = own.seconds / fastest.seconds, own.peak_mib / fastest.peak_mib
    print(f"\nBeside TRL's fastest: {time:.2f} of the time, in {memory:.2f} of the memory")
    return None if time <= most_time and memory <= most_memory else "missed"


def ours(given: argparse.Namespace, rows: Path, budget: str) -> Result:
    config = rows.with_name("chat.toml")
    config.write_bytes(subprocess.run([given.binary, "init", "chat"], capture_output=True, check=True).stdout)
    settings = [f"model.weights={given.model}", f"data.train={rows}", f"data.batch_size={BATCH}"]
    settings += [f"data.max_length={LENGTH}", f"optimizer.lr={RATE}", "optimizer.schedule=linear"]
    settings += ["optimizer.warmup_steps=0", "train.epochs=1", "checkpoint.save=false"]
    command = [given.binary, str(config), "--json", "--device", "cpu", "--budget", budget]
    return measure(f"`--budget {budget}`", [*command, *(f"--set={setting}" for setting in settings)])


def main(given: argparse.Namespace) -> str | None:
    with tempfile.TemporaryDirectory() as folder:
        rows = Path(folder) / "rows.jsonl"
        write_conversations(rows, given.conversations)
        print("| Run | Mean loss | Peak, MiB | Steps, s | Whole, s |\n|---|--:|--:|--:|--:|")
        own = ours(given, rows, given.budget)
        peers = []
        for way, settings in PEERS.items():
            python = lean_python() if settings["gradient_checkpointing"] else tuned_python()
            peers.append(measure(f"TRL, {way}", [*python, *sys.argv, f"--rows={rows}", f"--be={way}"]))
    return verdict(own, peers, most_time=0.5, most_memory=0.2)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="One epoch of LoRA on conversations, beside TRL.")
    parser.add_argument("binary")
    parser.add_argument("model")
    parser.add_argument("--conversations", type=int, default=64)
    parser.add_argument("--budget", default="512MiB")
    parser.add_argument("--be", choices=PEERS, help="be one of the runs of TRL")
    parser.add_argument("--rows", type=Path, help="the conversations for --be")
    arguments = parser.parse_args()
    if arguments.be:
        peer(arguments.model, arguments.rows, arguments.be)
        sys.exit()
    sys.exit(main(arguments))
