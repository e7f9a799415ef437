"""Labels, losses, batches and the training loop."""
