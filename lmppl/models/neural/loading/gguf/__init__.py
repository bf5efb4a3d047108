"""Read a GGUF file as a transformers config, state dict and tokenizer.

transformers' own reader drops the tensors and metadata keys that it does not know. Here each is applied, is known
not to affect scores, or is an error.
"""
