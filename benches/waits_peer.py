"""PyTorch's side of waits.py: `python waits_peer.py FUNCTION ARGUMENT...` prints the seconds that it takes."""

import csv
import json
import sys
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
from peer_settings import has_bf16
from PIL import Image

NARROW = torch.bfloat16 if has_bf16() else torch.float32
SIDE, PREDICTED_AT_ONCE = 224, 16


def language_model(name: str) -> tuple[Any, Any]:
    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=NARROW), tokenizer(name)


def tokenizer(name: str) -> Any:
    return transformers.AutoTokenizer.from_pretrained(name)


def first_token(name: str) -> None:
    model, encode = language_model(name)
    model.generate(**encode("Once", return_tensors="pt"), max_new_tokens=1)


def merge(name: str, adapter: str, out: str) -> None:
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)
    peft.PeftModel.from_pretrained(model, adapter).merge_and_unload().save_pretrained(out)


@torch.inference_mode()
def score_text(name: str, path: str, length: str) -> None:
    model, encode = language_model(name)
    for row in encode(Path(path).read_text(), return_tensors="pt").input_ids.split(int(length), dim=1):
        model(row, labels=row, use_cache=False)


def text_batches(name: str, path: str, size: int, by_length: bool) -> Iterable[dict[str, torch.Tensor]]:
    with Path(path).open(newline="") as file:
        rows = list(csv.DictReader(file))
    if by_length:
        rows.sort(key=lambda row: len(row["text"]))
    encode = tokenizer(name)
    for first in range(0, len(rows), size):
        batch = rows[first : first + size]
        inputs = encode([row["text"] for row in batch], padding=True, return_tensors="pt")
        yield dict(inputs, labels=torch.tensor([int(row["label"] == "positive") for row in batch]))


@torch.inference_mode()
def label(name: str, path: str) -> None:
    model = transformers.AutoModelForSequenceClassification.from_pretrained(name, dtype=NARROW)
    for batch in text_batches(name, path, PREDICTED_AT_ONCE, by_length=True):
        model(**batch)


def tune(model: Any, batches: Iterable[Any], loss_of: Callable[[Any], torch.Tensor]) -> None:
    """With AdamW and clipping, which are our defaults and those of Transformers' Trainer."""
    optimizer = torch.optim.AdamW(model.train().parameters(), lr=1e-4, fused=True)
    for batch in batches:
        with torch.autocast("cpu", torch.bfloat16, enabled=has_bf16()):
            loss = loss_of(batch)
        torch.autograd.backward(loss)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()


def tune_bert(name: str, path: str, size: str) -> None:
    model = transformers.AutoModelForSequenceClassification.from_pretrained(name, dtype=torch.float32)
    tune(model, text_batches(name, path, int(size), by_length=False), lambda batch: model(**batch).loss)


def photo_batches(folder: str, size: int, shuffle: bool) -> Iterable[tuple[torch.Tensor, torch.Tensor]]:
    def load(path: str) -> Image.Image:
        photo = Image.open(path)
        photo.draft("RGB", (2 * SIDE, 2 * SIDE))
        return photo.convert("RGB")

    transform = timm.data.create_transform(SIDE, crop_pct=0.95, interpolation="bicubic")
    photos = torchvision.datasets.ImageFolder(folder, transform, loader=load)
    for images, labels in torch.utils.data.DataLoader(photos, size, shuffle):
        yield images.contiguous(memory_format=torch.channels_last), labels


def resnet(name: str, **settings: int) -> Any:
    return timm.create_model(f"hf-hub:{name}", pretrained=True, **settings).to(memory_format=torch.channels_last)


@torch.inference_mode()
def classify(name: str, folder: str) -> None:
    model = resnet(name).eval().to(NARROW)
    for images, _ in photo_batches(folder, PREDICTED_AT_ONCE, shuffle=False):
        model(images.to(NARROW)).topk(5)


def tune_resnet(name: str, folder: str, size: str) -> None:
    model = resnet(name, num_classes=len(list(Path(folder).iterdir())))
    batches = photo_batches(folder, int(size), shuffle=True)
    tune(model, batches, lambda batch: torch.nn.functional.cross_entropy(model(batch[0]), batch[1]))


if __name__ == "__main__":
    function, *arguments = sys.argv[1:]
    # Each job pays only for the imports that it needs.
    if function in ("classify", "tune_resnet"):
        import timm
        import torchvision
    else:
        import transformers
        import transformers.modeling_utils
        import transformers.models.auto.modeling_auto
        import transformers.models.auto.tokenization_auto
    if function == "merge":
        import peft
    started = time.perf_counter()
    globals()[function](*arguments)
    print(json.dumps({"seconds": time.perf_counter() - started}))
