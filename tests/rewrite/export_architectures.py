"""Exports tiny, randomly initialised transformers of many architectures, for test_pretrained.py.

The two exporters need different releases of transformers, so run it once in an environment for each:

python -m tests.rewrite.export_architectures optimum FOLDER   # pip install optimum-onnx
python -m tests.rewrite.export_architectures dynamo FOLDER    # pip install ".[export]"
"""

import argparse
import logging
import shutil
import warnings
from pathlib import Path

import torch
import transformers

TINY = {
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "intermediate_size": 96,
    "vocab_size": 96,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "initializer_range": 0.2,
}
GROUPED = {"num_key_value_heads": 2, "head_dim": 16}
SEQ2SEQ = {"decoder_layers": 2, "decoder_attention_heads": 4, "encoder_ffn_dim": 96, "decoder_ffn_dim": 96}
LATENT = {
    "num_key_value_heads": 4,
    "kv_lora_rank": 16,
    "q_lora_rank": 24,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 8,
    "v_head_dim": 16,
    "first_k_dense_replace": 2,
}
LONG_ROPE = {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [4.0] * 8}
MIXED = {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
IMAGE = {"image_size": 32, "patch_size": 8}
WINDOWS = {"image_size": 64, "embed_dim": 16, "depths": [2], "num_heads": [2], "window_size": 4}
STAGES = {"num_encoder_blocks": 2, "depths": [1, 1], "sr_ratios": [4, 1]}
AUDIO = {"conv_dim": [16] * 7}

LIKE_LLAMA = ("apertus", "ernie4_5", "exaone4", "glm4", "granite", "nanochat", "nemotron", "smollm3", "starcoder2")
LIKE_BERT = ("albert", "convbert", "electra", "eurobert", "mobilebert", "nomic_bert", "roberta", "xlm")

# name: (model type, task, what differs from TINY)
DECODER, ENCODER, TRANSLATOR = "text-generation-with-past", "feature-extraction", "text2text-generation-with-past"
ARCHITECTURES = {
    "optimum": {
        "bloom": ("bloom", DECODER, {}),
        "codegen": ("codegen", DECODER, {"rotary_dim": 8}),
        "falcon": ("falcon", DECODER, {}),
        "falcon-alibi": ("falcon", DECODER, {"alibi": True, "multi_query": False}),
        "gpt_bigcode": ("gpt_bigcode", DECODER, {}),
        "gpt_neo": ("gpt_neo", DECODER, {"attention_types": [[["global", "local"], 1]], "num_layers": 2}),
        "gpt_neox": ("gpt_neox", DECODER, {}),
        "mpt": ("mpt", DECODER, {}),
        "opt": ("opt", DECODER, {"ffn_dim": 96, "word_embed_proj_dim": 64}),
        "olmo2": ("olmo2", DECODER, GROUPED),
        "cohere": ("cohere", DECODER, {"num_key_value_heads": 2, "use_qk_norm": True}),
        "gemma3": ("gemma3_text", DECODER, GROUPED | MIXED),
        "glm": ("glm", DECODER, GROUPED),
        "deepseek_v3": ("deepseek_v3", DECODER, LATENT),
        "qwen3_moe": ("qwen3_moe", DECODER, GROUPED | {"num_experts": 4, "num_experts_per_tok": 2}),
        "stablelm": ("stablelm", DECODER, {"num_key_value_heads": 2}),
        "bert": ("bert", ENCODER, {}),
        "deberta-v2": ("deberta-v2", ENCODER, {"relative_attention": True, "pos_att_type": ["p2c", "c2p"]}),
        "distilbert": ("distilbert", ENCODER, {"hidden_dim": 96}),
        "modernbert": ("modernbert", ENCODER, {"local_attention": 8, "cls_token_id": 1, "sep_token_id": 2}),
        "mpnet": ("mpnet", ENCODER, {}),
        "roformer": ("roformer", ENCODER, {}),
        "vit": ("vit", ENCODER, IMAGE),
        "swin": ("swin", ENCODER, WINDOWS),
        "wav2vec2": ("wav2vec2", ENCODER, AUDIO),
        "clip": ("clip", ENCODER, {"text_config": TINY, "vision_config": TINY | IMAGE}),
        "swinv2": ("swinv2", ENCODER, WINDOWS),
        "segformer": ("segformer", ENCODER, STAGES | {"hidden_sizes": [16, 32], "num_attention_heads": [1, 2]}),
        "pvt": ("pvt", ENCODER, {"image_size": 64, "num_attention_heads": [1, 2, 5, 8], "depths": [1] * 4}),
        "levit": ("levit", ENCODER, {"num_attention_heads": [4, 8, 12], "depths": [1, 1, 1]}),
        "mobilevit": ("mobilevit", ENCODER, {"image_size": 64}),
        "yolos": ("yolos", ENCODER, {"image_size": [32, 32], "patch_size": 8}),
        "hubert": ("hubert", ENCODER, AUDIO),
        "wavlm": ("wavlm", ENCODER, AUDIO),
        "wav2vec2-conformer": ("wav2vec2-conformer", ENCODER, AUDIO),
        "sew-d": ("sew-d", ENCODER, {"conv_dim": [16] * 13}),
        "ast": ("audio-spectrogram-transformer", ENCODER, {"max_length": 64, "num_mel_bins": 32}),
        "bart": ("bart", TRANSLATOR, SEQ2SEQ),
        "marian": ("marian", TRANSLATOR, SEQ2SEQ | {"decoder_start_token_id": 0, "decoder_vocab_size": 96}),
        "m2m_100": ("m2m_100", TRANSLATOR, SEQ2SEQ),
        "t5": ("t5", TRANSLATOR, {"d_kv": 16, "d_ff": 96, "num_decoder_layers": 2, "decoder_start_token_id": 0}),
    },
    "dynamo": {
        **{name: (name, DECODER, GROUPED) for name in LIKE_LLAMA},
        **{name: (name, ENCODER, {}) for name in LIKE_BERT},
        "bloom": ("bloom", DECODER, {}),
        "falcon": ("falcon", DECODER, {}),
        "gpt2": ("gpt2", DECODER, {}),
        "falcon-grouped": ("falcon", DECODER, {"new_decoder_architecture": True, "num_kv_heads": 2}),
        "gpt_neox": ("gpt_neox", DECODER, {}),
        "gemma3": ("gemma3_text", DECODER, GROUPED | MIXED | {"sliding_window": 4096}),
        "cohere2": ("cohere2", DECODER, GROUPED | MIXED),
        "deepseek_v3": ("deepseek_v3", DECODER, LATENT),
        "phi3-longrope": ("phi3", DECODER, {"rope_parameters": LONG_ROPE, "original_max_position_embeddings": 16}),
        "qwen3-bfloat16": ("qwen3", DECODER, GROUPED | {"dtype": "bfloat16"}),
        "gemma2-float16": ("gemma2", DECODER, GROUPED | MIXED | {"dtype": "float16", "attn_implementation": "eager"}),
        "qwen2_vl-text": (
            "qwen2_vl_text",
            ENCODER,
            GROUPED | {"rope_parameters": {"rope_type": "default", "mrope_section": [2, 3, 3]}},
        ),
        "bert": ("bert", ENCODER, {}),
        "modernbert": ("modernbert", ENCODER, {"local_attention": 8, "cls_token_id": 1, "sep_token_id": 2}),
    },
}


def build(model_type, task, changes):
    config_class = transformers.CONFIG_MAPPING[model_type]
    names = config_class.attribute_map
    config = config_class(**{names.get(name, name): value for name, value in (TINY | changes).items()})
    auto = {
        DECODER: transformers.AutoModelForCausalLM,
        TRANSLATOR: transformers.AutoModelForSeq2SeqLM,
    }
    torch.manual_seed(0)
    return auto.get(task, transformers.AutoModel).from_config(config).eval()


class Encoder(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, input_ids, attention_mask):
        return self.model(input_ids=input_ids, attention_mask=attention_mask, use_cache=False).last_hidden_state


def export_with_dynamo(model, task, folder):
    from models.export import export_decoder

    folder.mkdir(parents=True)
    if task == DECODER:
        return export_decoder(model, folder / "model.onnx")
    example = tuple(torch.ones(2, 5, dtype=torch.int64) for _ in range(2))
    shapes = [{0: "batch_size", 1: "sequence_length"}] * 2
    return torch.onnx.export(Encoder(model).eval(), example, folder / "model.onnx", dynamo=True, dynamic_shapes=shapes)


def export_with_optimum(model, task, folder):
    from optimum.exporters.onnx import onnx_export_from_model

    onnx_export_from_model(model, folder, task=task, do_validation=False)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("exporter", choices=ARCHITECTURES)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", help="default: all that are not in the folder yet")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    export = export_with_dynamo if args.exporter == "dynamo" else export_with_optimum
    for name in args.names or ARCHITECTURES[args.exporter]:
        model_type, task, changes = ARCHITECTURES[args.exporter][name]
        folder = args.folder / f"{name}-{args.exporter}"
        if folder.exists():
            continue
        try:
            export(build(model_type, task, changes), task, folder)
            print(f"exported {name}", flush=True)
        except Exception as error:  # one exporter's fault should not cost the other architectures
            shutil.rmtree(folder, ignore_errors=True)
            if args.names:
                raise
            print(f"could not export {name}: {type(error).__name__}: {str(error)[:200]}", flush=True)


if __name__ == "__main__":
    main()
