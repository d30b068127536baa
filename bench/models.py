"""The benchmark's models: `transformers` default configurations with seeded weights."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

import numpy as np

LENGTH = 128
VOCABULARY = 30_000
PRECISIONS = {"fp16": "float16", "fp32": "float32"}


@dataclass(frozen=True)
class Variant:
    """One exported file."""

    model: str  # "bert" or "gpt2"
    precision: str  # "fp16" or "fp32"
    exporter: str = "dynamo"  # or "torchscript"

    def __str__(self) -> str:
        return f"{self.model}-{self.precision}-{self.exporter}"

    def path(self, folder: Path) -> Path:
        return folder / f"{self}.onnx"


FIXED = [Variant(model, precision) for model in ("bert", "gpt2") for precision in PRECISIONS]
STARTED = [Variant("bert", "fp16"), Variant("bert", "fp32"), Variant("bert", "fp32", "torchscript")]


def text_feeds(
    batch: int, length: int = LENGTH, seed: int = 0, vocabulary: int = VOCABULARY
) -> dict[str, np.ndarray]:
    """Random tokens under a mask that pads up to a quarter of each row."""
    random = np.random.default_rng(seed)
    used = random.integers(length - length // 4, length + 1, (batch, 1))
    return {
        "input_ids": random.integers(0, vocabulary, (batch, length), dtype=np.int64),
        "attention_mask": (np.arange(length) < used).astype(np.int64),
    }


def module(model: str, precision: str, **config):
    """The torch module behind a variant; `config` overrides the default configuration."""
    import torch
    import transformers

    class Body(torch.nn.Module):
        def __init__(self, inner):
            super().__init__()
            self.inner = inner

        def forward(self, input_ids, attention_mask):
            return self.inner(input_ids=input_ids, attention_mask=attention_mask).last_hidden_state

    torch.manual_seed(0)
    if model == "bert":
        inner = transformers.BertModel(transformers.BertConfig(**config), add_pooling_layer=False)
    else:
        inner = transformers.GPT2Model(transformers.GPT2Config(use_cache=False, **config))
    with torch.no_grad():  # Biases start as zeros and gains as ones, which exporters drop.
        for parameter in inner.parameters():
            if parameter.ndim == 1:
                parameter += 0.02 * torch.randn_like(parameter)
    return Body(inner).eval().to(getattr(torch, PRECISIONS[precision]))


def export(variant: Variant, path: Path, opset: int = 20, **config) -> None:
    """Write the variant with a free batch size and length."""
    import torch

    feeds = text_feeds(2, 24, vocabulary=config.get("vocab_size", VOCABULARY))
    names = list(feeds)
    free = {0: "batch", 1: "length"}
    if variant.exporter == "dynamo":
        how = {"dynamo": True, "dynamic_shapes": dict.fromkeys(names, free), "external_data": False}
    else:
        how = {"dynamo": False, "dynamic_axes": dict.fromkeys([*names, "hidden"], free)}
    torch.onnx.export(
        module(variant.model, variant.precision, **config),
        tuple(map(torch.from_numpy, feeds.values())),
        path,
        input_names=names,
        output_names=["hidden"],
        opset_version=opset,
        verbose=False,
        **how,
    )
