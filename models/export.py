"""Exports a Hugging Face decoder with its cache through `torch.onnx.export(dynamo=True)`.

pip install ".[export]"
python -m models.export HuggingFaceTB/SmolLM2-135M-Instruct smollm2
"""

from __future__ import annotations

import argparse
from pathlib import Path

import torch
import transformers


class FlatCacheDecoder(torch.nn.Module):
    """Takes and returns the cache as plain tensors, which is all that ONNX can carry."""

    def __init__(self, model: transformers.PreTrainedModel) -> None:
        super().__init__()
        self.model = model

    def forward(
        self,
        input_ids: torch.Tensor,
        attention_mask: torch.Tensor,
        position_ids: torch.Tensor,
        past: list[torch.Tensor],
    ) -> tuple[torch.Tensor, ...]:
        cache = transformers.DynamicCache()
        for layer, (key, value) in enumerate(zip(past[::2], past[1::2], strict=True)):
            cache.update(key, value, layer)
        result = self.model(
            input_ids=input_ids,
            attention_mask=attention_mask,
            position_ids=position_ids,
            past_key_values=cache,
            use_cache=True,
        )
        return result.logits, *_flatten(result.past_key_values)


def _flatten(cache: transformers.DynamicCache) -> list[torch.Tensor]:
    return [tensor for layer in cache.layers for tensor in (layer.keys, layer.values)]


def export_decoder(model: transformers.PreTrainedModel, path: Path, opset: int = 18) -> None:
    # No example size is 0 or 1 and no two are equal, or the exporter would take that for a rule.
    batch, old, new = 2, 5, 3
    with torch.no_grad():
        cache = transformers.DynamicCache()
        model(torch.ones(batch, old, dtype=torch.int64), past_key_values=cache, use_cache=True)
    past = _flatten(cache)
    example = (
        torch.ones(batch, new, dtype=torch.int64),
        torch.ones(batch, old + new, dtype=torch.int64),
        torch.arange(old, old + new).repeat(batch, 1),
        past,
    )
    tokens = {0: "batch_size", 1: "sequence_length"}
    names = [f"{layer}.{kind}" for layer in range(len(past) // 2) for kind in ("key", "value")]
    torch.onnx.export(
        FlatCacheDecoder(model).eval(),
        example,
        path,
        dynamo=True,
        opset_version=opset,
        input_names=["input_ids", "attention_mask", "position_ids", *(f"past_key_values.{name}" for name in names)],
        output_names=["logits", *(f"present.{name}" for name in names)],
        dynamic_shapes=(
            tokens,
            {0: "batch_size", 1: "total_sequence_length"},
            tokens,
            [{0: "batch_size", 2: "past_sequence_length"}] * len(past),
        ),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("name", help="a model on the Hugging Face Hub, or a folder")
    parser.add_argument("folder", type=Path, help="receives model.onnx, the configuration and the tokenizer")
    parser.add_argument("--dtype", choices=["float32", "float16", "bfloat16"], default="float32")
    parser.add_argument("--attention", choices=["sdpa", "eager"], default="sdpa")
    parser.add_argument("--opset", type=int, default=18)
    args = parser.parse_args()

    model = transformers.AutoModelForCausalLM.from_pretrained(
        args.name, dtype=getattr(torch, args.dtype), attn_implementation=args.attention
    )
    args.folder.mkdir(parents=True, exist_ok=True)
    export_decoder(model, args.folder / "model.onnx", args.opset)
    model.config.save_pretrained(args.folder)
    model.generation_config.save_pretrained(args.folder)
    transformers.AutoTokenizer.from_pretrained(args.name).save_pretrained(args.folder)


if __name__ == "__main__":
    main()
