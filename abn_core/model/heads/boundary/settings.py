"""The sizes of a boundary network."""

from pydantic import Field

from abn_core.config import HeadSettings, Share


class BoundaryConfig(HeadSettings):
    temporal_width: int = Field(256, ge=8, le=2048, multiple_of=4, description="Channels of the layers along time")
    matching_width: int = Field(512, ge=1, le=2048, description="Channels of each cell after the matching layer")
    map_width: int = Field(128, ge=1, le=2048, description="Channels of the layers over the confidence map")
    bins: int = Field(32, ge=2, le=64, description="Places at which each cell samples its segment")
    dropout: Share = Field(0.0, description="Of a `context` network's inputs and blocks")
