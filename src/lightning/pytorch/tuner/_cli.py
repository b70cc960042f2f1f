# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""Implements the ``tune`` subcommand, which runs both searches and writes a config with their answers."""

import os
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Optional

import lightning.pytorch as pl
from lightning.fabric.utilities.cloud_io import get_filesystem
from lightning.pytorch.tuner.lr_finder import _USUAL_NAMES
from lightning.pytorch.tuner.report import _MATPLOTLIB_AVAILABLE, _pyplot
from lightning.pytorch.tuner.tuning import Tuner
from lightning.pytorch.utilities._compat.libraries import _argument_links, _argument_names
from lightning.pytorch.utilities._state.snapshot import _use_callbacks
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from lightning.pytorch.utilities.parsing import lightning_hasattr
from lightning.pytorch.utilities.rank_zero import rank_zero_info, rank_zero_warn

if TYPE_CHECKING:
    from lightning.pytorch.cli import LightningCLI

_DESCRIPTION = "Finds the batch size and then the learning rate, and writes a config for `fit`."


@dataclass
class _TuneOptions:
    """Options of the searches.

    Args:
        scale_batch_size: Whether to search for the batch size.
        lr_find: Whether to search for the learning rate.
        output_dir: Where ``tuned.yaml`` and the plots go. By default the Trainer's log directory.
        mode: How to search for the batch size: estimate, binsearch, power or throughput.
        max_val: The largest batch size to try.
        margin: The share by which the batch size stays below the largest that ran.
        effective_batch_size: The samples for each optimizer step. Sets ``accumulate_grad_batches`` to match.
        batch_arg_name: The argument of the datamodule or model that holds the batch size.
        min_lr: The first learning rate to try.
        max_lr: The last learning rate to try.
        num_training: How many learning rates to try.
        lr_arg_name: The argument of the model that holds the learning rate. By default lr or learning_rate.

    """

    scale_batch_size: bool = True
    lr_find: bool = True
    output_dir: Optional[str] = None
    mode: str = "estimate"
    max_val: int = 8192
    margin: float = 0.05
    effective_batch_size: Optional[int] = None
    batch_arg_name: str = "batch_size"
    min_lr: float = 1e-8
    max_lr: float = 1.0
    num_training: int = 100
    lr_arg_name: Optional[str] = None


def _add_tune(cli: "LightningCLI", subcommands: Any, trainer_class: type, parser_kwargs: dict[str, Any]) -> None:
    """Adds the subcommand, with all the arguments of ``fit``.

    A CLI that has its own subcommands, or its own use for the name, goes without.

    """
    if type(cli).subcommands is not pl.cli.LightningCLI.subcommands or hasattr(cli, "tune"):
        return
    if any(name.split(".")[0] == "tune" for name in _argument_names(cli._parser("fit"))):
        return
    kwargs = {**parser_kwargs.get("fit", {}), "description": _DESCRIPTION, **parser_kwargs.get("tune", {})}
    parser = cli._prepare_subcommand_parser(trainer_class, "fit", **kwargs)
    cli._subcommand_parsers["tune"] = parser
    parser.add_class_arguments(_TuneOptions, "tune", instantiate=False)
    subcommands.add_subcommand("tune", parser, help=_DESCRIPTION)


class _TuneCommand:
    """Runs the subcommand."""

    def __init__(self, cli: "LightningCLI") -> None:
        self._cli = cli
        self._parser = cli._parser("fit")
        self._config = cli.config["tune"].clone()
        self._options = _TuneOptions(**vars(self._config.pop("tune")))
        self._tuner = Tuner(cli.trainer)
        self._plots: dict[str, Any] = {}

    def run(self) -> None:
        options = self._options
        parser = self._parser
        config = self._config
        trainer = self._cli.trainer
        # "last" lets one config both start a run and resume it, and stays in the tuned config
        if config.get("ckpt_path") not in (None, "last") or trainer.fast_dev_run:
            raise MisconfigurationException("`tune` prepares a whole new run. Unset `ckpt_path` and `fast_dev_run`.")
        size_name = options.batch_arg_name
        lr_name = options.lr_arg_name or next((n for n in _USUAL_NAMES if _keys_of(config, ("model",), n)), "lr")
        size_keys = []  # both are found first, so that a bad config costs no search
        lr_keys = []
        if options.scale_batch_size:
            size_keys = _with_sources(parser, _keys_of(config, ("data", "model"), size_name), "batch", size_name)
        if options.lr_find:
            lr_keys = _with_sources(parser, _lr_keys(parser, config, lr_name), "lr", lr_name)
        with _use_callbacks(trainer, [c for c in trainer.callbacks if not isinstance(c, pl.cli.SaveConfigCallback)]):
            if size_keys:
                self._set(size_keys, self._find_size())
            if lr_keys and (lr := self._find_lr(lr_name)) is not None:
                self._set(lr_keys, lr)
        folder = options.output_dir or trainer.log_dir
        if trainer.is_global_zero:
            self._save(str(folder))

    def _set(self, keys: list[str], value: Any) -> None:
        for key in dict.fromkeys(keys):
            self._config[key] = value
            rank_zero_info(f"{key}: {value}")

    def _find_size(self) -> int:
        names = ("mode", "max_val", "margin", "effective_batch_size", "batch_arg_name")
        arguments = {name: getattr(self._options, name) for name in names}
        size = self._tuner.scale_batch_size(self._cli.model, datamodule=self._cli.datamodule, **arguments)
        report = self._tuner.batch_size_report
        assert report is not None
        if size is None:
            raise MisconfigurationException("No batch size fits, so no config was written. Free some memory.")
        if report.accumulate_grad_batches is not None:
            self._set(["trainer.accumulate_grad_batches"], report.accumulate_grad_batches)
        self._plots["batch_size.png"] = report.plot
        return size

    def _find_lr(self, name: str) -> Optional[float]:
        finder = self._tuner.lr_find(
            self._cli.model,
            datamodule=self._cli.datamodule,
            update_attr=lightning_hasattr(self._cli.model, name),
            attr_name=name,
            **{option: getattr(self._options, option) for option in ("min_lr", "max_lr", "num_training")},
        )
        assert finder is not None
        self._plots["lr_find.png"] = lambda: finder.plot(suggest=True)
        return finder.suggestion()

    def _save(self, folder: str) -> None:
        files = get_filesystem(folder)
        path = os.path.join(folder, "tuned.yaml")
        files.makedirs(folder, exist_ok=True)
        self._parser.save(self._config, path, skip_none=False, overwrite=True, multifile=False)
        rank_zero_info(f"Train with: fit --config {path}")
        if not _MATPLOTLIB_AVAILABLE:
            rank_zero_warn("No plots were saved. To get them, run `pip install matplotlib`.")
            return
        for name, plot in self._plots.items():
            with files.open(os.path.join(folder, name), "wb") as file:
                (figure := plot()).savefig(file, format="png")
            _pyplot().close(figure)


def _keys_of(config: Any, owners: tuple[str, ...], name: str) -> list[str]:
    """Returns the keys at which these classes are given the argument ``name``."""
    keys = (f"{owner}.{infix}{name}" for owner in owners for infix in ("", "init_args.", "dict_kwargs."))
    return [key for key in keys if key in config]


def _lr_keys(parser: Any, config: Any, name: str) -> list[str]:
    """Returns the keys of the learning rate, also in an optimizer that the config describes."""
    keys = _keys_of(config, ("model",), name) + _keys_of(config, tuple(parser._optimizers), "lr")
    nested = [key for key in config.keys() if key.startswith("model.") and key.endswith(".init_args.lr")]  # noqa: SIM118
    return keys or (nested if len(nested) == 1 else [])


def _with_sources(parser: Any, keys: list[str], option: str, name: str) -> list[str]:
    """Adds the keys that ``keys`` are linked from, which a config must hold in their place."""
    if not keys:
        raise MisconfigurationException(
            f"`tune` could not write its result, because no class in the config has the argument `{name}`. Name the"
            f" argument in `--tune.{option}_arg_name`, or turn this search off. See `tune --help`."
        )
    sources = []
    for link in (link for link in _argument_links(parser) if link.target[0] in keys):
        if link.compute_fn is not None:
            raise MisconfigurationException(
                f"`tune` could not write its result, because `{link.target[0]}` is computed from other arguments. Link"
                " it without a `compute_fn`, or turn this search off. See `tune --help`."
            )
        if link.apply_on == "parse":
            sources.append(link.source[0][0])
    return keys + sources
