"""`abn-client api`: the pipeline behind HTTP."""
