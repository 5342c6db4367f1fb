"""The window that every method shares: counting, weighing, closing and refusing."""
