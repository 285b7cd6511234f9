"""Tensorrelay."""
