"""Models as both of PyTorch's exporters write them, against ONNX Runtime. `make test-exports` runs these."""

import os
import warnings

import numpy as np
import onnxruntime
import pytest

import stratagemm as sg

pytestmark = pytest.mark.skipif(not os.environ.get("TEST_EXPORTS"), reason="slow, and needs PyTorch")

SMALL = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 128}
# A small model of each family with random weights, and then real ones.
FAMILIES = {
    "bert": SMALL,
    "roberta": SMALL,
    "gpt2": {"n_embd": 64, "n_layer": 2, "n_head": 4},
    "llama": {**SMALL, "num_key_value_heads": 2},
    "vit": SMALL,
}
PRETRAINED = [
    "sentence-transformers/all-MiniLM-L6-v2",
    "distilbert/distilbert-base-uncased",
    "distilbert/distilgpt2",
    "facebook/dinov2-small",
]


def feeds(vision, batch, length):
    rng = np.random.default_rng(length)
    if vision:
        return {"pixel_values": rng.standard_normal((batch, 3, 224, 224), "f4")}
    mask = np.arange(length) < rng.integers(length // 2 + 1, length + 1, (batch, 1))
    return {"input_ids": rng.integers(5, 900, (batch, length)), "attention_mask": mask.astype("i8")}


def export(name, dynamo, path):
    import torch
    import transformers

    kind = transformers.AutoModelForCausalLM if "gpt2" in name or name == "llama" else transformers.AutoModel
    if name in FAMILIES:
        model = kind.from_config(transformers.AutoConfig.for_model(name, **FAMILIES[name]))
    else:
        model = kind.from_pretrained(name)
    model.config.use_cache, vision = False, model.main_input_name == "pixel_values"
    example = feeds(vision, 2, 9)

    class First(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = model

        def forward(self, inputs):
            return self.model(**dict(zip(example, inputs, strict=True)))[0]

    axes = {key: {0: "batch"} if vision else {0: "batch", 1: "length"} for key in example}
    dynamic = {"dynamic_shapes": [list(axes.values())]} if dynamo else {"dynamic_axes": axes}
    arguments = (list(map(torch.from_numpy, example.values())),)
    torch.onnx.export(First().eval(), arguments, path, input_names=list(example), dynamo=dynamo, **dynamic)
    return vision


@pytest.mark.parametrize("dynamo", [False, True])
@pytest.mark.parametrize("name", [*FAMILIES, *PRETRAINED])
def test_it_matches_and_its_attention_is_fused(name, dynamo, tmp_path):
    path = str(tmp_path / "model.onnx")
    with warnings.catch_warnings(action="ignore"):
        vision = export(name, dynamo, path)
    module, session = sg.compile(sg.from_onnx(path)), onnxruntime.InferenceSession(path)
    for batch, length in ((1, 1), (2, 9), (3, 70)):
        expected = session.run(None, feeds(vision, batch, length))[0]
        assert np.linalg.norm(module(**feeds(vision, batch, length)) - expected) < 1e-5 * np.linalg.norm(
            expected
        )
    ops = {node.op for node in module.explain().nodes}
    assert "attention" in ops
    assert not ops & {"softmax", "reduce"}
