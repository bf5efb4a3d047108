"""The suites of `scripts/benchmark.py`. Each module has `add_arguments(parser)` and `run(args)`."""
