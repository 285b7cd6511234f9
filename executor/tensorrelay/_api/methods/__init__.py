"""Families of `Executor` methods. Each names its site and hands over to the op."""
