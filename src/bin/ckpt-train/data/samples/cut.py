#!/usr/bin/env python3
"""Cut the samples that are built into the binary, and write them beside this script.

FASHION_MNIST is a folder with the four gzipped idx files of Fashion-MNIST.
CMUDICT is the file cmudict.dict of the CMU Pronouncing Dictionary.
"""

import argparse
import gzip
import random
import struct
from collections import Counter
from pathlib import Path

HERE = Path(__file__).parent
SIDE = 28


def write(name: str, content: bytes) -> None:
    (HERE / name).write_bytes(gzip.compress(content, mtime=0))


def cut_images(folder: Path, part: str, name: str, per_class: int) -> None:
    """Keep the first `per_class` images of each class, in their order."""
    images = gzip.decompress((folder / f"{part}-images-idx3-ubyte.gz").read_bytes())[16:]
    labels = gzip.decompress((folder / f"{part}-labels-idx1-ubyte.gz").read_bytes())[8:]
    seen: Counter[int] = Counter()
    rows = []
    for row, label in enumerate(labels):
        seen[label] += 1
        if seen[label] <= per_class:
            rows.append(row)
    pixels = b"".join(images[row * SIDE**2 : (row + 1) * SIDE**2] for row in rows)
    write(
        f"fashion-mnist-{name}-images.gz",
        struct.pack(">4I", 0x803, len(rows), SIDE, SIDE) + pixels,
    )
    kept = bytes(labels[row] for row in rows)
    write(f"fashion-mnist-{name}-labels.gz", struct.pack(">2I", 0x801, len(rows)) + kept)


def cut_words(dictionary: Path, train: int, validation: int) -> None:
    """Keep a random choice of the plain words, each spelt out beside its phonemes."""
    entries = [line.split("#")[0].split() for line in dictionary.read_text(encoding="utf-8").splitlines()]
    rows = [f"{' '.join(word)}\t{' '.join(phones)}\n" for word, *phones in entries if word.isalpha() and word.isascii()]
    random.Random(0).shuffle(rows)
    write("cmudict-validation.tsv.gz", "".join(rows[:validation]).encode())
    write("cmudict-train.tsv.gz", "".join(rows[validation : validation + train]).encode())


def cut_syllables(part: str, count: int) -> None:
    """Label the first words of a part of the sample by their syllables, each of which has a stress mark."""
    rows = ["text,label\n"]
    for line in gzip.decompress((HERE / f"cmudict-{part}.tsv.gz").read_bytes()).decode().splitlines()[:count]:
        letters, phones = line.split("\t")
        syllables = sum(phone[-1].isdigit() for phone in phones.split())
        label = {1: "one", 2: "two"}.get(syllables, "three or more")
        if syllables:
            rows.append(f"{letters.replace(' ', '')},{label}\n")
    write(f"syllables-{part}.csv.gz", "".join(rows).encode())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("fashion_mnist", metavar="FASHION_MNIST", type=Path)
    parser.add_argument("cmudict", metavar="CMUDICT", type=Path)
    args = parser.parse_args()
    cut_images(args.fashion_mnist, "train", "train", per_class=320)
    cut_images(args.fashion_mnist, "t10k", "validation", per_class=50)
    cut_words(args.cmudict, train=20_000, validation=1_000)
    cut_syllables("train", 5_000)
    cut_syllables("validation", 500)


if __name__ == "__main__":
    main()
