"""What holds for every op, from its definition alone."""

import pickle

import numpy as np
import pytest
from support import HAS_MKL, assert_close

import stratagemm as sg
from stratagemm.graph import op, reference
from stratagemm.graph.ops.sources import CONSTANT, INPUT
from stratagemm.graph.samples import Sample
from stratagemm.lowering.rules.context import RULES

OPS = [each for each in op.REGISTRY.values() if each not in (INPUT, CONSTANT)]


def agrees(sample, module):
    assert_close(module(*sample.inputs), reference.run(sample.graph, *sample.inputs)[0])


@pytest.mark.filterwarnings("ignore::stratagemm.UnusedLibraryWarning")
@pytest.mark.parametrize("definition", OPS, ids=str)
class TestEveryOp:
    def test_it_has_samples_that_use_it_and_a_way_to_run(self, definition):
        assert definition.samples
        for sample in map(Sample, definition.samples):
            assert definition in {node.op for node in sample.graph.live_nodes()}
        assert definition in RULES or definition.is_pointwise or definition.decompose

    def test_it_agrees_with_its_reference_before_and_after_saving(self, definition):
        libraries = ["llvm -libs=cblas", *["llvm -libs=mkl"] * HAS_MKL] if definition.is_for_libraries else []
        for sample in map(Sample, definition.samples):
            for target in ("llvm", *libraries):
                agrees(sample, module := sg.compile(sample.graph, target))
                agrees(sample, pickle.loads(pickle.dumps(module)))

    @pytest.mark.usefixtures("any_gpu")
    def test_it_runs_on_a_gpu(self, definition):
        sample = Sample(definition.samples[0])
        agrees(sample, sg.compile(sample.graph, "cuda"))

    def test_a_stray_attribute_is_not_accepted(self, definition):
        node = next(x for x in Sample(definition.samples[0]).graph.nodes if x.op is definition)
        assert definition.accepts(node.attributes)
        assert not definition.accepts({**node.attributes, "stray": 1})
        assert not any(definition.accepts({**node.attributes, key: [None]}) for key in node.attributes)


@pytest.fixture
def define(monkeypatch):
    monkeypatch.setattr(op, "REGISTRY", dict(op.REGISTRY))

    def cube(**more):
        definition = op.Op("cube", infer=lambda _, x: (x.shape, x.dtype), reference=lambda _, x: x**3, **more)
        return Sample(lambda s: s.graph.add(definition, s.numbers((3, 4))) + 1)

    return cube


def test_an_op_that_decomposes_needs_nothing_but_its_definition(define):
    sample = define(decompose=lambda _, x: x * x * x)
    agrees(sample, module := sg.compile(sample.graph))
    assert [node.chosen for node in module.explain().nodes] == ["pointwise.llvm"]


def test_an_op_without_a_rule_is_refused_by_name(define):
    with pytest.raises(sg.SelectionError, match="the op cube has no lowering rule"):
        sg.compile(define().graph)


def test_a_name_is_taken_once(define):
    define()
    with pytest.raises(sg.ArgumentError, match="already an op named 'cube'"):
        define()


def test_the_type_rule_runs_for_every_node():
    graph = sg.Graph()
    with pytest.raises(sg.ShapeError, match="add: it does not take these dtypes"):
        graph.add(op.named("add"), graph.constant(np.ones(2)), graph.constant(np.ones(2, "f4")))
