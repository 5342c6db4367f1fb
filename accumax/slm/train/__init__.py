"""A training run: its settings, its compiled step, its loop and its folder."""
