"""Finds the vectors that a user names, and checks what can be known without reading them."""

import os
from typing import Any

import numpy as np

import tensorrelay as tr
from tensorrelay.jobs._inputs import Source as Source
from tensorrelay.jobs._inputs import is_table, read_table, unmasked
from tensorrelay.jobs._vectors import ArrayVectors, StoredVectors, Vectors, squared_lengths
from tensorrelay_workers.files import sources

_ANN_BENCHMARKS = {"corpus": "train", "queries": "test"}
"""What their HDF5 files call each."""


def open_corpus(source: Source | Vectors) -> Vectors:
    corpus = _open(source, "corpus")
    if corpus.rows == 0:
        raise tr.UsageError(f"{corpus.label}: the corpus has no rows")
    return corpus


def open_queries(source: Source | Vectors, corpus: Vectors) -> Vectors:
    """Reads the queries through once, so that a bad one is found before any work is done."""
    if isinstance(source, Vectors):
        return source
    queries = _open(source, "queries")
    if queries.dim != corpus.dim:
        hint = ". Are the queries transposed?" if queries.rows == corpus.dim else ""
        raise tr.UsageError(
            f"{queries.label} has vectors of {queries.dim} dimensions and {corpus.label} of {corpus.dim}; "
            f"they must agree{hint}"
        )
    for number, piece in enumerate(queries.pieces(0, queries.rows)):
        squared_lengths(piece, queries.label, number * queries.piece_rows)
    return queries


def _open(source: Source | Vectors, role: str) -> Vectors:
    if isinstance(source, Vectors):
        return source
    label, paths = role, []
    if isinstance(source, str | os.PathLike) and is_table(path := os.path.expanduser(os.fsdecode(source))):
        label, paths, array = os.fsdecode(source), [path], read_table(path)
    elif (stored := sources.find(source, _ANN_BENCHMARKS[role])) is None:
        array = unmasked(source, role)
    else:
        label, paths = stored.label, stored.paths
        _check_real(stored.dtype, label)
        rows, dim = _matrix_shape(stored.shape, label, role)
        if len(stored.shape) == 2:
            return StoredVectors(label, rows, dim, stored.dtype, stored, paths=paths)
        array = np.concatenate([*stored.rows(0, dim)])
    _check_real(array.dtype, label)
    rows, dim = _matrix_shape(array.shape, label, role)
    return ArrayVectors(label, rows, dim, array.dtype, array.reshape(rows, dim), paths=paths)


def _check_real(dtype: np.dtype[Any], label: str) -> None:
    if "float" not in dtype.name and dtype.kind not in "iu":
        raise tr.UsageError(f"{label}: holds {dtype.name}; vectors must be floats or integers")


def _matrix_shape(shape: tuple[int, ...], label: str, role: str) -> tuple[int, int]:
    matrix = (1, *shape) if len(shape) == 1 and role == "queries" else shape
    if len(matrix) != 2 or matrix[1] < 1:
        wanted = "(rows, dimensions)" + (" or (dimensions,)" if role == "queries" else "")
        raise tr.UsageError(
            f"{label}: has shape {shape}; the {role} must be {wanted}, with 1 dimension or more"
        )
    return matrix[0], matrix[1]
