"""Run lm-eval's command line, with `lmppl` as its default model."""

import sys
from collections.abc import Sequence

from lm_eval.__main__ import cli_evaluate

from lmppl.integrations.lm_eval.model import MODEL_NAME
from lmppl.integrations.lm_eval.task_cache import cache_task_configs

_CONFIG_OPTIONS = ("--config", "-C")


def run_command(arguments: Sequence[str]) -> None:
    saved_argv, sys.argv = sys.argv, ["lmppl lm-eval", *add_default_model(arguments)]
    try:
        with cache_task_configs():
            cli_evaluate()
    finally:
        sys.argv = saved_argv


def add_default_model(arguments: Sequence[str]) -> list[str]:
    """Put `--model lmppl` first among the options of `run`, so that a later `--model` overrides it."""
    options = list(arguments[1:] if arguments and arguments[0] == "run" else arguments)
    has_run_options = bool(options) and options[0].startswith("-") and options[0] not in ("-h", "--help")
    # An option would take precedence over the model that a config file names.
    if not has_run_options or any(option.startswith(_CONFIG_OPTIONS) for option in options):
        return list(arguments)
    return ["run", "--model", MODEL_NAME, *options]
