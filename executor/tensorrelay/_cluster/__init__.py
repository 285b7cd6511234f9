"""Ray: the embedded start, placement, and the transport."""
