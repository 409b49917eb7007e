"""The package's layers. Imports in functions and under TYPE_CHECKING count like any other."""

import graphlib

import pytest

grimp = pytest.importorskip("grimp")

# Each may import those after it. The public functions' modules are at the level of `...`.
LAYERS = ["_routing", "_backend", "_compile", "distributed", ..., "_trace", "_eager"]


@pytest.fixture(scope="module")
def graph():
    return grimp.build_graph("attnc", include_external_packages=True, cache_dir=None)


def reached_from(graph, package):
    return graph.find_upstream_modules(package, as_package=True)


def test_no_import_cycle(graph):
    imports = {name: graph.find_modules_directly_imported_by(name) for name in graph.modules}
    graphlib.TopologicalSorter(imports).prepare()  # its error lists the cycle


def test_the_formulas_import_no_torch(graph):
    reached = reached_from(graph, "attnc._ir")
    assert "torch" not in reached
    assert {name for name in reached if name.startswith("attnc")} == {"attnc._errors"}


def test_no_layer_imports_one_above_it(graph):
    named = {f"attnc.torch.{name}" for name in LAYERS if name is not ...}
    public = graph.find_children("attnc.torch") - named
    layers = [
        grimp.Layer(*(public if name is ... else [f"attnc.torch.{name}"]), independent=False)
        for name in LAYERS
    ]
    assert not graph.find_illegal_dependencies_for_layers(layers)
