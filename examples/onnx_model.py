"""An ONNX file from the hub: how alike three sentences are, by all-MiniLM-L6-v2.

It needs the `onnx` extra:  python examples/onnx_model.py
"""

import numpy as np

import trueno

# What the model's tokenizer makes of them.
SENTENCES = {
    "the cat is sleeping": [101, 1996, 4937, 2003, 5777, 102],
    "a kitten is asleep": [101, 1037, 18401, 2003, 6680, 102],
    "the market is closed": [101, 1996, 3006, 2003, 2701, 102],
}

net = trueno.onnx.load("Xenova/all-MiniLM-L6-v2/onnx/model.onnx")
print(*net.inputs, sep="\n")

ids = np.array(list(SENTENCES.values()))
outputs = net.run_sync(
    {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
)
vectors = outputs["last_hidden_state"].mean(1)
vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
for sentence, cosine in zip(SENTENCES, vectors @ vectors[0], strict=True):
    print(f"{cosine:.2f}  {sentence}")
