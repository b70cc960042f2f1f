# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""Saves and restores the forward and backward hooks of modules and their parameters."""

from typing import Optional

from torch.nn import Module

from lightning.pytorch.utilities._snapshot.snapshot import _replace_items
from lightning.pytorch.utilities._torch_internals import _hook_dicts, _next_hook_id

_SavedHooks = dict[int, dict]  # copies of hook dicts, by the `id` of the live dict


class _Hooks:
    """Tracks the hooks of some modules.

    Few modules have any, so it looks through all of them only after torch has registered a hook somewhere.

    """

    def __init__(self) -> None:
        self._modules: dict[int, Module] = {}
        self._used: dict[int, dict] = {}  # each hook dict that has ever held a hook
        self._searched_at: Optional[int] = None
        self.removed_at = 0  # torch's next hook id when `restore` last removed a hook

    def add(self, module: Module) -> None:
        self._modules[id(module)] = module
        self._searched_at = None

    def _used_dicts(self) -> dict[int, dict]:
        if self._searched_at != _next_hook_id():
            self._searched_at = _next_hook_id()
            self._used.update({id(hooks): hooks for module in self._modules.values() for hooks in _hook_dicts(module)})
        return self._used

    def copy(self) -> _SavedHooks:
        return {key: dict(hooks) for key, hooks in self._used_dicts().items() if hooks}

    def restore(self, saved: _SavedHooks) -> None:
        for key, hooks in self._used_dicts().items():
            kept = saved.get(key, {})
            if hooks.keys() - kept.keys():
                self.removed_at = _next_hook_id()
            _replace_items(hooks, kept)
