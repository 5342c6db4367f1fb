"""Steps that take the loss itself, and so can add each gradient in place."""
