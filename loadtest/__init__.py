"""The load test and the benchmarks."""
