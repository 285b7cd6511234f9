"""Turns an op on global tensors into instructions that each worker can run, with the moves that they need."""
