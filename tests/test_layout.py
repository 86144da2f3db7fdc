"""The package keeps to its layers, and private torch APIs and collectives keep to theirs."""

import ast
import collections
import graphlib
import re
from pathlib import Path

import pytest

import surestep

PACKAGE = Path(surestep.__file__).parent
LAYERS = ["formats", "_torch", "runtime", "calculus", "kernels", "distributed", "gradients", "optim", "loss"]
LAYERS += ["checkpoint", "snapshot", "engine", "plugins", "saving", "guard", "diagnose", "steps", "run", "integrations"]
LAYERS += ["compat", "_api", "watch", "cli", "__main__", "__init__"]
NAMED_TUPLE_API = {"_replace", "_asdict", "_fields", "_make"}
ENGINES_OWN = re.compile(r"(\b|_)(engine|training)\b")
COLLECTIVES = re.compile(
    r"(all_(reduce|gather|to_all)|reduce_scatter)(_single|_object|_tensor|_into_tensor)?|broadcast(_object_list)?"
    r"|barrier|i?send|i?recv|batch_isend_irecv|(gather|scatter)_object(_list)?|new_group|full_tensor|redistribute"
)


def is_private(name):
    return name.startswith("_") and not name.endswith("__") and name not in NAMED_TUPLE_API


def imported(node):
    if isinstance(node, ast.ImportFrom):
        return [f"{'.' * node.level}{node.module}.{alias.name}" for alias in node.names]
    return [alias.name for alias in node.names] if isinstance(node, ast.Import) else []


def faults(source, layer):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ImportFrom) and (node.module == "surestep" or node.level):
            yield "an import that hides its layer"
            continue
        for root, *path in (name.split(".") for name in imported(node)):
            if root == "surestep" and (not path or LAYERS.index(path[0]) > LAYERS.index(layer)):
                yield "an import from below"
            if root == "torch" and any(map(is_private, path)) and layer != "_torch":
                yield "a private member"
            if root == "torch" and path in (["distributed"], ["distributed", "gather"]) and layer != "distributed":
                yield "a collective"
            if root == "torch" and path and COLLECTIVES.fullmatch(path[-1]) and layer != "distributed":
                yield "a collective"
        is_write = isinstance(node, ast.Attribute) and not isinstance(node.ctx, ast.Load)
        if is_write and layer != "engine" and ENGINES_OWN.search(ast.unparse(node.value)):
            yield "a write to the engine"
        owner = name = None
        if isinstance(node, ast.Attribute):
            owner, name = ast.unparse(node.value), node.attr
        elif isinstance(node, ast.Call) and ast.unparse(node.func) in ("getattr", "setattr", "hasattr"):
            owner, name = ast.unparse(node.args[0]), getattr(node.args[1], "value", "")
        if isinstance(name, str):
            if (
                (is_private(name) or name == "__dict__")
                and owner not in ("self", "cls", "super()")
                and layer != "_torch"
            ):
                yield "a private member"
            if COLLECTIVES.fullmatch(name) and layer != "distributed":
                yield "a collective"


def test_the_package_keeps_its_layers():
    paths = [path.relative_to(PACKAGE) for path in PACKAGE.rglob("*.py")]
    found = {path: list(faults((PACKAGE / path).read_text(), path.parts[0].removesuffix(".py"))) for path in paths}
    assert (len(found) > 50, {path: each for path, each in found.items() if each}) == (True, {})


def test_no_modules_import_each_other():
    modules = {".".join(("surestep", *p.relative_to(PACKAGE).with_suffix("").parts)): p for p in PACKAGE.rglob("*.py")}
    modules = {name.removesuffix(".__init__"): path for name, path in modules.items()}
    graph = {}
    for name, path in modules.items():
        names = [each for node in ast.walk(ast.parse(path.read_text())) for each in imported(node)]
        graph[name] = {each if each in modules else each.rpartition(".")[0] for each in names} & modules.keys() - {name}
    assert set(graphlib.TopologicalSorter(graph).static_order()) == modules.keys()


def test_no_folder_has_more_than_20_files():
    counts = collections.Counter(path.parent for path in PACKAGE.rglob("*.py"))
    assert {folder.name: count for folder, count in counts.items() if count > 20} == {}


@pytest.mark.parametrize(
    ("source", "fault"),
    [
        ("from surestep import Adan", "an import that hides its layer"),
        ("from ..steps import base", "an import that hides its layer"),
        ("import surestep.steps.base", "an import from below"),
        ("from torch.utils._pytree import tree_map", "a private member"),
        ("torch._foreach_add_(a, b)", "a private member"),
        ("getattr(tensor, '_version')", "a private member"),
        ("optimizer.__dict__.update(a)", "a private member"),
        ("torch.distributed.all_reduce(a)", "a collective"),
        ("from torch.distributed import broadcast", "a collective"),
        ("loss.full_tensor()", "a collective"),
        ("self._engine.overflow = None", "a write to the engine"),
        ("training.step.is_open |= True", "a write to the engine"),
    ],
)
def test_each_kind_of_fault_is_seen(source, fault):
    assert list(faults(source, "guard")) == [fault]
