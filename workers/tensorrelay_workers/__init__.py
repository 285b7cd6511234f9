"""What runs on the nodes. Internal: the public names are in `tensorrelay`."""
