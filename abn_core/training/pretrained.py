"""The shipped detection head, which has learned where actions begin and end in several other sets."""

import copy

from abn_core.config import ExtractorConfig
from abn_core.formats.checkpoint import STARTER, WEIGHTS_FILE, read_config
from abn_core.model.network import Network
from abn_core.model.weights import read_weights_file

PRETRAINED_HEAD = STARTER.with_name("head")


def with_pretrained_weights(network: Network, extractor: ExtractorConfig | None) -> Network | None:
    """A copy that keeps only its own classifiers and any further levels; None if the head does not suit it."""
    shipped, config = read_config(PRETRAINED_HEAD), network.config
    assert shipped.network
    ours, theirs = (
        (each.inputs, each.fusion, each.boundary.kind, getattr(each.boundary, "width", 0))
        for each in (config, shipped.network)
    )
    if extractor != shipped.extractor or ours != theirs:
        return None
    network, weights = copy.deepcopy(network), read_weights_file(PRETRAINED_HEAD / WEIGHTS_FILE)
    for name, own in network.state_dict().items():
        if name in weights and "classifier" not in name:
            shared_rows = min(len(own), len(weights[name]))  # fewer only where there is a row for each level
            own[:shared_rows] = weights[name][:shared_rows]
    return network
