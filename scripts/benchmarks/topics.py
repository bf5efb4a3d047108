"""The variational bound beside gensim's log_perplexity, on the same model and documents.

python scripts/benchmark.py topics --counts ap.dat reuters.ldac --text ptb.valid.txt
"""

import argparse
import tracemalloc
from functools import partial
from pathlib import Path

import gensim
import numpy as np
from scipy import sparse

import lmppl
from benchmarks import timing
from lmppl.config.settings import Settings
from lmppl.data.corpus import Corpus
from lmppl.data.reader import CorpusReader

TOLERANCE = 3e-3


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--counts", type=Path, nargs="*", default=[], help="LDA-C files")
    parser.add_argument("--text", type=Path, nargs="*", default=[], help="text files, a document a line")
    parser.add_argument("--topics", type=int, nargs="+", default=[5, 20, 50])


def run(args: argparse.Namespace) -> None:
    """gensim fits each model on nine tenths of the documents. The other tenth is scored, and then all."""
    for path in args.counts + args.text:
        documents = _read_text_pairs(path) if path in args.text else _read_ldac_pairs(path)
        words = gensim.utils.dict_from_corpus(documents)
        training = [document for number, document in enumerate(documents) if number % 10]
        for topics in args.topics:
            model = gensim.models.LdaModel(training, topics, words, passes=3, eval_every=None, random_state=0)
            _compute_bound(model, documents[:1])  # the first call imports
            for part in (documents[::10], documents):
                work = f"{path.name}, {topics} topics, {len(part):,} documents"
                peers = {"gensim": partial(model.log_perplexity, part)}
                timing.compare_times(
                    work, partial(_compute_bound, model, part), peers, args.rounds, TOLERANCE
                )
    print()
    _measure_memory()


def _compute_bound(model: gensim.models.LdaModel, documents: list) -> float:
    return -lmppl.evaluate(model, documents, estimator="bound").loss


def _read_ldac_pairs(path: Path) -> list:
    bags = (
        document.text for document in CorpusReader(Corpus(path, Settings(format="ldac"))).iter_documents()
    )
    return [list(zip(bag.terms.astype(int).tolist(), bag.counts.tolist(), strict=True)) for bag in bags]


def _read_text_pairs(path: Path) -> list:
    documents = [
        document.text.split() for document in CorpusReader(Corpus(path, Settings())).iter_documents("line")
    ]
    return list(map(gensim.corpora.Dictionary(documents).doc2bow, documents))


def _measure_memory() -> None:
    """What scoring allocates beside its input, as the documents and then their counts grow."""
    random = np.random.default_rng(0)
    model = lmppl.TopicMatrix(random.dirichlet(np.full(50_000, 0.05), 20), prior=0.05)
    for documents, count in [(10_000, 1), (100_000, 1), (10_000, 1000)]:
        counts = sparse.random_array((documents, 50_000), density=0.002, format="csr", rng=random)
        counts.data[:] = count
        tracemalloc.start()
        lmppl.evaluate(model, counts)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        print(
            f"- {counts.nnz:,} counts of {count:,} in {documents:,} documents: {peak / 1e6:.0f} MB at the peak."
        )
