"""A record's position: one integer that orders the corpus, and joins the results of separate passes over it."""

from collections.abc import Sequence
from itertools import groupby
from operator import attrgetter
from typing import Any

import numpy as np

from lmppl.data.documents import Document
from lmppl.utils.columns import Ints

INDEX_BITS = 36  # for the record's index in its file; the higher bits are the file's index in the corpus


def locate_documents(documents: Sequence[Document]) -> dict[str, Any]:
    """Return the file names and record indices of `documents`, which do not depend on the corpus's other files."""
    if documents and documents[0].file == documents[-1].file:
        runs = [[documents[0].file, len(documents)]]
    else:
        runs = [[name, len(list(run))] for name, run in groupby(documents, attrgetter("file"))]
    return {
        "file_runs": runs,
        "index": np.fromiter(map(attrgetter("index"), documents), np.int64, len(documents)),
    }


def compute_positions(locations: dict[str, Any], file_indices: dict[str, int]) -> Ints:
    """Convert the result of `locate_documents`. In a shard that starts mid-file, add the earlier records' count."""
    runs = locations["file_runs"]
    file_starts = np.array([file_indices[name] << INDEX_BITS for name, _ in runs], np.int64)
    return np.repeat(file_starts, [length for _, length in runs]) + locations["index"]
