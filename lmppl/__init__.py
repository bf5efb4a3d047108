"""Evaluate the perplexity of language models.

>>> import lmppl
>>> lmppl.evaluate("openai-community/gpt2", ["The cat sat."]).perplexity  # doctest: +SKIP
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from lmppl.version import __version__ as __version__

if TYPE_CHECKING:
    from lmppl.api import compare as compare
    from lmppl.api import evaluate as evaluate
    from lmppl.api import filter as filter
    from lmppl.api import load as load
    from lmppl.api import run as run
    from lmppl.api import train as train
    from lmppl.api import write_report as write_report
    from lmppl.errors import InputError as InputError
    from lmppl.errors import LmpplError as LmpplError
    from lmppl.errors import RegressionError as RegressionError
    from lmppl.integrations.trainer_callback import PerplexityCallback as PerplexityCallback
    from lmppl.metrics.functional import cross_entropy as cross_entropy
    from lmppl.metrics.functional import empirical_cross_entropy as empirical_cross_entropy
    from lmppl.metrics.functional import entropy as entropy
    from lmppl.metrics.functional import perplexity as perplexity
    from lmppl.metrics.functional import perplexity_from_log_probs as perplexity_from_log_probs
    from lmppl.metrics.functional import perplexity_from_probs as perplexity_from_probs
    from lmppl.metrics.result import Result as Result
    from lmppl.models.base import Scorer as Scorer
    from lmppl.models.topic.adapters import TopicMatrix as TopicMatrix

# Imported on first use, so that `lmppl --help` does not import NumPy.
_LAZY_EXPORTS = {
    "api": ["compare", "evaluate", "filter", "load", "run", "train", "write_report"],
    "integrations.trainer_callback": ["PerplexityCallback"],
    "errors": ["InputError", "LmpplError", "RegressionError"],
    "metrics.functional": [
        "cross_entropy",
        "empirical_cross_entropy",
        "entropy",
        "perplexity",
        "perplexity_from_log_probs",
        "perplexity_from_probs",
    ],
    "models.topic.adapters": ["TopicMatrix"],
    "models.base": ["Scorer"],
    "metrics.result": ["Result"],
}
__all__ = [name for names in _LAZY_EXPORTS.values() for name in names]


def __getattr__(name: str) -> Any:
    for module, names in _LAZY_EXPORTS.items():
        if name in names:
            return getattr(import_module(f"lmppl.{module}"), name)
    raise AttributeError(f"module 'lmppl' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
