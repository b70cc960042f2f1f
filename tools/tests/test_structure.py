import ast
import graphlib
import re

import pytest
import torch
from torchmetrics import SumMetric

import tree
import upstream

LAYERS = ("callbacks", "tuner", "tuner._batch_size", "tuner._lr", "tuner._trial", "loops", "utilities")
# stock's callbacks, which any layer may import. The two finders are not among them, since they call the tuner
STOCK_CALLBACKS = {
    f"callbacks.{name}"
    for name in (
        "callback",
        "checkpoint",
        "early_stopping",
        "finetuning",
        "gradient_accumulation_scheduler",
        "lambda_function",
        "model_checkpoint",
        "on_exception_checkpoint",
        "progress.tqdm_progress",
        "weight_averaging",
    )
}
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
    if module == "tuner.report":  # plain data, and its plots
        return LAYERS.index("tuner._trial")
    return max((index for index, name in enumerate(LAYERS) if f"{module}.".startswith(f"{name}.")), default=None)


GRAPH = {name: set(imports(ast.parse(source).body)) for name, source in SOURCES.items()}


@pytest.mark.parametrize("module", SOURCES)
def test_imports_point_down_and_stand_at_the_top(module):
    if layer(module) is not None:
        assert [other for other in GRAPH[module] - STOCK_CALLBACKS if layer(other) in range(layer(module))] == []
    if module.startswith("tuner._batch_size"):
        assert [other for other in GRAPH[module] if other.startswith("tuner._lr")] == []
    functions = (node for node in ast.walk(ast.parse(SOURCES[module])) if isinstance(node, ast.FunctionDef))
    assert [name for function in functions for name in imports(ast.walk(function))] == []


def attributes(module):
    return [node for node in ast.walk(ast.parse(SOURCES[module])) if isinstance(node, ast.Attribute)]


def test_no_layer_reaches_up_through_the_package():
    users = {module for module in SOURCES if "pl.callbacks" in map(ast.unparse, attributes(module))}
    assert [module for module in users if layer(module) != 0] == []


def test_one_function_swaps_callbacks():
    def swaps(module):
        stores = (node.attr for node in attributes(module) if isinstance(node.ctx, ast.Store))
        return "callbacks" in stores or re.search(r'callbacks=\[\]|trainer, "callbacks"', SOURCES[module])

    assert list(filter(swaps, SOURCES)) == ["utilities._state.snapshot"]


def test_private_names_of_other_libraries_stay_in_the_internals():
    model = torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    owners = (torch, model, model.weight, optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 1), SumMetric())
    private = {name for owner in owners for name in dir(owner) if re.match("_[a-zA-Z]", name)}
    for module in (module for module in SOURCES if not module.startswith("utilities._compat.")):
        used = {node.attr for node in attributes(module) if ast.unparse(node.value) != "self"}
        assert used & private == set(), module
        assert not re.search(r"^(from|import) torch\S*( import .*)?[. ]_", SOURCES[module], re.MULTILINE), module


def test_no_cycle():
    assert set(graphlib.TopologicalSorter(GRAPH).static_order()) >= set(SOURCES)


def test_built_files_have_upstreams_licence_header(stock):
    header = (stock / "lightning/pytorch/tuner/tuning.py").read_text().split("\nfrom ")[0]
    assert [path for path in tree.modules() if not tree.module_text(path, stock.parent).startswith(header)] == []
