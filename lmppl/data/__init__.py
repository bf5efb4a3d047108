"""Finding corpora and reading them as documents: files, formats, records and fields."""
