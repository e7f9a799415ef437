"""Decoding: from a file or a live source to snippets of frames."""
