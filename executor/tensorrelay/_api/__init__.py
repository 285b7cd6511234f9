"""The public classes: the executor, tensors with their operators, sparse matrices and graphs."""
