"""The driver: tokens, handles, and one batching lane a worker."""
