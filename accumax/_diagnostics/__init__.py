"""Checking the law on a given loss and pipeline, and choosing a batch size."""
