"""Peak memory, step time and first losses of LoRA and offloading on the CPU, beside PEFT.

    python benches/large.py target/release/ckpt-train lora SMOLLM2_1.7B_FOLDER TEXT_FILE
    python benches/large.py target/release/ckpt-train full SMOLLM2_135M_FOLDER TEXT_FILE

Needs Linux, GNU time and a machine that is doing nothing else; `lora` also needs PyTorch, Transformers, PEFT and
bitsandbytes. Every run takes the same batches. The first step of each is not timed: ours is the warm-up.
Exits 1 if a target is missed.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import threading
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

CONFIGS = Path(__file__).resolve().parent.parent / "configs"
LENGTH, RATE = 256, 2e-4
PEERS = ["plain", "checkpointing", "nf4"]


@dataclass
class Result:
    first_loss: float
    peak_mib: float
    seconds: float


def peer(folder: str, text: str, steps: int, way: str) -> None:
    """Trains adapters with PEFT in f32, and prints a report like ours. In nf4 it only takes the first loss."""
    import torch
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

    count = (steps + 1) * LENGTH
    ids = torch.tensor(AutoTokenizer.from_pretrained(folder)(Path(text).read_text()[: 10 * count]).input_ids)
    settings: dict[str, Any] = {"dtype": torch.float32}
    if way == "nf4":
        quantised: Any = BitsAndBytesConfig
        settings["quantization_config"] = quantised(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.float32
        )
    network: Any = AutoModelForCausalLM.from_pretrained(folder, **settings)
    if way == "checkpointing":
        network.gradient_checkpointing_enable({"use_reentrant": False})
    network = get_peft_model(network, LoraConfig(r=8, lora_alpha=16, target_modules="all-linear"))
    network.train()
    optimizer = torch.optim.AdamW([weight for weight in network.parameters() if weight.requires_grad], lr=RATE)
    losses, seconds = [], []
    for x, y in zip(ids[:count].reshape(-1, 1, LENGTH), ids[1 : count + 1].reshape(-1, LENGTH), strict=True):
        started = time.perf_counter()
        with torch.set_grad_enabled(way != "nf4"):
            loss = torch.nn.functional.cross_entropy(network(x, use_cache=False).logits[0], y)
        losses.append(loss.item())
        if way == "nf4":
            break
        torch.autograd.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
        seconds.append(time.perf_counter() - started)
    print(json.dumps({"losses": losses, "step_seconds": seconds[1:] or [float("nan")]}))


def keep_evicting(folder: str, done: threading.Event) -> None:
    """Drops the weights from the page cache again and again, so that every pass reads them from the disk."""
    files = [os.open(path, os.O_RDONLY) for path in Path(folder).glob("*.safetensors")]
    while not done.wait(0.5):
        for file in files:
            os.posix_fadvise(file, 0, 0, os.POSIX_FADV_DONTNEED)


def measure(name: str, command: list[str]) -> Result:
    """Runs a command, and prints its row."""
    done = subprocess.run(["/usr/bin/time", "-f", "%M", *command], capture_output=True, text=True, check=False)
    if done.returncode != 0:
        sys.exit(f"{' '.join(command)} failed:\n{done.stderr}")
    report = json.loads(done.stdout)
    peak = int(done.stderr.split()[-1]) / 1024
    result = Result(report["losses"][0], peak, statistics.median(report["step_seconds"]))
    predicted = f"{report['predicted_peak_bytes'] / 2**20:,.0f}" if "plan" in report else ""
    print(f"| {name} | {result.first_loss:.4f} | {peak:,.0f} | {predicted} | {result.seconds:.1f} |", flush=True)
    return result


def ours(given: argparse.Namespace, config: str, flags: str, note: str = "") -> Result:
    settings = [f"model.weights={given.model}", f"data.train={given.text}", f"train.steps={given.steps}"]
    settings += ["data.shuffle=false", "checkpoint.save=false"]
    command = [given.binary, str(CONFIGS / config), "--json", "--device", "cpu"]
    return measure(f"`{flags}`{note}", [*command, *(f"--set={setting}" for setting in settings), *flags.split()])


def lora(given: argparse.Namespace) -> dict[str, bool]:
    def theirs(way: str) -> Result:
        return measure(f"PEFT, {way}", [sys.executable, *sys.argv, f"--be={way}"])

    config = "smollm2-lora.toml"
    plain = theirs("plain")
    resident = ours(given, config, "--budget 4GiB --set plan.offload=false")
    streamed = ours(given, config, "--budget 400MiB")
    checkpointing = theirs("checkpointing")
    four_bits = ours(given, config, "--budget 1.5GiB --set plan.offload=false --set model.quantize=nf4")
    bitsandbytes = theirs("nf4")
    done = threading.Event()
    threading.Thread(target=keep_evicting, args=(given.model, done), daemon=True).start()
    ours(given, config, "--budget 400MiB", ", with the file evicted from the page cache")
    done.set()
    return {
        "400 MiB": streamed.peak_mib <= 400 and abs(streamed.first_loss - plain.first_loss) < 1e-3,
        "400 MiB, no slower than PEFT with checkpointing": streamed.seconds <= checkpointing.seconds,
        "4 GiB, no slower than PEFT": resident.peak_mib <= 4096 and resident.seconds <= plain.seconds,
        "nf4 in 1.5 GiB": four_bits.peak_mib <= 1536 and four_bits.first_loss <= bitsandbytes.first_loss + 0.03,
    }


def full(given: argparse.Namespace) -> dict[str, bool]:
    clipped = "--mode auto --set optimizer.clip_norm=1"
    resident = ours(given, "smollm2.toml", f"{clipped} --budget 2.25GiB")
    offloaded = ours(given, "smollm2.toml", f"{clipped} --budget 512MiB --set plan.offload_dir={given.scratch}")
    return {"512 MiB, in 1.3 times the time": offloaded.peak_mib <= 512 and offloaded.seconds <= 1.3 * resident.seconds}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Fine-tune with LoRA or offloading on the CPU.")
    parser.add_argument("binary")
    parser.add_argument("workload", choices=["lora", "full"])
    parser.add_argument("model")
    parser.add_argument("text")
    parser.add_argument("--steps", type=int, default=2)
    parser.add_argument("--scratch", default="scratch", help="a folder on a disk")
    parser.add_argument("--be", choices=PEERS, help="be one of the runs of PEFT")
    arguments = parser.parse_args()
    if arguments.be:
        peer(arguments.model, arguments.text, arguments.steps, arguments.be)
        sys.exit()
    print("| Run | First loss | Peak, MiB | Predicted | s/step |\n|---|--:|--:|--:|--:|")
    targets = lora(arguments) if arguments.workload == "lora" else full(arguments)
    missed = [target for target, is_met in targets.items() if not is_met]
    sys.exit(f"missed: {'; '.join(missed)}" if missed else None)
