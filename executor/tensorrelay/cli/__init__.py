"""The `tensorrelay` command."""

from tensorrelay.cli._main import main

__all__ = ["main"]
