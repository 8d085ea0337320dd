"""Exports tiny, randomly initialised parts of diffusion and vision-language pipelines, for test_pretrained.py.

pip install ".[export]" diffusers
python -m tests.rewrite.export_pipelines FOLDER
"""

import argparse
import warnings
from pathlib import Path

import diffusers
import torch
import transformers

from tests.rewrite.export_architectures import GROUPED, IMAGE, TINY

HEADS = {"num_layers": 2, "attention_head_dim": 16, "num_attention_heads": 2, "sample_size": 16, "patch_size": 2}
LATENT, TEXT, BATCH = {0: "batch", 2: "height", 3: "width"}, {0: "batch", 1: "tokens"}, {0: "batch"}


def latent(*more):
    """Each input is an example and its dynamic axes."""
    return {"hidden_states": (torch.randn(2, 4, *more, 16, 16), BATCH), "timestep": (torch.tensor([3.0, 9.0]), BATCH)}


def prompt(name="encoder_hidden_states"):
    return {name: (torch.randn(2, 7, 32), TEXT)}


def tokens(name):
    return {name: (torch.ones(2, 21, dtype=torch.int64), TEXT)}


def stable_diffusion_3():
    sizes = {"joint_attention_dim": 32, "caption_projection_dim": 32, "pooled_projection_dim": 32}
    model = diffusers.SD3Transformer2DModel(**HEADS, **sizes, in_channels=4, out_channels=4, qk_norm="rms_norm")
    return model, latent() | prompt() | {"pooled_projections": (torch.randn(2, 32), BATCH)}, {}


def pixart():
    """With any free size, ONNX Runtime cannot load the export."""
    model = diffusers.PixArtTransformer2DModel(**HEADS, cross_attention_dim=32, caption_channels=32)
    inputs = latent() | prompt() | {"encoder_attention_mask": (torch.ones(2, 7, dtype=torch.int64), TEXT)}
    inputs = {name: (example, {}) for name, (example, _) in inputs.items()}
    return model, inputs, {"added_cond_kwargs": {}}


def dit():
    return diffusers.DiTTransformer2DModel(**HEADS), latent() | {"class_labels": (torch.tensor([1, 2]), BATCH)}, {}


def wan():
    sizes = {"in_channels": 4, "out_channels": 4, "text_dim": 32, "ffn_dim": 32, "rope_max_seq_len": 32}
    model = diffusers.WanTransformer3DModel(num_layers=2, num_attention_heads=2, attention_head_dim=24, **sizes)
    return model, latent(3) | prompt(), {}


def vae_decoder():
    return diffusers.AutoencoderKL().decoder, {"sample": (torch.randn(2, 4, 8, 6), LATENT)}, {}


def paligemma():
    vision = TINY | IMAGE | {"model_type": "siglip_vision_model", "projection_dim": 64}
    text = TINY | GROUPED | {"model_type": "gemma"}
    config = transformers.PaliGemmaConfig(
        text_config=text, vision_config=vision, image_token_index=95, projection_dim=64
    )
    inputs = tokens("input_ids") | tokens("attention_mask") | tokens("token_type_ids")
    return transformers.PaliGemmaModel(config), inputs, {"use_cache": False}


def qwen2_5_vl_vision():
    """The windows follow from the image's grid, which the export fixes."""
    sizes = {"depth": 2, "hidden_size": 64, "num_heads": 4, "intermediate_size": 96, "out_hidden_size": 64}
    config = transformers.Qwen2_5_VLVisionConfig(**sizes, patch_size=2, window_size=8, fullatt_block_indexes=[1])
    model = transformers.Qwen2_5_VisionTransformerPretrainedModel(config)
    return model, {"hidden_states": (torch.randn(48, 24), {})}, {"grid_thw": torch.tensor([[1, 8, 6]])}


def longformer():
    model = transformers.LongformerModel(transformers.LongformerConfig(**TINY, attention_window=8))
    inputs = tokens("input_ids") | tokens("attention_mask") | tokens("global_attention_mask")
    inputs["global_attention_mask"][0][:, 1:] = 0
    return model, inputs, {}


PARTS = {
    "torchscript": (stable_diffusion_3, pixart, dit, vae_decoder, qwen2_5_vl_vision, longformer),
    "dynamo": (paligemma, wan),
}


class Positional(torch.nn.Module):
    def __init__(self, model, names, fixed):
        super().__init__()
        self.model, self.names, self.fixed = model, names, fixed

    def forward(self, *inputs):
        result = self.model(**dict(zip(self.names, inputs, strict=True)), **self.fixed)
        return result if isinstance(result, torch.Tensor) else result[0]


def export(part, exporter, path):
    torch.manual_seed(0)
    model, inputs, fixed = part()
    example, axes = zip(*inputs.values(), strict=True)
    shapes = (
        {"dynamic_shapes": (axes,)} if exporter == "dynamo" else {"dynamic_axes": dict(zip(inputs, axes, strict=True))}
    )
    module, names = Positional(model, list(inputs), fixed).eval(), list(inputs)
    path.parent.mkdir(parents=True, exist_ok=True)
    torch.onnx.export(module, example, path, input_names=names, dynamo=exporter == "dynamo", opset_version=18, **shapes)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    warnings.simplefilter("ignore")
    for exporter, parts in PARTS.items():
        for part in parts:
            if not (path := folder / f"{part.__name__}-{exporter}" / "model.onnx").exists():
                export(part, exporter, path)


if __name__ == "__main__":
    main()
