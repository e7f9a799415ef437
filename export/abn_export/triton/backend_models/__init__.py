"""Models for Triton's Python backend. Each goes into a repository with the bridge, and needs no more of ours."""
