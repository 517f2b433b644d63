"""Public architectures with random weights, at their usual input sizes."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn
lazy import timm
lazy import transformers


@dataclass(frozen=True)
class Architecture:
    build: Callable[[], nn.Module]
    sample_shape: tuple[int, ...]  # (channels, height, width), or (tokens,)
    label_count: int = 1000
    is_language_model: bool = False  # it has a label for each token

    def make_data(self, sample_count: int) -> tuple[Tensor, Tensor]:
        shape = sample_count, *self.sample_shape
        inputs = torch.randint(30_000, shape) if len(shape) == 2 else torch.randn(shape)
        return inputs, torch.randint(
            self.label_count, shape if self.is_language_model else shape[:1]
        )


def build_timm_model(name: str) -> nn.Module:
    return timm.create_model(name)


def build_transformer(class_name: str, **config: object) -> nn.Module:
    model_class = getattr(transformers, class_name)
    return model_class(model_class.config_class(use_cache=False, **config))


def describe_image_model(name: str) -> Architecture:
    return Architecture(partial(build_timm_model, name), (3, 224, 224))


def describe_language_model(class_name: str, **config: object) -> Architecture:
    return Architecture(partial(build_transformer, class_name, **config), (128,), 30_000, True)


ARCHITECTURES = {
    "ResNet-50": describe_image_model("resnet50"),
    "ViT-B": describe_image_model("vit_base_patch16_224"),
    "GPT-2": describe_language_model("GPT2LMHeadModel"),  # tied embeddings
    "BERT": Architecture(partial(build_transformer, "BertForSequenceClassification"), (128,), 2),
    "ConvNeXt-T": describe_image_model("convnext_tiny"),
    "MobileNetV3-L": describe_image_model("mobilenetv3_large_100"),
    "ResNeXt-50": describe_image_model("resnext50_32x4d"),
    "Swin-T": describe_image_model("swin_tiny_patch4_window7_224"),
    "Llama-160M": describe_language_model(
        "LlamaForCausalLM",
        hidden_size=768,
        intermediate_size=3072,
        num_hidden_layers=12,
        num_attention_heads=12,
    ),
    # No kernel, rule or batch size was tuned on these three.
    "EfficientNet-B0": describe_image_model("efficientnet_b0"),
    "RegNetY-1.6GF": describe_image_model("regnety_016"),
    "OPT-125M": describe_language_model("OPTForCausalLM"),  # tied embeddings
}
