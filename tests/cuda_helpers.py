"""Markers and helpers for the tests that run on a GPU or, in a process of their own, on the simulated one."""

import copy
from unittest import mock

import pytest
import reference
import simulated_cuda
import tiny
import torch
from architectures import ARCHITECTURES
from simulated_cuda import H100, T4, gpu, to_cuda

import lmppl
from lmppl.models.neural import session
from lmppl.models.neural.engine import precision_selection

SIMULATED = simulated_cuda.installed is not None
on_cuda = pytest.mark.select_if(torch.cuda.is_available())
simulated = pytest.mark.select_if(SIMULATED)
each_gpu = pytest.mark.parametrize("capability", [H100, T4] if SIMULATED else [None])

SHAPE = {"gain": 0.05, "max_position_embeddings": 1024}
LONG = ["".join(f"{number} {tiny.TEST}" for number in range(4))]


def create_cpu_model(model_type, dtype, **options):
    options = SHAPE | ARCHITECTURES.get(model_type, ({},))[0] | options
    return tiny.create_model(model_type, **options).to(dtype)


def create_model_pair(model_type="llama", dtype=torch.float32, **options):
    """Return a float32 model on the CPU and its `dtype` copy on the GPU. Both have weights rounded to `dtype`."""
    model = create_cpu_model(model_type, dtype, **options)
    return copy.deepcopy(model).float(), to_cuda(model)


def shorten_precision_sample(monkeypatch):
    """Let `fast` select its policy on two sequences instead of eight, for a test that is about something else."""
    monkeypatch.setattr(precision_selection, "SAMPLE_TOKENS", 384)
    monkeypatch.setattr(precision_selection, "SAMPLE_WINDOWS", (256, 128))


def load_scorer(model, **settings):
    return lmppl.load(model, tokenizer=tiny.create_tokenizer(), **settings)


def compute_reference_total(model, texts, **protocol):
    return sum(reference.score_texts(model, tiny.create_tokenizer(), texts, **protocol))


def evaluate_and_record(scorer, texts, **settings):
    """Return the result, and the simulated device's record from the launch of the first batch of text."""
    launch, started = session.TorchSession._launch_batch, []

    def reset_and_launch(*arguments):
        if not started:
            started.append(True)
            gpu.record = simulated_cuda.Record()
        return launch(*arguments)

    with mock.patch.object(session.TorchSession, "_launch_batch", reset_and_launch):
        return lmppl.evaluate(scorer, texts, **settings), gpu.record
