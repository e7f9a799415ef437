"""Latency, throughput and accuracy reports."""
