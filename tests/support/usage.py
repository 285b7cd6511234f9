"""A baseline for tests of memory on a shared executor."""

import gc


def baseline(ex):
    """Stats, once the tensors that earlier tests left in reference cycles are gone."""
    gc.collect()
    return ex.stats().result(60)
