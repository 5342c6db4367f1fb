"""From users' files to batches of tokens."""
