"""Models for Triton's Python backend. Those that go into a repository need only the bridge."""
