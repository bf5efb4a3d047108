"""gensim for topic models, and `datasets` for reading."""

import math
import tempfile
from pathlib import Path

from benchmarks.timing import Job, Run


def create_bound_run(job: Job, batch: int) -> Run:
    """With the topics of a saved model, which is a zip of arrays."""
    import gensim
    import numpy as np

    saved = np.load(job["model"])
    weights, eta = saved["weights"], saved["word_prior"]
    words = gensim.utils.FakeDict(weights.shape[1])
    model = gensim.models.LdaModel(None, len(weights), words, alpha=saved["prior"], eta=eta, iterations=100)
    model.state.sstats = (weights - eta).astype(model.dtype)
    model.sync_state()
    known = {int(term): entry for entry, term in enumerate(saved["ids"][saved["kept"]])}

    def run() -> float:
        lines = Path(job["data"]).read_text().splitlines()
        pairs = ([map(int, pair.split(":")) for pair in line.split()[1:]] for line in lines)
        documents = [
            [(known[term], count) for term, count in pairs_of_document if term in known]
            for pairs_of_document in pairs
        ]
        return model.log_perplexity(documents) * sum(
            count for pairs_of_document in documents for _, count in pairs_of_document
        )

    return run


def create_read_run(job: Job, batch: int) -> Run:
    """The log-likelihood under a uniform model needs only the number of tokens."""
    import datasets
    import tokenizers

    datasets.disable_progress_bars()
    tokenizer = tokenizers.Tokenizer.from_pretrained(job["tokenizer"])
    extension = Path(job["data"]).suffixes[0][1:]
    builder = {"txt": "text", "jsonl": "json", "tsv": "csv"}.get(extension, extension)
    options = {"sep": "\t" if extension == "tsv" else ",", "na_filter": False} if builder == "csv" else {}

    def run() -> float:
        with tempfile.TemporaryDirectory() as cache:
            data = getattr(datasets.Dataset, f"from_{builder}")(job["data"], cache_dir=cache, **options)
            encoded = (tokenizer.encode_batch_fast(part["text"]) for part in data.iter(batch))
            return -sum(len(tokens) for part in encoded for tokens in part) * math.log(
                tokenizer.get_vocab_size()
            )

    return run
