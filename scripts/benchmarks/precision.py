"""The drift and speedup of `fast` against `exact`, on texts other than its validation sample."""

import argparse
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from unittest import mock

import numpy as np

import lmppl
from benchmarks.timing import print_row
from lmppl.models.neural import compat
from lmppl.models.neural.engine import engine
from lmppl.models.neural.engine.precision import INT8_HEAD, MIXED_BFLOAT16, PrecisionPolicy

HEADER = ("model", "`fast` ran", "drift in validation", "drift on each text", "error of a token", "speedup")
MODELS = ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M", "EleutherAI/pythia-70m"]
POLICIES = {policy.name: policy for policy in (INT8_HEAD, MIXED_BFLOAT16)}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--text", type=Path, nargs="+", required=True)
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--tokens", type=int, default=20_480)
    parser.add_argument(
        "--emulate", choices=POLICIES, help="a policy that this CPU lacks; gives the drift, but no speedup"
    )


def run(args: argparse.Namespace) -> None:
    with emulate_policy(POLICIES[args.emulate]) if args.emulate else nullcontext():
        for name in args.models:
            _measure_model(name, args)


@contextmanager
def emulate_policy(policy: PrecisionPolicy) -> Iterator[None]:
    """Make `policy` the only candidate of `fast`. In float64, the matmul of int8 values is exact."""
    with (
        mock.patch.object(engine, "get_fast_policies", return_value=[policy]),
        mock.patch.object(compat, "multiply_int8", lambda x, y: (x.double() @ y.double()).int()),
    ):
        yield


def _measure_model(name: str, args: argparse.Namespace) -> None:
    settings = {"window": 1024, "stride": 1024, "max_tokens": args.tokens, "per": "token"}
    scorers = [lmppl.load(name, precision=precision, **settings) for precision in ("exact", "fast")]
    drifts, errors, speedups = [], [], []
    for text in args.text:
        exact, fast = (lmppl.evaluate(scorer, text) for scorer in scorers)
        differences = [
            a["log_likelihood"] - b["log_likelihood"] for a, b in zip(exact.rows, fast.rows, strict=True)
        ]
        drifts.append(f"{fast.perplexity / exact.perplexity - 1:+.3%}")
        errors.append(f"{np.sqrt(np.mean(np.square(differences))):.3f}")
        speedups.append(exact.seconds / fast.seconds)
    print_row(
        name.rpartition("/")[2],
        fast.precision,
        f"{fast.precision_drift:+.3%}",
        ", ".join(drifts),
        ", ".join(errors),
        "" if args.emulate else f"{np.median(speedups):.2f}x",
    )
