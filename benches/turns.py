"""Times training runs against each other on a machine whose speed drifts, as a shared one's does.

Each run loads and warms up alone. Then they take turns of half a second with the whole machine, the others being
stopped, so all meet the same drift. A run's time is the sum of its turns. Needs Linux and GNU time.

A run says `warm-up: peak` or `warm-up: done` and then `step N/N` on standard error, and prints JSON at its end.
"""

import json
import os
import re
import select
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Any

TURN_SECONDS = 0.5
# A long warm-up also says how far it has come, as in `warm-up: 40%`.
WARM = re.compile(r"^warm-up: (peak|done)", re.MULTILINE)
LAST_STEP = re.compile(r"^step (\d+)/\1\b", re.MULTILINE)


@dataclass(frozen=True)
class Result:
    seconds: float
    """Of a step."""
    peak_mib: float
    report: dict[str, Any]


class Run:
    def __init__(self, command: list[str], cleanup: ExitStack) -> None:
        self.command = command
        self.output = cleanup.enter_context(tempfile.TemporaryFile())
        self.messages, writer = os.pipe()
        timed = ["/usr/bin/time", "-f", "%M", *command]
        self.process = subprocess.Popen(timed, stdout=self.output, stderr=writer, start_new_session=True)
        os.close(writer)
        cleanup.callback(os.close, self.messages)
        cleanup.callback(self.signal, signal.SIGKILL)
        self.said = ""
        self.seconds = 0.0

    def signal(self, number: signal.Signals) -> None:
        """To its whole session, since a launcher gives each process a group of its own."""
        if self.process.poll() is not None:
            return
        for process in map(int, filter(str.isdigit, os.listdir("/proc"))):
            with suppress(ProcessLookupError):
                if os.getsid(process) == self.process.pid:
                    os.kill(process, number)

    def listen(self, seconds: float | None) -> bool:
        """Takes what it says next, within `seconds`. False once it has ended."""
        if not select.select([self.messages], [], [], seconds)[0]:
            return True
        more = os.read(self.messages, 1 << 16)
        self.said += more.decode(errors="replace")
        return bool(more)

    def go_until(self, line: re.Pattern[str], seconds: float = 1e6) -> float:
        """Lets it run until it says `line`, or for `seconds`. Gives the time that it had."""
        started = time.perf_counter()
        self.signal(signal.SIGCONT)
        while not line.search(self.said) and (left := started + seconds - time.perf_counter()) > 0:
            if not self.listen(left):
                self.fail()
        self.signal(signal.SIGSTOP)
        return time.perf_counter() - started

    def finish(self, steps: int) -> Result:
        self.signal(signal.SIGCONT)
        while self.listen(None):
            pass
        if self.process.wait() != 0:
            self.fail()
        self.output.seek(0)
        return Result(self.seconds / steps, int(self.said.split()[-1]) / 1024, json.load(self.output))

    def fail(self) -> None:
        sys.exit(f"{' '.join(self.command)} failed:\n{self.said}")


def in_turns(commands: list[list[str]], steps: int) -> list[Result]:
    """Runs commands that each take `steps` steps after a warm-up. They must fit in memory together."""
    with ExitStack() as cleanup:
        runs = []
        for command in commands:
            runs.append(Run(command, cleanup))
            runs[-1].go_until(WARM)
        while unfinished := [run for run in runs if not LAST_STEP.search(run.said)]:
            for run in unfinished:
                run.seconds += run.go_until(LAST_STEP, TURN_SECONDS)
        return [run.finish(steps) for run in runs]


def take_steps(step: Callable[[int], float], steps: int) -> None:
    """The main loop of a peer's run. `step` takes its number, which is 0 for the warm-up, and gives its loss."""
    losses = [step(0)]
    print("warm-up: done", file=sys.stderr, flush=True)
    losses += [step(number) for number in range(1, steps + 1)]
    print(f"step {steps}/{steps}", file=sys.stderr, flush=True)
    print(json.dumps({"losses": losses}))
