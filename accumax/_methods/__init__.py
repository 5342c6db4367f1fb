"""The ways to accumulate. Each says how its buffer starts and how it becomes an update."""
