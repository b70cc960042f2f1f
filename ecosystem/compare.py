"""Checks the fork under libraries that are built on Lightning. Stock Lightning has to be the installed one.

A plain run has to equal stock's. A run in parts, and a resumed one, each have to give the same result or a warning.
"""

import importlib
import logging
import os
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path
from typing import Any, Optional

import torch
from libraries import LIBRARIES

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tools"))

import tree
import upstream

ROUNDING = 1e-4


def train(
    name: str, ckpt_path: Optional[str] = None, is_exact: bool = False, keeps_weights: bool = False, **flags: Any
) -> dict[str, Any]:
    """Returns the final weights, and the warnings that say that the result may differ.

    With ``keeps_weights``, it returns every step's gradients instead, and does not apply them. Training would blow a
    rounding error up until it could not be told from a fault.

    """
    function, package = LIBRARIES[name]
    pl = importlib.import_module(package)
    values = []

    def note_weights(_: Any, model: Any) -> None:
        values.extend(parameter.detach().flatten() for parameter in model.parameters())

    def take_gradients(_: Any, model: Any, __: Any) -> None:
        values.extend(parameter.grad.flatten() for parameter in model.parameters() if parameter.grad is not None)
        model.zero_grad()

    hooks = {"on_before_optimizer_step": take_gradients} if keeps_weights else {"on_train_end": note_weights}
    callbacks = [pl.callbacks.LambdaCallback(**hooks)]
    if is_exact:
        callbacks.append(pl.callbacks.ExactResume())
        callbacks.append(pl.callbacks.ModelCheckpoint("saved", "{step}", every_n_train_steps=4, save_top_k=-1))
    pl.seed_everything(0)
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = pl.Trainer(
        accelerator="cpu", max_epochs=3, callbacks=callbacks, enable_checkpointing=is_exact, **quiet, **flags
    )
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        function(trainer, ckpt_path)
    said = [
        str(w.message) for w in caught if w.category.__name__ == "MicroBatchWarning" or "not exact" in str(w.message)
    ]
    return {"values": torch.cat(values), "warnings": said, "version": str(pl.__version__)}


def run_all(name: str, side: str) -> None:
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    importlib.import_module(name.replace("-", "_").removesuffix("_tools"))  # which may draw random numbers
    runs = {"plain": train(name), "whole": train(name, keeps_weights=True)}
    if side == "fork":
        runs["parts"] = train(name, keeps_weights=True, micro_batch_size=3)
        train(name, is_exact=True)
        runs["resumed"] = train(name, "saved/step=8.ckpt", is_exact=True)
    torch.save(runs, f"{side}.pt")


def judge(run: dict[str, Any], expected: dict[str, Any], tolerance: float) -> str:
    gap = float((run["values"] - expected["values"]).norm() / expected["values"].norm())
    if gap <= tolerance and not run["warnings"]:
        return "the same" if gap == 0 else f"the same to {gap:.0e}"
    return f"a warning: {run['warnings'][0]}" if run["warnings"] else f"WRONG by {gap:.0e}, with no warning"


def compare(name: str, fork_path: str) -> bool:
    with tempfile.TemporaryDirectory() as folder:
        for side, path in (("stock", ""), ("fork", fork_path)):
            command = [sys.executable, Path(__file__).resolve(), name, side]
            # the libraries put their own classes into the checkpoints that this run writes and reads
            environment = {**os.environ, "PYTHONPATH": path, "TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD": "1"}
            subprocess.run(command, cwd=folder, env=environment, check=True)
        stock = torch.load(Path(folder, "stock.pt"))
        fork = torch.load(Path(folder, "fork.pt"))
    assert stock["plain"]["version"] == upstream.release()["base"]
    assert fork["plain"]["version"] == upstream.fork_version()
    verdicts = {
        "plain": judge(fork["plain"], stock["plain"], 0.0),
        "parts": judge(fork["parts"], stock["whole"], ROUNDING),
        "resumed": judge(fork["resumed"], stock["plain"], 0.0),
    }
    print(name, *(f"\n  {kind}: {verdict}" for kind, verdict in verdicts.items()), flush=True)
    return verdicts["plain"] == "the same" and not any(verdict.startswith("WRONG") for verdict in verdicts.values())


def main(names: list[str]) -> None:
    with tempfile.TemporaryDirectory() as folder:
        flavours = {Path(folder, flavour.package): flavour for flavour in (upstream.LIGHTNING, upstream.PYTORCH)}
        for root, flavour in flavours.items():
            tree.build(root, flavour)
        fork_path = os.pathsep.join(str(root / "src") for root in flavours)
        if failed := [name for name in names if not compare(name, fork_path)]:
            sys.exit(f"Silently wrong: {', '.join(failed)}")


if __name__ == "__main__":
    if sys.argv[-1] in ("stock", "fork"):
        run_all(*sys.argv[1:])
    else:
        main(sys.argv[1:] or list(LIBRARIES))
