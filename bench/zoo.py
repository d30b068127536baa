"""The large models: published architectures at their real sizes, with seeded weights."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
import transformers
from torch import nn

from bench.engines import Feeds

Axis = int | tuple[str, int]  # A named size is symbolic in the exported file.


class Input(NamedTuple):
    axes: tuple[Axis, ...]
    kind: str = "floats"  # or "tokens", "mask" or "time"

    def example(self) -> torch.Tensor:
        shape = [axis if isinstance(axis, int) else axis[1] for axis in self.axes]
        if self.kind == "tokens":
            return torch.randint(30_000, shape)
        if self.kind == "mask":
            return (torch.arange(shape[1]) < shape[1] - 9).long().repeat(shape[0], 1)
        return torch.full(shape, 500.0) if self.kind == "time" else torch.randn(shape)

    @property
    def free(self) -> dict[int, str]:
        return {n: axis[0] for n, axis in enumerate(self.axes) if not isinstance(axis, int)}


class FirstOutput(nn.Module):
    """Passes its inputs on, by name if it has `names`, and keeps the first of several results."""

    def __init__(self, inner: nn.Module, *names: str) -> None:
        super().__init__()
        self.inner, self.names = inner, names

    def forward(self, *inputs):
        named = dict(zip(self.names, inputs, strict=False))
        result = self.inner(*inputs[len(named) :], **named)
        return result if isinstance(result, torch.Tensor) else result[0]


class Large(NamedTuple):
    title: str
    make: Callable[[], nn.Module]
    inputs: tuple[Input, ...]
    dtype: torch.dtype = torch.float16
    dynamo: bool = False  # TorchScript's exporter writes invalid types for some masks in fp16.

    def built(self, device: str) -> tuple[nn.Module, list[torch.Tensor]]:
        torch.manual_seed(0)
        torch.set_grad_enabled(False)
        with torch.device(device):
            module, examples = self.make().to(device), [x.example() for x in self.inputs]
        if norms := [part for part in module.modules() if isinstance(part, nn.BatchNorm2d)]:
            for norm in norms:  # as in `models.module`
                norm.momentum = 1.0
                norm.bias += 1
                norm.train()
            module(*examples)
        typed = [x.to(self.dtype) if x.is_floating_point() else x for x in examples]
        return module.eval().to(self.dtype), typed

    def export(self, module: nn.Module, examples: list[torch.Tensor], path: Path) -> Feeds:
        """Writes the file, and returns the examples as its feeds."""
        names, free = [f"input{n}" for n in range(len(examples))], [x.free for x in self.inputs]
        how = {"opset_version": 17, "dynamic_axes": dict(zip(names, free, strict=True))}
        if self.dynamo:
            how = {"opset_version": 20, "dynamic_shapes": (tuple(free),), "external_data": False}
        arguments = module, tuple(examples), path
        torch.onnx.export(*arguments, input_names=names, dynamo=self.dynamo, verbose=False, **how)
        return {name: x.cpu().numpy() for name, x in zip(names, examples, strict=True)}

    @property
    def sizes(self) -> dict[str, int]:
        return dict(axis for x in self.inputs for axis in x.axes if not isinstance(axis, int))


def _transformer(family: str, **config) -> nn.Module:
    settings = getattr(transformers, f"{family}Config")(**config)
    return getattr(transformers, f"{family}Model")(settings)


def _sizes(layers: int, width: int, heads: int, inner: int) -> dict[str, int]:
    names = ("num_hidden_layers", "hidden_size", "num_attention_heads", "intermediate_size")
    return dict(zip(names, (layers, width, heads, inner), strict=True))


def _text(title: str, batch: Axis, length: int, family: str, **config) -> Large:
    def make() -> nn.Module:
        return FirstOutput(_transformer(family, **config), "input_ids", "attention_mask")

    axes = batch, ("length", length)
    return Large(title, make, (Input(axes, "tokens"), Input(axes, "mask")), dynamo=True)


def _images(batch: Axis, channels: int, *sides: int) -> Input:
    return Input((batch, channels, *((f"side{n}", side) for n, side in enumerate(sides))))


def _whisper() -> nn.Module:
    config = {"d_model": 768, "encoder_layers": 12, "encoder_attention_heads": 12}
    config |= {"encoder_ffn_dim": 3072, "decoder_layers": 1, "decoder_attention_heads": 12}
    return FirstOutput(_transformer("Whisper", **config).encoder)


def _hifigan() -> nn.Module:
    return transformers.SpeechT5HifiGan(transformers.SpeechT5HifiGanConfig(initializer_range=0.03))


def _yolo() -> nn.Module:
    from ultralytics.nn.tasks import DetectionModel

    model = DetectionModel("yolov8m.yaml", verbose=False).eval()
    for part in model.modules():  # These are the settings of its own exporter.
        part.export, part.dynamic, part.format = True, True, "onnx"
        part.forward = getattr(part, "forward_split", part.forward)
    return model


def _densenet() -> nn.Module:
    import timm

    return timm.create_model("densenet121", exportable=True)


class _DenseBlock(nn.Module):
    """ESRGAN's block, in which each convolution reads the results of all those before it."""

    def __init__(self) -> None:
        super().__init__()
        self.growing = nn.ModuleList(nn.Conv2d(n, 32, 3, padding=1) for n in range(64, 192, 32))
        self.closing = nn.Conv2d(192, 64, 3, padding=1)

    def forward(self, x):
        seen = (x,)
        for layer in self.growing:
            seen += (nn.functional.leaky_relu(layer(torch.cat(seen, 1)), 0.2),)
        return self.closing(torch.cat(seen, 1)) * 0.2 + x


def _esrgan() -> nn.Module:
    layers = [nn.Conv2d(3, 64, 3, padding=1), *(_DenseBlock() for _ in range(18))]
    for _ in range(2):
        layers += nn.Upsample(scale_factor=2), nn.Conv2d(64, 64, 3, padding=1), nn.LeakyReLU(0.2)
    return nn.Sequential(*layers, nn.Conv2d(64, 3, 3, padding=1))


def _two_convolutions(inputs: int, outputs: int, stride: int = 1) -> nn.Module:
    layers = []
    for layer in nn.Conv3d(inputs, outputs, 3, stride, 1), nn.Conv3d(outputs, outputs, 3, 1, 1):
        layers += layer, nn.InstanceNorm3d(outputs, affine=True), nn.LeakyReLU()
    return nn.Sequential(*layers)


class _Level(nn.Module):
    """One resolution of a UNet, around those that are coarser."""

    def __init__(self, width: int, coarser: nn.Module) -> None:
        super().__init__()
        self.down = nn.Sequential(_two_convolutions(width, 2 * width, 2), coarser)
        self.up = nn.ConvTranspose3d(2 * width, width, 2, 2)
        self.join = _two_convolutions(2 * width, width)

    def forward(self, x):
        return self.join(torch.cat([self.up(self.down(x)), x], 1))


def _unet3d() -> nn.Module:
    levels = nn.Identity()
    for width in (128, 64, 32):
        levels = _Level(width, levels)
    return nn.Sequential(_two_convolutions(1, 32), levels, nn.Conv3d(32, 3, 1))


def _diffusion(part: str) -> nn.Module:
    import diffusers

    if part == "unet":
        return FirstOutput(diffusers.UNet2DConditionModel(cross_attention_dim=768))
    blocks = {"block_out_channels": (128, 256, 512, 512), "layers_per_block": 2}
    blocks |= {"down_block_types": ("DownEncoderBlock2D",) * 4}
    return diffusers.AutoencoderKL(up_block_types=("UpDecoderBlock2D",) * 4, **blocks).decoder


_DEBERTA = _sizes(12, 768, 12, 3072) | {"vocab_size": 32_000, "position_biased_input": False}
_DEBERTA |= {"relative_attention": True, "position_buckets": 256, "pos_att_type": ["p2c", "c2p"]}
_DEBERTA |= {"share_att_key": True, "norm_rel_ebd": "layer_norm"}
_QWEN3 = _sizes(14, 1024, 16, 3072) | {"vocab_size": 32_000, "use_cache": False}
_QWEN3 |= {"num_key_value_heads": 8, "head_dim": 128}
_SAM = {"vision_config": {"initializer_range": 0.02}}

MODELS = {
    "bert-large": _text("BERT-large", ("batch", 16), 512, "Bert", **_sizes(24, 1024, 16, 4096)),
    "modernbert": _text("ModernBERT-base", 1, 4096, "ModernBert"),
    "qwen3": _text("Qwen3, 14 layers", 1, 4096, "Qwen3", **_QWEN3),
    "deberta": _text("DeBERTa-v3-base", ("batch", 8), 256, "DebertaV2", **_DEBERTA)._replace(
        dtype=torch.float32, dynamo=False
    ),
    "lstm": Large(
        "LSTM, 2 x 512, bidirectional",
        lambda: FirstOutput(nn.LSTM(512, 512, 2, bidirectional=True)),
        (Input((("length", 200), 32, 512)),),
        torch.float32,
    ),
    "whisper": Large("Whisper-small's encoder", _whisper, (Input((("batch", 4), 80, 3000)),)),
    "hifigan": Large("HiFi-GAN", _hifigan, (Input((1, ("length", 600), 80)),), torch.float32),
    "clip": Large(
        "CLIP ViT-L/14",
        lambda: FirstOutput(
            _transformer("CLIPVision", patch_size=14, **_sizes(24, 1024, 16, 4096))
        ),
        (Input((("batch", 16), 3, 224, 224)),),
    ),
    "sam": Large(
        "SAM-B's encoder",
        lambda: FirstOutput(_transformer("Sam", **_SAM).vision_encoder),
        (Input((("batch", 1), 3, 1024, 1024)),),
    ),
    "yolo": Large("YOLOv8m", _yolo, (_images(16, 3, 640, 640),)),
    "densenet": Large("DenseNet-121", _densenet, (Input((("batch", 32), 3, 224, 224)),)),
    "esrgan": Large("ESRGAN, 18 dense blocks", _esrgan, (_images(1, 3, 256, 256),)),
    "unet3d": Large("3D UNet", _unet3d, (_images(1, 1, 128, 128, 128),)),
    "sd-unet": Large(
        "Stable Diffusion's UNet",
        lambda: _diffusion("unet"),
        (_images(2, 4, 64, 64), Input((2,), "time"), Input((2, 77, 768))),
    ),
    "sd-vae": Large(
        "Stable Diffusion's decoder", lambda: _diffusion("vae"), (_images(1, 4, 64, 64),)
    ),
}
