"""Triton's configs, and running a server."""
