"""Converts ACT between its ResNet-18 and one with the same layers and few channels, which a CPU trains in minutes.

A narrow model whose weights are padded with zeros is a stock model with the same outputs.
"""

import torch
from torch import nn
from torchvision.ops import FrozenBatchNorm2d

# The narrow channel count for each of ResNet-18's.
CHANNEL_COUNTS = {3: 3, 64: 16, 128: 24, 256: 32, 512: 48}


def narrow_backbone(model):
    """Give the ACT `model` a randomly initialized narrow backbone, with batch norms that are not frozen."""
    device = next(model.parameters()).device
    for name, module in list(model.backbone.named_modules()):
        if isinstance(module, nn.Conv2d):
            channel_counts = CHANNEL_COUNTS[module.in_channels], CHANNEL_COUNTS[module.out_channels]
            convolution = nn.Conv2d(*channel_counts, module.kernel_size, module.stride, module.padding, bias=False)
            model.backbone.set_submodule(name, convolution)
        elif isinstance(module, FrozenBatchNorm2d):
            model.backbone.set_submodule(name, nn.BatchNorm2d(CHANNEL_COUNTS[len(module.weight)], module.eps))
    projection = model.encoder_img_feat_input_proj
    model.encoder_img_feat_input_proj = nn.Conv2d(CHANNEL_COUNTS[projection.in_channels], projection.out_channels, 1)
    model.to(device, memory_format=torch.channels_last).train(model.training)


def copy_weights(source_weights, model):
    """Copy the state dict `source_weights` to `model`, with each tensor truncated or padded with zeros."""
    resized_weights = {key: torch.zeros_like(value) for key, value in model.state_dict().items()}
    for key in resized_weights.keys() & source_weights.keys():
        overlap = tuple(map(slice, map(min, resized_weights[key].shape, source_weights[key].shape)))
        resized_weights[key][overlap] = source_weights[key][overlap]
    model.load_state_dict(resized_weights)
