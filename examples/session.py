"""Runs a fused decoder in a plain `onnxruntime.InferenceSession`.

python examples/session.py fused/model.onnx
"""

import sys

import numpy as np
import onnxruntime

import ort_attention

options = onnxruntime.SessionOptions()
ort_attention.register(options)
session = onnxruntime.InferenceSession(sys.argv[1], options)

# From here on nothing is ours: the model has the inputs and outputs that it was exported with.
tokens = np.array([[1, 2, 3, 4]])
feeds = {"input_ids": tokens, "attention_mask": np.ones_like(tokens), "position_ids": np.arange(4)[None]}
for past in session.get_inputs():
    if past.name.startswith("past_key_values"):
        feeds[past.name] = np.zeros((1, past.shape[1], 0, past.shape[3]), np.float32)
(logits,) = session.run(["logits"], feeds)
print("next token:", logits[0, -1].argmax())
