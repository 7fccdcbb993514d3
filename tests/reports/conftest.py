"""Tests of the files that other programs read. They run the command that `cargo build` or `cargo test` made."""

import os
import subprocess
from collections.abc import Callable
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
PROGRAM = (ROOT / os.environ.get("CARGO_TARGET_DIR", "target") / "debug" / "ckpt-train").resolve()
CONFIG = """
model = { kind = "seq2seq", embedding = 8, hidden = 32, attention = 16 }
data = { kind = "pairs", train = "sample:cmudict", batch_size = 64, max_length = 16 }
optimizer = { kind = "adam", lr = 0.001 }
train = { steps = 6 }
checkpoint = { dir = "run", every = 2 }
"""

Run = Callable[[str], str]


@pytest.fixture
def run(tmp_path: Path) -> Run:
    """Runs the command beside a small `config.toml`, and gives what it prints. Arguments are split at spaces."""
    (tmp_path / "config.toml").write_text(CONFIG)

    def command(arguments: str) -> str:
        words = [str(PROGRAM), *arguments.split(), "--device", "cpu"]
        return subprocess.run(words, cwd=tmp_path, stdout=subprocess.PIPE, text=True, check=True).stdout

    return command
