"""From a checkpoint to checked graphs and plans."""
