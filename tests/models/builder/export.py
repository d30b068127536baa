"""Builds the models again: `python -m tests.models.builder.export [NAME ...]`.

It needs torch, transformers and onnxruntime-genai, whose release 0.18 wrote the present files.

onnxruntime's CPU provider cannot run most builds for CUDA, and by default it rounds the activations
of int4 builds to 8 bits. So the expected logits come from a reference: the same checkpoint
and quantisation, built for the CPU with float32 activations.
"""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import onnxruntime_genai.models
import safetensors.torch
import tokenizers
import torch
import transformers

from tests.models.builder import BLOCK, FOLDER, HEAD, VOCABULARY, WINDOW, logits_of

sys.path += onnxruntime_genai.models.__path__  # The builder imports its modules by bare names.
import builder

COMMON = {
    "num_hidden_layers": 2,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": HEAD,
    "vocab_size": VOCABULARY,
    "max_position_embeddings": 32,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
# Pre-packed weights need rows of a multiple of 64, and their order only shows in longer ones.
WIDE = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
WINDOWED = {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
LFM2 = {"layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False}
QWEN3_5 = {
    "layer_types": ["linear_attention", "full_attention"],
    "rms_norm_eps": 1e-2,  # With less, the norm of a nearly empty state magnifies any rounding.
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e4,
        "partial_rotary_factor": 1.0,
        "mrope_section": [3, 3, 2],
        "mrope_interleaved": True,
    },
}
LONG_ROPE = {  # The steps cross from the short factors to the long ones.
    "original_max_position_embeddings": 8,
    "rope_parameters": {
        "rope_type": "longrope",
        "type": "longrope",
        "rope_theta": 1e4,
        "short_factor": [1.0] * 8,
        "long_factor": [2.0] * 8,
    },
}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
FAMILIES = {
    "llama": ("llama", WIDE),
    "phi3": ("phi3", {"original_max_position_embeddings": 32}),
    "phi3long": ("phi3", LONG_ROPE),
    "qwen3": ("qwen3", {}),
    "qwen3.5": ("qwen3_5", QWEN3_5),
    "qwen3.5moe": (
        "qwen3_5_moe",
        WIDE | QWEN3_5 | EXPERTS | {"shared_expert_intermediate_size": 32},
    ),
    "gemma2": ("gemma2", WINDOWED | {"query_pre_attn_scalar": HEAD, "attn_logit_softcapping": 2.0}),
    "gemma3": ("gemma3_text", WINDOWED | {"query_pre_attn_scalar": HEAD}),
    "lfm2": ("lfm2", LFM2),
    "lfm2moe": ("lfm2_moe", LFM2 | EXPERTS | {"num_dense_layers": 1}),
    "gptoss": ("gpt_oss", WINDOWED | {"num_local_experts": 4, "num_experts_per_tok": 2}),
    "gptoss64": ("gpt_oss", WIDE | WINDOWED | {"num_local_experts": 4, "num_experts_per_tok": 2}),
}
PAGED = {"use_paged_attention": "true", "paged_block_size": BLOCK}
# A name is a family, a provider, a precision and perhaps a variant. Its value has the builder's
# options for the model and its reference, and then those for the model alone.
BUILDS = {
    "llama-cpu-int4": ({}, {}),
    "llama-cpu-int4-qdq": ({"use_qdq": "true"}, {}),
    "llama-cuda-int4-sm80": ({}, {"matmulnbits_weights_prepacked": 1}),
    "llama-cuda-int4-sm90": ({"block_size": 64}, {"matmulnbits_weights_prepacked": 2}),
    "llama-cuda-int8-sm80": ({}, {"matmulnbits_weights_prepacked": 1}),
    "llama-cuda-int8-sm90": ({"block_size": 64}, {"matmulnbits_weights_prepacked": 2}),
    "phi3-cpu-fp32": ({}, {}),
    "phi3-cpu-fp16": ({}, {}),
    "phi3-cpu-fp32-kv4": ({"kv_cache_quant_scheme": "int4_per_channel"}, {}),
    "phi3long-cpu-fp32": ({}, {}),
    "qwen3-cpu-int8": ({}, {}),
    "qwen3-cuda-bf16": ({}, {}),
    "qwen3.5-cpu-fp32": ({}, {}),
    "qwen3.5-cuda-fp16-window": ({}, {"state_window": 3}),
    "qwen3.5-cuda-bf16-deltanet": ({}, {"linear_attn_op": "gated_delta_net"}),
    "qwen3.5-cuda-fp16-paged": ({}, PAGED),
    "qwen3.5moe-cuda-int4": ({}, {}),
    "gemma2-cpu-fp32": ({}, {}),
    "gemma2-cpu-fp32-kv8": ({"kv_cache_quant_scheme": "int8_per_tensor"}, {}),
    "gemma3-cpu-int4": ({}, {}),
    "gemma3-cuda-bf16": ({}, {}),
    "lfm2-cpu-fp32": ({}, {}),
    "lfm2-cuda-int4": ({}, {}),
    "lfm2moe-cpu-int4": ({}, {}),
    "lfm2moe-cuda-fp16": ({}, {}),
    "gptoss-cpu-fp32": ({}, {}),
    "gptoss-cpu-int4": ({}, {}),
    "gptoss-cuda-fp16-paged": ({}, PAGED),
    "gptoss64-cuda-int4": ({}, {}),
    "gptoss64-cuda-int4-rows8": ({"moe_quant_type": "int8", "qmoe_block_size": 0}, {}),
    # The CPU has no MXFP4. Nothing else is quantised here, so fp32 gives the same weights.
    "gptoss-cuda-int4-mxfp4": ({}, {"moe_quant_type": "mxfp4", "op_types_to_quantize": "Conv"}),
}


def save_checkpoint(family, folder):
    kind, settings = FAMILIES[family]
    settings, auto = COMMON | settings, transformers.AutoModelForCausalLM
    if kind.startswith("qwen3_5"):  # The builder knows these only with their vision tower.
        vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
        settings = {"text_config": settings, "vision_config": vision}
        auto = transformers.AutoModelForImageTextToText
    torch.manual_seed(0)
    model = auto.from_config(transformers.AutoConfig.for_model(kind, **settings))
    for parameter in model.parameters():  # Every precision holds these values exactly.
        parameter.data = (parameter + 0.12 * torch.randn_like(parameter)).bfloat16().float()
    model.save_pretrained(folder)
    if kind == "gpt_oss":
        add_mxfp4_experts(folder / "model.safetensors")
    words = tokenizers.models.WordLevel({str(n): n for n in range(VOCABULARY)}, "0")
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(words))
    tokenizer.save_pretrained(folder)


def add_mxfp4_experts(path):
    """Gives gpt-oss the MXFP4 tensors that its published checkpoints have, and the same floats."""
    tensors = safetensors.torch.load_file(path)
    values = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    for name in [name for name in tensors if name.endswith(("gate_up_proj", "down_proj"))]:
        experts, inputs, outputs = tensors[name].shape
        codes = torch.randint(16, (experts, outputs, inputs // 32, 32))
        exponents = torch.randint(-5, -3, codes.shape[:-1])
        weights = torch.cat([values, -values])[codes] * 2.0 ** exponents[..., None]
        tensors[name] = weights.flatten(2).transpose(1, 2).contiguous()
        tensors[f"{name}_blocks"] = (codes[..., ::2] | codes[..., 1::2] << 4).byte()
        tensors[f"{name}_scales"] = (exponents + 127).byte()
    safetensors.torch.save_file(tensors, path, {"format": "pt"})


def build(checkpoint, provider, precision, options):
    if scheme := options.get("kv_cache_quant_scheme"):
        step = 0.3 if scheme.startswith("int4") else 0.02
        scale = np.linspace(step, 2 * step, HEAD).tolist() if "channel" in scheme else step
        scales = {"k_scales": [scale] * 2, "v_scales": [scale] * 2}
        (path := checkpoint / "scales.json").write_text(json.dumps({"scales": scales}))
        options = options | {"kv_cache_scale_file": path}
    with tempfile.TemporaryDirectory() as folder:
        arguments = None, str(checkpoint), folder, precision, provider, f"{folder}/cache"
        pairs = [f"{key}={value}" for key, value in (options | {"hf_token": "false"}).items()]
        parsed = builder.parse_extra_options(*arguments, pairs)
        config = parsed["hf_details"]["hf_config"]
        if config.model_type == "gemma3_text":  # The builder reads transformers 4's form of these.
            config.rope_local_base_freq = config.rope_parameters["sliding_attention"]["rope_theta"]
            config.rope_parameters = config.rope_parameters["full_attention"]
        builder.create_model(*arguments, **parsed)
        return onnx.load(f"{folder}/model.onnx")


def assert_logits_need_every_layer(model):
    needed = {"logits"}
    for node in reversed(model.graph.node):
        if needed.intersection(node.output):
            needed.update(node.input)
        else:
            assert not node.domain, f"the logits do not depend on {node.name}"


def write(name):
    family, provider, precision, *_ = name.split("-")
    shared, own = BUILDS[name]
    with tempfile.TemporaryDirectory() as folder:
        save_checkpoint(family, checkpoint := Path(folder))
        model = build(checkpoint, provider, precision, shared | own)
        cpu_precision = precision if "-int" in name and "mxfp4" not in name else "fp32"
        reference = build(checkpoint, "cpu", cpu_precision, shared | {"accuracy_level": 1})
    assert_logits_need_every_layer(model)
    onnx.save(model, FOLDER / f"{name}.onnx")
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(reference.SerializeToString(), options)
    np.save(FOLDER / f"{name}.npy", logits_of(session))


if __name__ == "__main__":
    for name in sys.argv[1:] or BUILDS:
        write(name)
