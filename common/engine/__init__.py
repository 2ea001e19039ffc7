"""Training: the loop, its optimisers, devices, ranks and checkpoints."""
