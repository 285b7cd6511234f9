"""Ordering and buffer lifetime on one worker: events in, actions out; no Ray and no I/O."""
