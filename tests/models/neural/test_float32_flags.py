"""Scoring overrides torch's `fp32_precision` flags, and leaves their values and their inheritance as they were."""

import itertools

import pytest
import torch

from lmppl.models.neural.engine.precision import FLOAT32, TF32, use_precision

BACKENDS = torch.backends
CPU_OPERATORS = (BACKENDS.mkldnn.matmul, BACKENDS.mkldnn.conv)
CUDA_OPERATORS = (BACKENDS.cuda.matmul, BACKENDS.cudnn.conv)


def set_flags(generic, backend, matmul):
    BACKENDS.fp32_precision, BACKENDS.cudnn.fp32_precision = generic, backend
    BACKENDS.mkldnn.set_flags(_fp32_precision=backend)
    BACKENDS.cuda.matmul.fp32_precision = BACKENDS.mkldnn.matmul.fp32_precision = matmul


def observe_flags():
    """Return every resolved flag and legacy getter: now, and after each later change of the generic flag."""
    observed = []
    for generic in (BACKENDS.fp32_precision, "ieee", "tf32", "none"):
        BACKENDS.fp32_precision = generic
        observed += [owner.fp32_precision for owner in (*CPU_OPERATORS, *CUDA_OPERATORS, BACKENDS.cudnn.rnn)]
        for owner in (BACKENDS.cuda.matmul, BACKENDS.cudnn):
            try:
                observed.append(owner.allow_tf32)
            except RuntimeError:
                observed.append("raises")
    return [*observed, BACKENDS.mkldnn.enabled, BACKENDS.mkldnn.deterministic]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("device", "policy"), [("cpu", FLOAT32), ("cuda", FLOAT32), ("cuda", TF32)])
def test_the_flags_are_overridden_and_restored(device, policy):
    is_enabled = BACKENDS.mkldnn.enabled
    try:
        for flags in itertools.product(["none", "ieee", "tf32"], repeat=3):
            set_flags(*flags)
            expected = observe_flags()
            set_flags(*flags)
            with use_precision(policy, torch.device(device), cast_weights=False):
                operators = CPU_OPERATORS if device == "cpu" else CUDA_OPERATORS
                assert {operator.fp32_precision == "tf32" for operator in operators} == {policy.tf32}, flags
            assert observe_flags() == expected, flags
    finally:
        set_flags("none", "none", "none")
    assert BACKENDS.mkldnn.enabled == is_enabled
