"""The preprocessing that pretrained networks share."""

import torch.nn.functional as F
from torch import Tensor, nn

from abn_core.model.tensors import constant

IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def normalised(images: Tensor, mean: tuple[float, ...], std: tuple[float, ...], like: nn.Module) -> Tensor:
    """[N, H, W, 3] grey levels to [N, 3, H, W], in the precision of the network that reads them."""
    scale = constant(tuple(1 / (255 * each) for each in std), images.device)
    shift = constant(tuple(centre / each for centre, each in zip(mean, std, strict=True)), images.device)
    pixels = images.float().permute(0, 3, 1, 2) * scale.view(3, 1, 1) - shift.view(3, 1, 1)
    return pixels.to(next(like.parameters()).dtype)


def grey(frames: Tensor) -> Tensor:
    """[N, H, W, 3] grey levels to [N, H, W] in 0..1."""
    luma = constant((0.299 / 255, 0.587 / 255, 0.114 / 255), frames.device)
    return F.conv2d(frames.float().permute(0, 3, 1, 2), luma.view(1, 3, 1, 1)).squeeze(1)
