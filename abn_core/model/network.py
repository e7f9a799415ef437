"""The trainable model, from stored features to proposals, and its checkpoint."""

import os
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import nn

from abn_core.config import ModelConfig, NetworkConfig
from abn_core.formats.checkpoint import CONFIG_FILE, WEIGHTS_FILE, read_config
from abn_core.model.fusion import Fusion, Streams
from abn_core.model.weights import load_every_key, read_weights_file
from abn_core.proposals.candidates import Candidates
from abn_core.proposals.search import propose
from abn_core.proposals.suppression import Quota
from abn_core.proposals.windows import Timeline
from abn_core.stages import Arrays
from abn_core.support.atomic import write_bytes, write_text

_FUSED_AT_ONCE = 2048


class Network(nn.Module):
    """The trained part of a model: `fusion` joins each snippet's streams, and `boundary`, the head, reads windows.

    Args:
        config: Its sizes, time axis and classes, as a checkpoint's `config.json` holds them under `network`.
    """

    def __init__(self, config: NetworkConfig) -> None:
        super().__init__()
        self.config = config
        self.fusion = Fusion(config)
        self.boundary: Any = config.head.build(self.fusion.layout)

    @property
    def device(self) -> torch.device:
        return next(self.boundary.parameters()).device

    @torch.no_grad()
    def propose(self, prepared: Streams, timeline: Timeline, quota: Quota) -> Candidates:
        """`prepared` is one video's streams after `Fusion.prepare`."""

        def boundary(inputs: Arrays) -> Arrays:
            maps = self.boundary(**{name: torch.from_numpy(array).to(self.device) for name, array in inputs.items()})
            return {name: value.cpu().numpy() for name, value in maps.items()}

        chunks = (
            {name: value[at : at + _FUSED_AT_ONCE].to(self.device) for name, value in prepared.items()}
            for at in range(0, timeline.snippets, _FUSED_AT_ONCE)
        )
        features = torch.cat([self.fusion.fuse(chunk)["feature"].cpu() for chunk in chunks]).numpy()
        return propose(boundary, features, timeline, self.config, quota)[0]


def load_network(checkpoint: str | os.PathLike[str]) -> Network:
    """Opens the folder that `abn-train fit` wrote, on the CPU and in evaluation mode."""
    checkpoint = Path(checkpoint)
    config, weights = read_config(checkpoint).network, checkpoint / WEIGHTS_FILE
    assert config
    network = Network(config)
    load_every_key(network, read_weights_file(weights), weights)
    return network.eval()


def save_checkpoint(network: Network, config: ModelConfig, checkpoint: Path) -> None:
    weights = {name: value.detach().cpu().contiguous() for name, value in network.state_dict().items()}
    # The config never changes within a run, so replacing the weights alone is atomic.
    write_bytes(checkpoint / WEIGHTS_FILE, safetensors.torch.save(weights))
    write_text(checkpoint / CONFIG_FILE, config.model_dump_json(indent=1) + "\n")
