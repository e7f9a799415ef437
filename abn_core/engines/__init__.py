"""Runs one exported graph: named arrays in, named arrays out."""

from collections.abc import Callable

import numpy as np

Engine = Callable[[dict[str, np.ndarray]], dict[str, np.ndarray]]
