"""Scores predictions against annotations."""
