"""Whole jobs, written on Tensorrelay's public API."""

from tensorrelay.jobs._index import Hits, SearchIndex
from tensorrelay.jobs._search import search

__all__ = ["Hits", "SearchIndex", "search"]
