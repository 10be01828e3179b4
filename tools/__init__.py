"""What the tests, the benchmarks and `./dev` share."""
