"""The parts of the benchmark. Each `measure` takes a `Setup` and returns its samples as JSON."""
