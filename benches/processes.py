"""Times ResNet18 on one process and on two, each of one thread, beside PyTorch's DDP on gloo.

    cargo build --release --features mpi
    python benches/processes.py [--program PATH] [--steps N] [--batch N] [--size N] [--f32]

prints a table. Both sides take bf16 where the processor has it.
The runs are timed in turns (see turns.py), and a peak is the highest of any process.
It needs Open MPI, and talks only over this machine's shared memory and loopback address. Exits 1 if a target is missed.
"""

import argparse
import os
import sys
import tempfile
from pathlib import Path

from peer_settings import has_bf16, tuned_python
from turns import in_turns, take_steps

ROOT = Path(__file__).resolve().parent.parent
MPIRUN = ["mpirun", "--allow-run-as-root", "--bind-to", "core"]
LOCAL = {"pml": "ob1", "btl": "self,vader", "oob_tcp_if_include": "lo", "mpi_yield_when_idle": "1"}
ONE_THREAD = {"RAYON_NUM_THREADS": "1", "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}


def train_with_ddp(batch: int, size: int, steps: int, meeting: str, is_f32: bool) -> None:
    """One of PyTorch's processes. Its batch norm is each process's own, which spares it those sums."""
    import torch
    from peer import resnet
    from torch import distributed, nn

    rank, count = (int(os.environ[f"OMPI_COMM_WORLD_{name}"]) for name in ("RANK", "SIZE"))
    distributed.init_process_group("gloo", init_method=f"file://{meeting}", rank=rank, world_size=count)
    model = nn.parallel.DistributedDataParallel(resnet("resnet18").to(memory_format=torch.channels_last))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9, fused=True)
    images = torch.randn(batch // count, size, size, 3).permute(0, 3, 1, 2)
    labels = torch.randint(1000, (len(images),))

    def step(_: int) -> float:
        with torch.autocast("cpu", torch.bfloat16, enabled=has_bf16() and not is_f32):
            loss = nn.functional.cross_entropy(model(images), labels)
        torch.autograd.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
        return float(loss.item())

    if rank == 0:
        take_steps(step, steps)
    else:
        for number in range(1 + steps):
            step(number)
    distributed.destroy_process_group()


def launched(count: int, command: list[str]) -> list[str]:
    settings = [word for key, value in LOCAL.items() for word in ("--mca", key, value)]
    return [*MPIRUN, *settings, "-n", str(count), *command]


def main() -> None:
    parser = argparse.ArgumentParser(description="Time ResNet18 on one process and on two, beside DDP.")
    parser.add_argument("--program", type=Path, default=ROOT / "target/release/ckpt-train")
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--batch", type=int, default=128, help="of all the processes together")
    parser.add_argument("--size", type=int, default=224, help="of an image's side")
    parser.add_argument("--f32", action="store_true", help="on both sides")
    parser.add_argument("--as-ddp", metavar="MEETING", help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.as_ddp:
        train_with_ddp(given.batch, given.size, given.steps, given.as_ddp, given.f32)
        return

    keys = {"data.batch_size": given.batch, "data.image_size": given.size, "train.steps": given.steps}
    ours = [str(given.program.resolve()), str(ROOT / "configs/resnet18.toml"), "--device=cpu", "--json"]
    ours += ["--budget=free", "--set=checkpoint.save=false"]
    ours += [f"--set={key}={value}" for key, value in keys.items()]
    ddp = [*tuned_python(), str(Path(__file__).resolve())]
    ddp += [f"--batch={given.batch}", f"--size={given.size}", f"--steps={given.steps}"]
    if given.f32:
        ours.append("--mode=baseline")
        ddp.append("--f32")
    os.environ.update(ONE_THREAD)
    with tempfile.TemporaryDirectory() as folder:
        ddp.append(f"--as-ddp={folder}/meeting")
        one, two, theirs = in_turns([launched(1, ours), launched(2, ours), launched(2, ddp)], given.steps)
    print("| Run | Processes | Peak of a process, MiB | s/step | Speed over one process |\n|---|--:|--:|--:|--:|")
    for name, count, run in [("ckpt-train", 1, one), ("ckpt-train", 2, two), ("PyTorch's DDP", 2, theirs)]:
        print(f"| {name} | {count} | {run.peak_mib:,.0f} | {run.seconds:.2f} | {one.seconds / run.seconds:.2f} |")
    if one.seconds < 1.75 * two.seconds or two.seconds > theirs.seconds or two.peak_mib > theirs.peak_mib:
        sys.exit("missed: two processes must be 1.75 times as fast as one, and ahead of DDP in time and memory")


if __name__ == "__main__":
    main()
