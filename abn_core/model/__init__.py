"""PyTorch modules: the frozen extractors and the trainable network."""
