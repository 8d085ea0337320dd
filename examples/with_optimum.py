"""Generates for a left-padded batch with optimum. Works on a folder whether it is fused or not.

python examples/with_optimum.py smollm2-fused
"""

import sys

import onnxruntime
from optimum.onnxruntime import ORTModelForCausalLM
from transformers import AutoTokenizer

import ort_attention

PROMPTS = ["The capital of France is", "Water boils when it is heated to a temperature of about", "One, two,"]

options = ort_attention.register(onnxruntime.SessionOptions())
model = ORTModelForCausalLM.from_pretrained(sys.argv[1], session_options=options)
tokenizer = AutoTokenizer.from_pretrained(sys.argv[1], padding_side="left")
batch = tokenizer(PROMPTS, padding=True, return_tensors="pt")
for text in tokenizer.batch_decode(
    model.generate(**batch, max_new_tokens=16, do_sample=False), skip_special_tokens=True
):
    print(repr(text))
