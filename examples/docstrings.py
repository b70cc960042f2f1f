"""Texts of uneven length that need no download: the docstrings of Python's standard library."""

import importlib
import inspect

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
MODULES = ("os", "operator", "math", "inspect", "statistics", "codecs")


def functions() -> list[tuple[str, str, str]]:
    """Returns the module, the name and the docstring of each function."""
    return [
        (module, name, doc)
        for module in MODULES
        for name, member in inspect.getmembers(importlib.import_module(module), inspect.isroutine)
        if (doc := inspect.getdoc(member))
    ]
