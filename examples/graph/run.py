"""Runs quakes.toml on three local brokers and two agents, prints its results, and stops.

    python3 examples/graph/run.py

It uses the program that TIDINGS names, or else `tidings` on the PATH, or else builds one.
"""

import json
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
GRAPH = os.path.relpath(HERE / "quakes.toml")
OPERATORS = os.path.relpath(HERE / "operators")
QUAKES = os.path.relpath(ROOT / "data/quakes.jsonl")
# The data ends early on this day, so a running graph keeps the day's window open.
LAST_DAY = "2018-02-07"
PATIENCE_SECONDS = 60


def find_tidings() -> str:
    if program := os.environ.get("TIDINGS") or shutil.which("tidings"):
        return program
    subprocess.run(["cargo", "build", "--release", "--package", "tidings"], cwd=ROOT, check=True)
    return str(ROOT / os.environ.get("CARGO_TARGET_DIR", "target") / "release/tidings")


class Commands:
    """Runs commands on the cluster in `folder`. What still runs is stopped when `stack` closes."""

    def __init__(self, folder: Path, stack: ExitStack) -> None:
        self.program, self.folder, self.stack = find_tidings(), folder, stack
        self.environment = {**os.environ, "TIDINGS_CONTEXT": str(folder / "context.toml")}

    def command(self, arguments: tuple[str, ...]) -> list[str]:
        print(f"$ tidings {shlex.join(arguments)}", flush=True)
        return [self.program, *arguments]

    def run(self, *arguments: str) -> str:
        """Runs a command to its end, and returns its output."""
        return subprocess.check_output(self.command(arguments), env=self.environment, text=True)

    def start(self, *arguments: str) -> None:
        """Starts a command that runs until it is stopped, and waits until it is ready."""
        with tempfile.NamedTemporaryFile(dir=self.folder, suffix=".log", delete=False) as log:
            # With this variable the command ends when its input closes, even if we are killed.
            environment = {**self.environment, "TIDINGS_STOP_WITH_STDIN": "1"}
            process = subprocess.Popen(
                self.command(arguments), stdin=subprocess.PIPE, stderr=log, env=environment
            )
        self.stack.enter_context(process)
        deadline = time.monotonic() + PATIENCE_SECONDS
        while "is ready" not in (said := Path(log.name).read_text()):
            if process.poll() is not None or time.monotonic() > deadline:
                sys.exit(f"it did not start:\n{said}")
            time.sleep(0.05)


def results(samples: str) -> list[str]:
    """Each sample's topic and payload, by topic."""
    parsed = sorted(map(json.loads, samples.splitlines()), key=lambda sample: sample["topic"])
    return [f"{sample['topic']} {sample['payload']}" for sample in parsed]


def main() -> None:
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="tidings-")))
        tidings = Commands(folder, stack)
        offline = results(tidings.run("graph", "test", GRAPH, "--input", QUAKES, "--json"))
        expected = [line for line in offline if LAST_DAY not in line]

        tidings.start("dev", "--dir", str(folder), "--any-port")
        for name in ["east", "west"]:
            tidings.start("agent", "--operators", OPERATORS, "--cpus", "1", "--name", name)
        print(tidings.run("graph", "apply", GRAPH))
        tidings.run("pub", "quakes/{net}", "--lines", "--file", QUAKES, "--rate", "500")
        limits = ["--count", str(len(expected)), "--timeout", f"{PATIENCE_SECONDS}s"]
        live = results(tidings.run("sub", "results/#", "--since", "start", *limits, "--json"))
        print(*live, "", sep="\n")
        print(tidings.run("graph", "show", "quakes"))
        if live != expected:
            sys.exit("the cluster's results differ from those of `graph test`")
        print(f"The cluster gave the same {len(live)} results as `graph test`.")


if __name__ == "__main__":
    try:
        main()
    except subprocess.CalledProcessError as error:
        sys.exit(f"{shlex.join(error.cmd)} failed with status {error.returncode}")
    except KeyboardInterrupt:
        sys.exit(130)
