"""Turns a checkpoint into a Triton model repository, and serves one."""
