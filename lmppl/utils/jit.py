"""Compile kernels with Numba. Importing Numba is slow, so import a module of kernels only where it is used.

A kernel allocates nothing and checks no bounds, so its caller provides large enough arrays. Numba invalidates cached
code only when the kernel's own file changes, so a kernel must not call one from another file.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numba
from llvmlite import ir
from numba.core import caching, cgutils
from numba.extending import intrinsic

PREFETCH_DISTANCE = 16  # in loop iterations; enough to hide the latency of main memory


class _KernelCache(caching.FunctionCache):
    """Numba's disk cache, with a faster load. A cache file that is corrupt or unwritable only causes a miss."""

    def load_overload(self, signature: Any, target_context: Any) -> Any:
        """Load cached code without initializing the compiler, which imports SciPy and doubles the startup time."""
        try:
            compiled = self._load_overload(signature, target_context)
        except Exception:  # unpickling a corrupt file raises many exception types
            with suppress(OSError):
                self.flush()
            return None
        # Two processes that compile different signatures at once can choose the same file name.
        return compiled if compiled and compiled.signature.args == tuple(signature) else None

    def save_overload(self, signature: Any, compiled: Any) -> None:
        with suppress(OSError):
            super().save_overload(signature, compiled)


def compile_kernel[F: Callable[..., Any]](function: F) -> F:
    """Compile `function` on its first call, to run without the GIL.

    The code is cached in `NUMBA_CACHE_DIR`, else beside the source, else in the user's cache directory.
    """
    kernel = numba.njit(nogil=True, error_model="numpy", _nrt=False, no_cfunc_wrapper=True)(function)
    with suppress(RuntimeError):  # none of those directories is writable
        kernel._cache = _KernelCache(function)
    return kernel


# Compiles a function that only kernels call. Its code is cached as part of theirs.
compile_inline: Callable[[Any], Any] = numba.njit(
    error_model="numpy", forceinline=True, _nrt=False, no_cpython_wrapper=True, no_cfunc_wrapper=True
)


@intrinsic
def prefetch_item(typing_context: Any, array_type: Any, index_type: Any) -> Any:
    """Start loading `array[index]` into the CPU cache. An index that is out of bounds is harmless."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        array = context.make_array(array_type)(context, builder, arguments[0])
        index = context.cast(builder, arguments[1], index_type, numba.intp)
        address = cgutils.get_item_pointer(context, builder, array_type, array, [index])
        function_type = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, *[cgutils.int32_t] * 3])
        function = cgutils.get_or_insert_function(builder.module, function_type, "llvm.prefetch.p0")
        options = map(cgutils.int32_t, (0, 3, 1))  # for reading, into all cache levels, as data
        builder.call(function, [builder.bitcast(address, cgutils.voidptr_t), *options])

    return numba.void(array_type, index_type), generate_code
