"""TensorBoard's own reader, on a run's event file."""

import json
from pathlib import Path

import pytest
from conftest import Run
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator


def test_each_step_is_read_once_after_a_resume(run: Run, tmp_path: Path) -> None:
    first = json.loads(run("config.toml --json"))
    second = json.loads(run("config.toml --json --resume-from run/step-00000004 --set train.steps=8"))
    # Left to itself, the reader would hide steps that were written twice.
    events = EventAccumulator(str(tmp_path / "run"), purge_orphaned_data=False).Reload()

    losses = events.Scalars("train/loss")
    assert [event.step for event in losses] == list(range(1, 9))
    assert [event.value for event in losses] == pytest.approx(first["losses"][:4] + second["losses"])
    for name in ("loss", "accuracy"):
        last = events.Scalars(f"validation/{name}")[-1]
        assert (last.step, last.value) == (8, pytest.approx(second["validation"][name]))
    assert events.Scalars("train/learning_rate")[0].value == pytest.approx(0.001)
