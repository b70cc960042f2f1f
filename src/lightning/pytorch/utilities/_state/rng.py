# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""Reads and sets the state of random generators."""

import random
import sys
from typing import Any, Optional, Union

import torch

_GeneratorStates = Union[dict[str, Any], list[Any]]  # by path, or before 2.6.6+tuner.4 in the order of the walk


def _is_generator(value: Any) -> bool:
    return isinstance(value, torch.Generator) or type(value) is random.Random or _is_numpy_generator(value)


def _is_numpy_generator(value: Any) -> bool:
    return type(value).__name__ in ("RandomState", "Generator") and type(value).__module__.startswith("numpy.random")


def _generator_state(generator: Any) -> Any:
    if isinstance(generator, torch.Generator):
        return generator.get_state()
    if hasattr(generator, "getstate"):
        return generator.getstate()
    return generator.get_state(legacy=False) if hasattr(generator, "get_state") else generator.bit_generator.state


def _plain_state(state: Any) -> Any:
    """Converts NumPy's arrays in a generator state to lists, which NumPy accepts and a checkpoint can hold."""
    if isinstance(state, dict):
        return {key: _plain_state(value) for key, value in state.items()}
    return state.tolist() if type(state).__module__ == "numpy" else state


def _set_generator_state(generator: Any, state: Any) -> Any:
    if isinstance(generator, torch.Generator):
        generator.set_state(state.cpu())
    elif hasattr(generator, "setstate"):
        generator.setstate((state[0], tuple(state[1]), state[2]))
    elif hasattr(generator, "set_state"):
        generator.set_state(state)
    else:
        generator.bit_generator.state = state
    return generator


def _generator_states(generators: dict[str, Any]) -> _GeneratorStates:
    return {path: _plain_state(_generator_state(generator)) for path, generator in generators.items()}


def _set_generator_states(generators: dict[str, Any], states: _GeneratorStates) -> set[str]:
    """Returns the paths of the states that have found no generator."""
    if isinstance(states, list):
        states = dict(zip(generators, states)) if len(states) == len(generators) else {}
    for path in states.keys() & generators.keys():
        _set_generator_state(generators[path], states[path])
    return states.keys() - generators.keys()


def _global_generators() -> dict[str, Any]:
    generators = {"torch": torch.default_generator, "python": random}
    if "numpy" in sys.modules:
        generators["numpy"] = sys.modules["numpy"].random
    return generators


def _device_api(device: Optional[torch.device]) -> Any:
    api = None if device is None or device.type == "cpu" else getattr(torch, device.type, None)
    return api if hasattr(api, "get_rng_state") else None


def _device_arguments(device: Any) -> tuple[Any, ...]:
    return () if device.type == "mps" else (device,)  # there is one such device, which torch 2.1 takes no argument for


class _RNGState:
    """Saves the state of the global generators.

    Of the accelerators it reads the given device only, which starts no other.

    """

    def __init__(self, device: Optional[torch.device] = None) -> None:
        self.device = device
        self.states = {name: _generator_state(generator) for name, generator in _global_generators().items()}
        if device is not None and (api := _device_api(device)) is not None:
            self.states[device.type] = api.get_rng_state(*_device_arguments(device))

    def restore(self) -> None:
        for name, generator in _global_generators().items():
            if name in self.states:
                _set_generator_state(generator, self.states[name])
        device = self.device
        if device is not None and device.type in self.states:
            _device_api(device).set_rng_state(self.states[device.type].cpu(), *_device_arguments(device))

    def state_dict(self) -> dict[str, Any]:
        return _plain_state(self.states)

    def load_state_dict(self, states: dict[str, Any]) -> None:
        self.states = states
        self.restore()
