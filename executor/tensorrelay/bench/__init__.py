"""The benchmarks behind `tensorrelay bench`. They have no Python API."""
