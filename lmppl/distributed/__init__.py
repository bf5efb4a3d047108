"""Map a function over tasks: in this process, in a process pool, under torchrun or on Ray."""
