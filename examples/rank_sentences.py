"""Embeds sentences with all-MiniLM-L6-v2 and ranks them against a question.

It needs `pip install onnx huggingface_hub tokenizers`, and downloads 90 MB the first time.
"""

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Padding, Tokenizer

import stratagemm as sg

MODEL = "Xenova/all-MiniLM-L6-v2"
QUESTION = "How can I make my program run faster?"
SENTENCES = [
    "The cat slept on the warm windowsill all afternoon.",
    "Profile the code first, and then optimise its slowest loop.",
    "Bread rises faster in a warm kitchen.",
    "The train to the coast leaves at nine.",
]

tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
tokenizer.padding = Padding()
module = sg.compile(sg.from_onnx(hf_hub_download(MODEL, "onnx/model.onnx")))


@sg.jit
def similarities(states, mask):
    """The cosine between the first text's mean token and each other's."""
    pooled = (states * mask[..., None].astype(states.dtype)).sum(axis=1)
    unit = pooled / sg.sqrt((pooled * pooled).sum(axis=-1, keepdims=True))
    return unit[1:] @ unit[0]


encoded = tokenizer.compile().encode_batch([QUESTION, *SENTENCES])
ids, mask = np.array([text.ids for text in encoded]), np.array([text.attention_mask for text in encoded])
scores = similarities(module(input_ids=ids, attention_mask=mask, token_type_ids=np.zeros_like(ids)), mask)

print(module.explain(batch_size=len(ids), sequence_length=ids.shape[1]), QUESTION, sep="\n\n")
for index in np.argsort(-scores):
    print(f"{scores[index]:6.3f}  {SENTENCES[index]}")
assert scores.argmax() == 1
