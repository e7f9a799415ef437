"""Each suite measures one thing beside its baseline."""
