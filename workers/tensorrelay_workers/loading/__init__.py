"""Gets a back end its kernels through the cache: as ops need them, or ahead of a run."""
