"""A disk cache of a reference model's last hidden states, so that it runs once for all of its variants."""

import shutil
import tempfile
from pathlib import Path

import numpy as np

from lmppl.utils.columns import Ints
from lmppl.utils.hashing import hash_values
from lmppl.windowing.chunks import Chunk


class ChunkHiddenStates:
    """A float32 file of shape [token_count, hidden_size] for one chunk."""

    def __init__(self, path: Path, token_count: int) -> None:
        self.path, self._is_cached = path, np.zeros(token_count, bool)
        self._hidden_size = 0

    def get(self, token_indices: Ints) -> np.ndarray | None:
        if not self._is_cached[token_indices].all():
            return None
        return np.asarray(self._open_memmap("r")[token_indices])

    def put(self, token_indices: Ints, hidden_states: np.ndarray) -> None:
        mode, self._hidden_size = "r+" if self._hidden_size else "w+", hidden_states.shape[1]
        self._open_memmap(mode)[token_indices] = hidden_states
        self._is_cached[token_indices] = True

    def _open_memmap(self, mode: str) -> np.ndarray:
        """Map the file for one access only, because mapped pages count as resident memory until it is closed."""
        return np.memmap(self.path, np.float32, mode, shape=(len(self._is_cached), self._hidden_size))  # type: ignore[call-overload]


class HiddenStateCache:
    """Use at most half the free space of the temporary directory. Uncached hidden states are recomputed."""

    def __init__(self) -> None:
        self._directory = tempfile.TemporaryDirectory(prefix="lmppl-", ignore_cleanup_errors=True)
        self._free_bytes = shutil.disk_usage(self._directory.name).free // 2
        self._chunks: dict[str, ChunkHiddenStates] = {}

    def get_or_create(self, chunk: Chunk, hidden_size: int, *key_parts: str) -> ChunkHiddenStates | None:
        """Return the entry of `chunk`, or None if it does not fit.

        `key_parts` lists whatever else determines the hidden states, such as the precision policy.
        """
        protocol = chunk.protocol
        key = hash_values(
            [
                chunk.tokens.id,
                chunk.position,
                chunk.fingerprint,
                protocol.window_spec,
                protocol.window_bos_id,
                key_parts,
            ]
        )
        if (
            key not in self._chunks
            and (byte_count := 4 * hidden_size * len(chunk.tokens)) <= self._free_bytes
        ):
            self._free_bytes -= byte_count
            self._chunks[key] = ChunkHiddenStates(Path(self._directory.name, key), len(chunk.tokens))
        return self._chunks.get(key)

    def close(self) -> None:
        self._directory.cleanup()
