"""A module for each family of ops: its primitives, and the functions that check a call and `bind` them."""
