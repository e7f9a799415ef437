"""The frozen networks that turn frames into features. `abn_core.parts` lists them.

A backbone is an `nn.Module` made from the `ExtractorConfig`. It takes grey levels as [N, frames, side, side, 3] floats,
and gives `feature_map` [N, channels, cells, cells] and, if it has one, a unit-length `embedding` [N, width].

A detector is made the same way. It takes `detector_frame` [N, height, width, 3] or the backbone's `feature_map`, and
gives a fixed number of `boxes`, as corners in 0..1, and their `box_scores`.
"""
