import ast
import graphlib

import pytest

import tree
import upstream

LAYERS = ("callbacks", "tuner", "tuner._batch_size", "tuner._lr", "tuner._trial", "loops", "utilities")
# trials have callbacks of their own, and both they and a resume show progress
BASES = {"callbacks.callback", "callbacks.lambda_function", "callbacks.progress.tqdm_progress"}
PREFIX = "lightning.pytorch."
SOURCES = {
    path[len(f"src/{PREFIX}") : -len(".py")].replace("/", "."): (upstream.ROOT / path).read_text()
    for path in tree.modules()
}


def imports(nodes):
    for node in nodes:
        if isinstance(node, ast.ImportFrom) and node.module.startswith(PREFIX):
            module = node.module[len(PREFIX) :]
            yield from (
                f"{module}.{name.name}" if f"{module}.{name.name}" in SOURCES else module for name in node.names
            )


def layer(module):
    if module in ("tuner.report", "tuner._plot"):  # plain data, and its plots
        return LAYERS.index("tuner._trial")
    return max((index for index, name in enumerate(LAYERS) if f"{module}.".startswith(f"{name}.")), default=None)


GRAPH = {name: set(imports(ast.parse(source).body)) for name, source in SOURCES.items()}


@pytest.mark.parametrize("module", SOURCES)
def test_imports_point_down_and_stand_at_the_top(module):
    if layer(module) is not None:
        assert [other for other in GRAPH[module] - BASES if layer(other) in range(layer(module))] == []
    if module.startswith("tuner._batch_size"):
        assert [other for other in GRAPH[module] if other.startswith("tuner._lr")] == []
    functions = (node for node in ast.walk(ast.parse(SOURCES[module])) if isinstance(node, ast.FunctionDef))
    assert [name for function in functions for name in imports(ast.walk(function))] == []


def test_no_cycle():
    assert set(graphlib.TopologicalSorter(GRAPH).static_order()) >= set(SOURCES)


def test_built_files_have_upstreams_licence_header(stock):
    header = (stock / "lightning/pytorch/tuner/tuning.py").read_text().split("\nfrom ")[0]
    assert [path for path in tree.modules() if not tree.module_text(path, stock.parent).startswith(header)] == []
