"""Many runs or many timings at once: `reproduce`, `compare` and `benchmark`."""
