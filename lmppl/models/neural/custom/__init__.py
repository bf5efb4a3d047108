"""Score a module or a function that maps token ids to logits, and that is not a transformers model."""
