"""Step time against peak memory on the CPU: ckpt-train along its budgets, beside PyTorch and stock Candle.

    python benches/curve.py [WORKLOAD...]

Builds what it runs, prints a table, and draws the reference workloads in docs/curve.png. Needs PyTorch,
torchvision, matplotlib, GNU time, 20 GiB of memory for stock Candle, and a machine that is doing nothing
else. Exits 1 if a target is missed.
"""

import argparse
import json
import statistics
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path

from matplotlib.figure import Figure

ROOT = Path(__file__).resolve().parent.parent
BASELINE, AMP, LEAST = "--mode baseline", "--mode amp", "--budget min"
STOCK = "stock Candle"
# The most that `amp` may take over `baseline`, and that a predicted time ratio may be off.
AMP_TARGET, PREDICTION_TARGET = 1.15, 0.15
CONFIG_KEYS = {"batch": "data.batch_size", "length": "data.max_length"}
SMALL = {"batch": 32, "vocab": 8000, "embedding": 256, "hidden": 512, "attention": 256}


@dataclass
class Workload:
    kind: str
    # Our flags, each with the most that it may take of PyTorch's time, if there is a target.
    runs: dict[str, float | None]
    # None at the reference sizes, which stock Candle and PyTorch's leaner forms run too.
    sizes: dict[str, int] = field(default_factory=dict)


WORKLOADS = {
    "resnet18": Workload(
        "resnet18",
        {
            BASELINE: 0.9,
            AMP: None,
            "--mode checkpoint --budget 1GiB": 1.25,
            "--budget 1GiB": None,
            "--budget 512MiB": 1.25,
            LEAST: None,
        },
    ),
    "seq2seq": Workload(
        "seq2seq",
        {BASELINE: 0.9, AMP: None, "--budget 1.5GiB": None, "--budget 1.25GiB": 1.25, LEAST: None},
    ),
    "resnet18, batch 13": Workload("resnet18", {BASELINE: 0.9, LEAST: None}, {"batch": 13}),
    "resnet50, batch 32": Workload("resnet50", {BASELINE: 0.9, LEAST: None}, {"batch": 32}),
    "small seq2seq, length 15": Workload("seq2seq", {BASELINE: 0.9, LEAST: None}, SMALL | {"length": 15}),
    "small seq2seq, length 150": Workload("seq2seq", {BASELINE: 0.9, LEAST: None}, SMALL | {"length": 150}),
}


@dataclass
class Run:
    seconds: float
    mib: float
    predicted_mib: float | None = None
    predicted_ratio: float | None = None


def built(*target: str) -> str:
    """Builds one program, and gives its path."""
    command = ["cargo", "build", "--profile", "bench", "--message-format=json", *target]
    lines = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, text=True, check=True).stdout.splitlines()
    artifacts = (json.loads(line) for line in lines)
    return next(str(a["executable"]) for a in artifacts if a.get("executable") and a["target"]["name"] == target[1])


def timed(command: list[str]) -> Run:
    done = subprocess.run(["/usr/bin/time", "-f", "%M", *command], capture_output=True, text=True, check=False)
    if done.returncode != 0:
        sys.exit(f"{' '.join(command)} failed:\n{done.stderr}")
    report, mib = json.loads(done.stdout), int(done.stderr.split()[-1]) / 1024
    if "plan" not in report:
        return Run(report["step_seconds"], mib)
    seconds, predicted = statistics.median(report["step_seconds"]), report["predicted_peak_bytes"] / 2**20
    return Run(seconds, mib, predicted, report["plan"]["predicted_time_ratio"])


def commands(workload: Workload, binary: str, stock: str, steps: int) -> dict[str, list[str]]:
    peer = [sys.executable, str(ROOT / "benches" / "peer.py"), workload.kind, "--steps", str(steps)]
    peer += [f"--set={key}={size}" for key, size in workload.sizes.items()]
    config = ROOT / "configs" / ("seq2seq.toml" if workload.kind == "seq2seq" else "resnet18.toml")
    settings = [f"{CONFIG_KEYS.get(key, f'model.{key}')}={size}" for key, size in workload.sizes.items()]
    settings += [f"model.kind={workload.kind}", "plan.budget=free", "checkpoint.save=false", f"train.steps={steps}"]
    ours = [binary, str(config), "--json", "--device", "cpu", *(f"--set={setting}" for setting in settings)]
    runs = {"PyTorch": peer} | {flags: ours + flags.split() for flags in workload.runs}
    if not workload.sizes:
        both = [*peer, "--recompute", "--amp"]
        runs |= {
            "PyTorch, checkpoints": [*peer, "--recompute"],
            "PyTorch, autocast": [*peer, "--amp"],
            "PyTorch, both": both,
            # glibc then gives each tensor back as it is freed, which costs page faults.
            "PyTorch, both, lean malloc": ["env", "MALLOC_MMAP_THRESHOLD_=131072", *both],
            STOCK: [stock, workload.kind],
        }
    return runs


def in_turns(to_run: dict[str, list[str]], rounds: int) -> dict[str, Run]:
    """Each command's best time and highest peak. They take turns, since a shared machine's speed drifts."""
    runs = {label: timed(command) for label, command in to_run.items()}
    for label in [label for label in to_run if label != STOCK] * (rounds - 1):
        run, again = runs[label], timed(to_run[label])
        run.seconds, run.mib = min(run.seconds, again.seconds), max(run.mib, again.mib)
    return runs


def report(name: str, runs: dict[str, Run]) -> list[str]:
    """Prints a row for each run, and gives the targets that they miss."""
    misses = []
    for label, run in runs.items():
        ratio = run.seconds / runs["PyTorch"].seconds
        cells = [name, label, f"{run.mib:,.0f}", "", f"{run.seconds:.2f}", f"{ratio:.2f}", "", ""]
        if run.predicted_mib and run.predicted_ratio:
            own, target = run.seconds / runs[BASELINE].seconds, WORKLOADS[name].runs[label]
            cells[1], cells[3] = f"`{label}`", f"{run.predicted_mib:,.0f}"
            cells[6:] = [f"{own:.2f}", f"{run.predicted_ratio:.2f}"]
            checks = {
                "time against PyTorch": target is None or ratio <= target,
                "time against the baseline": label != AMP or own <= AMP_TARGET,
                "predicted time": abs(run.predicted_ratio / own - 1) <= PREDICTION_TARGET,
                "memory": run.mib <= run.predicted_mib,
            }
            misses += [f"{name}, {label}: {what}" for what, held in checks.items() if not held]
        print(f"| {' | '.join(cells)} |", flush=True)
    return misses


def draw(results: dict[str, dict[str, Run]], path: Path) -> None:
    figure = Figure(figsize=(5 * len(results), 3.6), layout="constrained")
    for axes, (name, runs) in zip(figure.subplots(1, len(results), squeeze=False)[0], results.items(), strict=True):
        for side, prefix in (("ckpt-train", "--"), ("PyTorch", "PyTorch"), (STOCK, STOCK)):
            points = sorted((run.mib, run.seconds) for label, run in runs.items() if label.startswith(prefix))
            axes.loglog(*zip(*points, strict=True), "o-" if prefix == "--" else "o", label=side, base=2)
        axes.set(title=name, xlabel="peak resident memory, MiB", ylabel="seconds a step")
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_formatter("{x:,.0f}")
        axes.grid(alpha=0.3)
        axes.legend()
    figure.savefig(path, dpi=100)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Sweep budgets beside PyTorch and stock Candle.")
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=f"default: all of {list(WORKLOADS)}")
    parser.add_argument("--steps", type=int, help="in a round; default: 1 at the reference sizes, else 3")
    parser.add_argument("--rounds", type=int, default=3, help="stock Candle takes only the first")
    parser.add_argument("--programs", nargs=2, metavar=("CKPT_TRAIN", "STOCK"), help="use these instead of building")
    given = parser.parse_args()
    binary, stock = given.programs or (built("--bin", "ckpt-train"), built("--bench", "stock"))
    print("| Workload | Run | Peak, MiB | Predicted | s/step | Over PyTorch | Over `baseline` | Predicted |")
    print("|---|---|--:|--:|--:|--:|--:|--:|")
    curves, missed = {}, []
    for chosen in given.workloads or WORKLOADS:
        steps = given.steps or (3 if WORKLOADS[chosen].sizes else 1)
        measured = in_turns(commands(WORKLOADS[chosen], binary, stock, steps), given.rounds)
        missed += report(chosen, measured)
        if not WORKLOADS[chosen].sizes:
            curves[chosen] = measured
    if curves:
        draw(curves, ROOT / "docs" / "curve.png")
    sys.exit("\n".join(["missed:", *missed]) if missed else 0)
