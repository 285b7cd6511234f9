"""The buffer store: which buffers are on the device, and where the others wait."""
