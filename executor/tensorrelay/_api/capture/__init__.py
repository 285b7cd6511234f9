"""`ex.capture`: the graph, and the check that the block would mean the same in a loop."""
