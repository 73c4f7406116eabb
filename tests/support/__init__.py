"""Real servers and small tools that the tests and benchmarks share."""
