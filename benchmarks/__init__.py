"""Measurements and checks that are too slow, or need too much hardware, for the test suite."""
