"""Keep libraries from downloading kernels from the Hub, which are remote code.

transformers fetches one unasked for several quantization methods and architectures, and bitsandbytes does on import.
`USE_HUB_KERNELS=NO` covers only some of those calls, so the function that they all reach is wrapped instead.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

from transformers.integrations import hub_kernels

from lmppl.errors import ModelError

_UNTRUSTED_MODEL: ContextVar[str | None] = ContextVar("untrusted_model", default=None)


@contextmanager
def block_hub_kernels(model_name: str) -> Iterator[None]:
    """Make each request for a Hub kernel on this thread raise `ModelError`. Other threads are not affected."""
    if find_spec("kernels"):
        import kernels

        for module, attribute in [(kernels, "get_kernel"), (hub_kernels, "get_kernel_hub")]:
            if (loader := getattr(module, attribute, None)) and not isinstance(loader, _GuardedLoader):
                setattr(module, attribute, _GuardedLoader(loader))
    token = _UNTRUSTED_MODEL.set(model_name)
    try:
        yield
    finally:
        _UNTRUSTED_MODEL.reset(token)


@dataclass(frozen=True)
class _GuardedLoader:
    """Stays installed, because a library may keep a reference to it. Outside the context it only delegates."""

    get_kernel: Callable[..., Any]

    def __call__(self, repo_id: str, *args: Any, **kwargs: Any) -> Any:
        if model_name := _UNTRUSTED_MODEL.get():
            raise ModelError(
                f"{model_name} needs the Hub kernel {repo_id}, which is remote code. "
                "If you trust it, add --trust-remote-code."
            )
        return self.get_kernel(repo_id, *args, **kwargs)
