"""Finds what a user's words describe, from features alone and in NumPy alone."""
