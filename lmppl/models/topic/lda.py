"""Fit LDA with scikit-learn, from a clustered initialization that keeps the topics distinct."""

import warnings

import numpy as np
from scipy.sparse import csr_array
from sklearn.cluster import KMeans
from sklearn.decomposition import LatentDirichletAllocation
from sklearn.exceptions import ConvergenceWarning
from sklearn.preprocessing import normalize
from sklearn.utils.extmath import randomized_svd

from lmppl.models.topic.counts import WordCounts
from lmppl.models.topic.inference import compute_dirichlet_expectation
from lmppl.utils.columns import Ints

MAX_DIMENSIONS = 100  # of the space in which documents are clustered


def fit_lda(counts: WordCounts, topic_count: int, passes: int, seed: int) -> LatentDirichletAllocation:
    """Run batch variational Bayes, initializing each topic with the word counts of a cluster of documents.

    With the random initialization of `fit`, topics often merge permanently, so the seed decides a sweep.
    With no decay and one batch, `partial_fit` takes the same step as `fit`, and accepts an initialization.
    """
    rows = np.unique(counts.document, return_inverse=True)[1]  # empty documents have none
    matrix = csr_array((counts.count.astype(float), (rows, counts.id)))
    document_count, vocab_size = matrix.shape
    model = LatentDirichletAllocation(
        topic_count,
        learning_decay=0,
        batch_size=document_count,
        total_samples=document_count,
        random_state=seed,
    ).partial_fit(matrix[:1])
    initial_topics = np.random.default_rng(seed).uniform(0.9, 1.1, (topic_count, vocab_size))
    clusters = _cluster_documents(matrix, min(topic_count, document_count), seed)
    np.add.at(initial_topics, (clusters[rows], counts.id), counts.count)
    model.components_ = initial_topics
    model.exp_dirichlet_component_ = np.exp(compute_dirichlet_expectation(initial_topics))
    for _ in range(passes):
        model.partial_fit(matrix)
    return model


def _cluster_documents(matrix: csr_array, cluster_count: int, seed: int) -> Ints:
    """Run k-means on the leading singular vectors of the documents' square-root frequencies."""
    dimensions = min(cluster_count, matrix.shape[1], MAX_DIMENSIONS)
    vectors, scales, _ = randomized_svd(normalize(matrix.sqrt()), dimensions, random_state=seed)
    # Duplicate documents cause this warning.
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        return KMeans(cluster_count, n_init=3, random_state=seed).fit_predict(normalize(vectors * scales))
