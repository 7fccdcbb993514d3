"""What a user waits for besides a long run's steps, on the CPU, beside PyTorch.

    python benches/waits.py target/release/ckpt-train TEXT_FILE [JOB...]

Each time is a whole process's, and the least of `--rounds`. PyTorch's is also given without its imports. It takes bf16
where the processor has it, sorts texts by length to predict, and decodes a JPEG at a lower scale where that is enough.
Downloads four models. Needs Linux, GNU time, Transformers, PEFT, timm and a machine that is doing nothing else.
Exits 1 if a whole process of ours is the slower.
"""

import argparse
import csv
import json
import random
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from peer_settings import tuned_python

SMALL, LARGE = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-1.7B-Instruct"
BERT, RESNET = "distilbert/distilbert-base-uncased-finetuned-sst-2-english", "timm/resnet18.a1_in1k"
# A folder's name, with the size and the number of its photos.
PHOTOS = {"small": ((500, 375), 256), "large": ((4000, 3000), 64)}
TEXTS, CLASSES, LENGTH = 320, 4, 512


def training(model: str, data: str, batch: int, *more: str) -> list[str]:
    """One epoch, with nothing saved."""
    settings = [f"model.weights=hf:{model}", f"data.train={data}", f"data.batch_size={batch}", "train.epochs=1"]
    return ["empty.toml", *(f"--set={setting}" for setting in [*settings, "checkpoint.save=false", *more])]


# Our arguments, and the function of waits_peer.py that does the same, with its own.
JOBS = {
    "first token, 135M": (["predict", f"hf:{SMALL}", "--length=1", "Once"], ["first_token", SMALL]),
    "first token, 1.7B": (["predict", f"hf:{LARGE}", "--length=1", "Once"], ["first_token", LARGE]),
    "export, 1.7B": (["export", "run", "out"], ["merge", LARGE, "run/step-00000000", "out"]),
    "eval, 135M": (
        ["eval", f"hf:{SMALL}", "--set=data.validation=text.txt", f"--set=data.max_length={LENGTH}"],
        ["score_text", SMALL, "text.txt", str(LENGTH)],
    ),
    "eval, DistilBERT": (["eval", f"hf:{BERT}", "--set=data.validation=texts.csv"], ["label", BERT, "texts.csv"]),
    "epoch, DistilBERT": (training(BERT, "texts.csv", 16), ["tune_bert", BERT, "texts.csv", "16"]),
    "epoch, DistilBERT, batch 1": (training(BERT, "few.csv", 1), ["tune_bert", BERT, "few.csv", "1"]),
    "predict, small photos": (["predict", f"hf:{RESNET}", "small"], ["classify", RESNET, "small"]),
    "predict, large photos": (["predict", f"hf:{RESNET}", "large"], ["classify", RESNET, "large"]),
    "epoch, small photos": (training(RESNET, "small", 32), ["tune_resnet", RESNET, "small", "32"]),
    "epoch, small photos, batch 2": (training(RESNET, "small", 2), ["tune_resnet", RESNET, "small", "2"]),
    "epoch, large photos": (training(RESNET, "large", 16), ["tune_resnet", RESNET, "large", "16"]),
}


def write_photos(folder: Path, size: tuple[int, int], count: int) -> None:
    """Noise at three scales, which compresses about as a photo does."""
    import numpy as np
    from PIL import Image

    chance = np.random.default_rng(0)

    def noise(scale: int) -> Image.Image:
        pixels = chance.integers(0, 256, (size[1] // scale, size[0] // scale, 3), dtype=np.uint8)
        return Image.fromarray(pixels).resize(size, Image.Resampling.BICUBIC)

    photos = [Image.blend(Image.blend(noise(64), noise(8), 0.3), noise(2), 0.1) for _ in range(CLASSES)]
    for number in range(count):
        path = folder / f"class-{number % CLASSES}" / f"{number}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        photos[number % CLASSES].save(path, quality=90)


def write_inputs(given: argparse.Namespace, folder: Path) -> None:
    """The texts have 5 to 100 words, most of them few."""
    text = given.text.read_text()
    words, chance = text.split(), random.Random(0)
    starts = [chance.randrange(len(words) - 100) for _ in range(TEXTS)]
    texts = [" ".join(words[start : start + int(5 * 20 ** chance.random())]) for start in starts]
    rows = [("text", "label"), *((text, chance.choice(["negative", "positive"])) for text in texts)]
    for name, count in {"texts.csv": TEXTS, "few.csv": TEXTS // 5}.items():
        with (folder / name).open("w", newline="") as file:
            csv.writer(file).writerows(rows[: 1 + count])
    (folder / "text.txt").write_text(text[:40_000])
    (folder / "empty.toml").touch()
    for name, (size, count) in PHOTOS.items():
        write_photos(folder / name, size, count)
    adapter = [f"model.weights=hf:{LARGE}", "data.train=text.txt", "lora.rank=8", "train.steps=0", "checkpoint.dir=run"]
    measure([given.binary, "empty.toml", "--budget=min", *(f"--set={setting}" for setting in adapter)], folder)


def measure(command: list[str], folder: Path) -> tuple[float, float, str]:
    """Its seconds, its peak in MiB, and what it prints."""
    timed = ["/usr/bin/time", "-f", "%e %M", *command]
    done = subprocess.run(timed, cwd=folder, stdin=subprocess.DEVNULL, capture_output=True, text=True, check=False)
    shutil.rmtree(folder / "out", ignore_errors=True)
    if done.returncode != 0:
        sys.exit(f"{' '.join(command)} failed:\n{done.stderr}")
    seconds, peak = map(float, done.stderr.split()[-2:])
    return seconds, peak / 1024, done.stdout


def main(given: argparse.Namespace) -> str | None:
    peer = [*tuned_python(), str(Path(__file__).resolve().with_name("waits_peer.py"))]
    missed = []
    with tempfile.TemporaryDirectory(dir=".") as name:
        folder = Path(name).resolve()
        write_inputs(given, folder)
        print("| Job | Ours, s | MiB | PyTorch, s | Without imports | MiB |\n|---|--:|--:|--:|--:|--:|")
        for job in given.jobs or JOBS:
            ours, theirs = JOBS[job]
            ours = [given.binary, *ours, *([] if ours[0] == "export" else ["--device=cpu"])]
            rounds = [(measure(ours, folder), measure(peer + theirs, folder)) for _ in range(given.rounds)]
            (own, own_peak, _), (whole, peak, printed) = (min(side) for side in zip(*rounds, strict=True))
            work = json.loads(printed.splitlines()[-1])["seconds"]
            print(f"| {job} | {own:.2f} | {own_peak:,.0f} | {whole:.2f} | {work:.2f} | {peak:,.0f} |", flush=True)
            missed += [job] if own > whole else []
    return f"missed: {'; '.join(missed)}" if missed else None


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Time short jobs from start to end, beside PyTorch.")
    parser.add_argument("binary", type=lambda path: str(Path(path).resolve()))
    parser.add_argument("text", type=Path)
    parser.add_argument("jobs", nargs="*", metavar="JOB", help=f"default: all of {list(JOBS)}")
    parser.add_argument("--rounds", type=int, default=2)
    sys.exit(main(parser.parse_args()))
