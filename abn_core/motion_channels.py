"""What the last channels of an extractor's features mean. `abn_core.model.extractors.motion` measures them."""

MOTION_CHANNELS = 24
MOTION_FLOOR = 0.02  # motion below this is sensor noise; above it, ratios matter
DOWN, UP, SPEED = 1, 3, 4  # of the flow against the background
SPEED_CHANNELS = [SPEED, 9]  # and the change of brightness
VERTICAL_CHANNELS = [DOWN, UP]
# Where each channel goes when the picture is flipped left to right, and when it is played backwards.
MIRRORED_CHANNELS = [2, 1, 0, 3, 4, 7, 6, 5, 8, 9, 10, 11, 18, 17, 16, 19, 14, 13, 12, 15, 21, 20, 22, 23]
REVERSED_CHANNELS = [2, 3, 0, 1, 4, 7, 8, 5, 6, 9, 10, 11, 14, 15, 12, 13, 18, 19, 16, 17, 20, 21, 22, 23]
