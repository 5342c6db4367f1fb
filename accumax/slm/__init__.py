"""A small Llama-style language model and its trainer. Needs the `train` extra."""
