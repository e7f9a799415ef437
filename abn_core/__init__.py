"""The ABN and AOE-Net models. Only `abn_core.model` and `abn_core.training` import torch."""

__version__ = "0.2.0"
