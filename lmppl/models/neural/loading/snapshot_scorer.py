"""The base class of scorers for a model that the caller owns, and may change between evaluations."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from lmppl.models.neural.engine.engine import Engine
from lmppl.models.neural.loading.module_state import ModuleState, read_module_states
from lmppl.models.neural.loading.snapshot import ModelSnapshot
from lmppl.models.neural.scorer import NeuralScorer
from lmppl.utils.hashing import generate_unique_id


class SnapshotScorer(NeuralScorer):
    """Caches the engine until the model's snapshot changes. A function has no snapshot, so its engine is not reused.

    The caller may train the model, so weight copies are dropped after each session.
    """

    model: Any
    _snapshot: ModelSnapshot | None = None
    _revision: str | None = None

    def create_engine(self) -> Engine:
        raise NotImplementedError

    def compute_revision(self, states: list[ModuleState]) -> str | None:
        """Return the hash of the model with `states`, or None to give each session a new revision."""
        return None

    @contextmanager
    def open_engine(self) -> Iterator[tuple[Engine, str]]:
        with self._lock:
            states = read_module_states(self.model) if isinstance(self.model, nn.Module) else []
            snapshot = ModelSnapshot(states) if states else None
            if self._engine is None or snapshot is None or not snapshot.equals(self._snapshot):
                self._engine = None  # free the old clone first
                self._engine = self.create_engine()
                self._snapshot, self._revision = snapshot, self.compute_revision(states)
            engine, revision = self._engine, self._revision
        try:
            yield engine, revision or generate_unique_id()
        finally:
            engine.clear_weight_copies()

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Pickle the model itself, with a function's closure. The receiving process creates a new engine."""
        return type(self), (self.model, self.settings), {"settings": self.settings}
