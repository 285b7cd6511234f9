"""How messages get from one worker to another: through shared memory on one node, and by calls otherwise."""
