"""lm-eval's model `lmppl`. Importing this package registers it."""

from lmppl.errors import create_missing_package_error

try:
    from lmppl.integrations.lm_eval.model import LmpplLM
except ModuleNotFoundError as error:
    if (error.name or "").partition(".")[0] != "lm_eval":
        raise
    raise create_missing_package_error("lmppl's lm-eval model", "lm-eval") from None

__all__ = ["LmpplLM"]
