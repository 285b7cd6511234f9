"""The thin Ray shells."""
