"""All that knows a compiler or a JAX version."""
