"""Generates with onnxruntime-genai. `fuse` has named our library in genai_config.json, so nothing here is ours.

python examples/with_genai.py smollm2-genai-fused
"""

import sys

import onnxruntime_genai as genai

model = genai.Model(sys.argv[1])
tokenizer = genai.Tokenizer(model)
parameters = genai.GeneratorParams(model)
parameters.set_search_options(max_length=32, do_sample=False)
generator = genai.Generator(model, parameters)
generator.append_tokens(tokenizer.encode("The capital of France is"))
while not generator.is_done():
    generator.generate_next_token()
print(repr(tokenizer.decode(generator.get_sequence(0))))
