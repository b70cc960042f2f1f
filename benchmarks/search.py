"""Compares the search modes with stock Lightning's and accelerate's, each in its own process under one cap."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any, Optional

HERE = Path(__file__).resolve().parent
sys.path.insert(0, str(HERE.parent / "tools"))

import tree  # noqa: E402
import upstream  # noqa: E402

CAPS = {"convnet": (100, 1000), "distilbert": (1200, 1600)}  # MiB
METHODS = ("stock binsearch", "stock power", "accelerate", "power", "binsearch", "estimate", "throughput")


def run(model: str, cap: int, method: str, stock: Path, malloc: dict[str, str]) -> dict[str, Any]:
    env = {**os.environ, **malloc, **({"PYTHONPATH": str(stock / "src")} if method.startswith("stock") else {})}
    command = [sys.executable, str(HERE / "capped_search.py"), model, str(cap), method.split()[-1]]
    process = subprocess.run(command, env=env, cwd=stock, capture_output=True, text=True)
    if process.returncode:
        return {"size": None, "survived": False, "error": f"exit code {process.returncode}"}
    return json.loads(process.stdout.splitlines()[-1])


def row(method: str, result: dict[str, Any], base: Optional[dict[str, Any]]) -> str:
    if "seconds" not in result:
        return f"| {method} | {result['error']} | | | | | |"
    ratio = f"{base['seconds'] / result['seconds']:.1f}" if base and "seconds" in base else "-"
    if not result["size"]:
        outcome = result.get("error", "nothing fits")
        return f"| {method} | none: {outcome} | {result['seconds']:.1f} | {ratio} | {result['trials']} | | |"
    cells = (result["size"], f"{result['seconds']:.1f}", ratio, result["trials"])
    survived = "yes" if result["survived"] else "no"
    return f"| {method} | {' | '.join(map(str, cells))} | {result['samples'] / result['size']:.1f} | {survived} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=CAPS, default=list(CAPS))
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS)
    parser.add_argument("--default-malloc", action="store_true", help="let glibc keep freed tensors in its heap")
    arguments = parser.parse_args()
    malloc = {} if arguments.default_malloc else {"MALLOC_MMAP_THRESHOLD_": "65536"}
    with tempfile.TemporaryDirectory() as folder:
        tree.unpack(upstream.base_wheel(), Path(folder))
        for model in arguments.models:
            for cap in CAPS[model]:
                print(f"\n{model}, {cap} MiB\n")
                print("| Method | Size | Seconds | Speed-up | Trials | Batches' worth | Survived |")
                print("|---|---|---|---|---|---|---|")
                results: dict[str, dict[str, Any]] = {}
                for method in arguments.methods:
                    results[method] = run(model, cap, method, Path(folder), malloc)
                    print(row(method, results[method], results.get("stock binsearch")), flush=True)


if __name__ == "__main__":
    main()
