"""Finds the vectors that a user names, and checks what can be known without reading them."""

import os
from typing import Any

import numpy as np
from numpy.typing import NDArray

import tensorrelay as tr
from tensorrelay.jobs._inputs import unmasked
from tensorrelay.jobs._vectors import ArrayVectors, FileVectors, Vectors, squared_lengths
from tensorrelay_workers.files import headers

Source = str | os.PathLike[str] | NDArray[Any]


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
    if not isinstance(source, str | os.PathLike):
        array = unmasked(source, role)
        _check_floats(array.dtype, array.dtype.name, role)
        rows, dim = _matrix_shape(array.shape, role, role)
        return ArrayVectors(role, rows, dim, array.dtype, array.reshape(rows, dim))

    file = headers.find(source)
    _check_floats(file.header.dtype, file.header.dtype_name, file.label)
    return FileVectors(
        file.label, *_matrix_shape(file.header.shape, file.label, role), file.header.dtype, file
    )


def _check_floats(dtype: np.dtype[Any], name: str, label: str) -> None:
    if "float" not in dtype.name:
        raise tr.UsageError(f"{label}: holds {name}; vectors must be floats, as from .astype('float32')")


def _matrix_shape(shape: tuple[int, ...], label: str, role: str) -> tuple[int, int]:
    matrix = (1, *shape) if len(shape) == 1 and role == "queries" else shape
    if len(matrix) != 2 or matrix[1] < 1:
        wanted = "(rows, dimensions)" + (" or (dimensions,)" if role == "queries" else "")
        raise tr.UsageError(
            f"{label}: has shape {shape}; the {role} must be {wanted}, with 1 dimension or more"
        )
    return matrix[0], matrix[1]
