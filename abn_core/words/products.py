"""Matrix products that stay on the calling thread."""

import numpy as np


def dot_products(rows: np.ndarray, others: np.ndarray) -> np.ndarray:
    """[rows, others]. `@` would wake the BLAS threads, which takes a hundred times longer when a core is busy."""
    return np.vecdot(rows[:, None], np.ascontiguousarray(others, rows.dtype))
