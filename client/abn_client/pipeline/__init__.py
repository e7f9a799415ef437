"""A video's way to proposals, written once for every runner."""
