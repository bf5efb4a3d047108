"""User-supplied word lists: vocabularies and stop words."""

import os
from collections import Counter
from collections.abc import Iterable, Mapping, Set
from typing import Any

from lmppl.errors import InputError
from lmppl.utils.file_io import expand_path, open_bytes
from lmppl.utils.text_decoding import read_blocks, split_lines


def read_words(source: Any, encoding: str) -> list[str]:
    """Return the word of each id, from a file with one word per line, a list, or a mapping between words and ids."""
    name = "The vocabulary"
    if isinstance(source, str | os.PathLike):
        name = os.fspath(source)
        words = read_lines(name, encoding)
        while words and not words[-1]:
            words.pop()
        if "" in words:
            raise InputError(f"{name}, line {words.index('') + 1} is blank. Put one word on each line.")
    elif isinstance(source, Mapping):
        # A lookup by id would mutate a gensim Dictionary.
        pairs = getattr(source, "token2id", source).items()
        by_id = dict((b, a) if isinstance(a, str) else (a, b) for a, b in pairs)
        words = [by_id.get(number) for number in range(len(by_id))]  # type: ignore[misc]
    else:
        words = list(source) if isinstance(source, Iterable) and not isinstance(source, Set) else []
    if not words or not all(isinstance(word, str) for word in words):
        raise InputError(f"{name} must give a word for each id from 0 on, as a file, a list or a mapping.")
    if len(set(words)) < len(words):
        raise InputError(f"{name} has {str(Counter(words).most_common(1)[0][0])!r} twice. Rename one.")
    return list(map(str, words))


def read_lines(name: str, encoding: str) -> list[str]:
    with open_bytes(expand_path(name)) as stream:
        return [line.strip(" \t\n") for line in split_lines(read_blocks(stream, name, encoding), name)]
