"""Models for Triton's Python backend. Each is copied into a repository as `model.py`, so it imports none of ours."""
