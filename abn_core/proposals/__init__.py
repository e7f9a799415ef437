"""From a head's outputs to scored segments, in NumPy alone."""
