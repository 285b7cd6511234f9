"""The instruction stream, and the passes on it: fusion, then resharding, then capture or dispatch."""
