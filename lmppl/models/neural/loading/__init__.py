"""Load a model and its tokenizer from a checkpoint, or wrap those that the caller has in memory."""
