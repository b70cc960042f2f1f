"""Compares the search modes with stock Lightning's, each in a process of its own under one real memory cap."""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

from stock import stock_path

HERE = Path(__file__).resolve().parent
CAPS = {"convnet": 400, "distilbert": 1200, "resnet18": 600, "lstm": 400}  # MiB
METHODS = ("stock binsearch", "stock power", "estimate", "power", "binsearch", "throughput")
REAL_STEPS = 20
REPEATED_BELOW_SECONDS = 60


def run_once(model: str, method: str, real_steps: int) -> dict[str, Any]:
    # without this threshold, stock's failed trials leave holes in the heap, and its search crashes
    env = {**os.environ, "MALLOC_MMAP_THRESHOLD_": "65536"}
    env.update({"PYTHONPATH": str(stock_path())} if method.startswith("stock") else {})
    arguments = (HERE / "capped_search.py", model, CAPS[model], method.split()[-1], real_steps)
    process = subprocess.run(
        [sys.executable, *map(str, arguments)], env=env, cwd=stock_path().parent, capture_output=True, text=True
    )
    if process.returncode:
        sys.exit(f"{method} crashed on {model}:\n{process.stderr[-2000:]}")
    return json.loads(process.stdout.splitlines()[-1])


def run(model: str, method: str, repeats: int) -> dict[str, Any]:
    """The run with the median time. The first one also trains on at the size found."""
    runs = [run_once(model, method, 0 if method.startswith("stock") else REAL_STEPS)]
    if runs[0]["seconds"] < REPEATED_BELOW_SECONDS:
        runs += [run_once(model, method, 0) for _ in range(repeats - 1)]
    median = sorted(runs, key=lambda result: result["seconds"])[len(runs) // 2]
    return {**median, "survived": runs[0]["survived"], "runs": len(runs)}


def row(model: str, method: str, result: dict[str, Any], base: dict[str, Any]) -> str:
    size = result["size"]
    cells = (
        f"{model}, {CAPS[model]} MiB",
        method,
        size or result.get("error", "none"),
        f"{result['seconds']:.1f}",
        f"{base['seconds'] / result['seconds']:.1f}",
        result["trials"],
        f"{result['samples'] / size:.2f}" if size else "",
        "" if method.startswith("stock") else "yes" if result["survived"] else "no",
        result["runs"],
    )
    return f"| {' | '.join(map(str, cells))} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=CAPS, default=list(CAPS))
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS, help="the first is the baseline")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    print("| Model | Method | Size | Seconds | Speed-up | Trials | Batches' worth | Survived | Runs |")
    print("|---" * 9 + "|")
    for model in arguments.models:
        results = []
        for method in arguments.methods:
            results.append(run(model, method, arguments.repeats))
            print(row(model, method, results[-1], results[0]), flush=True)


if __name__ == "__main__":
    main()
