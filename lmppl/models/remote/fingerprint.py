"""Identify a server's weights, which its API does not report, by their log-probabilities on a probe sentence.

A server's values can vary with its load, because the batch size selects its kernels. So a fingerprint holds several
samples, and their variation sets the tolerance. Distances are root-mean-square differences, in nats per token.
"""

import threading
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np

from lmppl.errors import ModelError
from lmppl.models.remote.completions import CLAMPED_LOG_PROB, CompletionsEndpoint
from lmppl.utils.columns import Floats, Ints
from lmppl.utils.hashing import hash_values

PROBE_TEXT = "The river rose 14 feet overnight, and by morning the old bridge was gone."
PROBE_BATCH_SIZE = 16
NOISE_MULTIPLE = 4  # the tolerance, relative to the largest distance between two samples
MIN_TOLERANCE, MAX_TOLERANCE = 1e-3, 0.5
MEASUREMENT_ATTEMPTS = 3  # the first shares the server with this session's other requests


@dataclass(frozen=True, eq=False)
class WeightsFingerprint:
    probe_ids: Ints  # (target_count + 1,)
    samples: Floats  # (sample_count, target_count); the first and the last were each requested alone
    weight_version: Any

    @classmethod
    def from_server(cls, endpoint: CompletionsEndpoint, probe_ids: Ints) -> Self:
        responses = [endpoint.request_scores([probe_ids] * count) for count in (1, PROBE_BATCH_SIZE, 1)]
        samples = [_to_sample(log_probs) for response in responses for log_probs in response.log_probs]
        fingerprint = cls(probe_ids, np.stack(samples), responses[0].weight_version)
        if fingerprint.noise > MAX_TOLERANCE:
            raise ModelError(
                f"{endpoint.client.url} gave log-probabilities that differ by {fingerprint.noise:.2g} nats for one "
                "prompt. Check that its weights are not being updated, and that its replicas serve one model."
            )
        return fingerprint

    @cached_property
    def noise(self) -> float:
        """Return the largest distance between two samples."""
        return float(_compute_distances(self.samples[:, None], self.samples).max())

    @property
    def tolerance(self) -> float:
        return min(max(NOISE_MULTIPLE * self.noise, MIN_TOLERANCE), MAX_TOLERANCE)

    def compute_revision(self, model_id: str) -> str:
        """Hash the fingerprint. If the weights changed while it was measured, the hash is that of neither."""
        first, last = self.samples[[0, -1]].round(4)
        values = [model_id, first] if np.array_equal(first, last) else [model_id, first, last]
        return hash_values(values if self.weight_version is None else [*values, self.weight_version])

    def compute_distance(self, log_probs: Floats) -> float:
        """Return the distance from a response to the probe, (target_count + 1,), to the nearest sample."""
        return float(_compute_distances(_to_sample(log_probs), self.samples).min())

    def matches_fingerprint(self, other: Self) -> bool:
        if self.weight_version != other.weight_version or not np.array_equal(self.probe_ids, other.probe_ids):
            return False
        distance = _compute_distances(self.samples[:, None], other.samples).min()
        return bool(distance <= max(self.tolerance, other.tolerance))


class WeightsVerifier:
    """Check that each response of a session came from the weights of `fingerprint`. Threads may share it."""

    def __init__(self, endpoint: CompletionsEndpoint, fingerprint: WeightsFingerprint) -> None:
        self._endpoint, self._fingerprint = endpoint, fingerprint
        self._tolerance = fingerprint.tolerance
        self._lock = threading.Lock()

    def request_verified_scores(self, prompts: list[Ints]) -> list[Floats]:
        """Return the log-probabilities of `prompts`. The probe is sent with them, as the last prompt."""
        scores = self._endpoint.request_scores([*prompts, self._fingerprint.probe_ids])
        distance = self._fingerprint.compute_distance(scores.log_probs[-1])
        if scores.weight_version != self._fingerprint.weight_version or not self._is_noise(distance):
            raise ModelError(
                f"The weights of {self._endpoint.model_name} at {self._endpoint.client.url} changed during the "
                "run, so no result is stored. Run it again while the server is not being updated."
            )
        return scores.log_probs[:-1]

    def _is_noise(self, distance: float) -> bool:
        """Return True if `distance` is within the tolerance, or if a new fingerprint shows unchanged weights."""
        with self._lock:  # other threads wait here, so the server's load drops during the measurements
            if distance <= self._tolerance:
                return True
            for _ in range(MEASUREMENT_ATTEMPTS if distance <= MAX_TOLERANCE else 0):
                current = WeightsFingerprint.from_server(self._endpoint, self._fingerprint.probe_ids)
                if self._fingerprint.matches_fingerprint(current):
                    self._tolerance = max(distance, current.tolerance)
                    return True
            return False


def _to_sample(log_probs: Floats) -> Floats:
    """Drop the NaN of the first token, and make -inf finite."""
    return np.maximum(log_probs[1:], CLAMPED_LOG_PROB)


def _compute_distances(left: Floats, right: Floats) -> Floats:
    return np.sqrt(np.square(left - right).mean(-1))
