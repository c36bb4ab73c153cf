"""Numba kernels: compiled on first use and cached on disk, with a few instructions that Numba has no word for."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic, register_jitable

F = TypeVar("F", bound=Callable[..., Any])

_BYTE_POINTER = ir.IntType(8).as_pointer()


def kernel(function: F) -> F:
    try:
        return cast(F, numba.njit(cache=True, nogil=True)(function))
    except RuntimeError:  # No folder for the cache can be written to.
        return cast(F, numba.njit(nogil=True)(function))


def subroutine(function: F) -> F:
    """A function that only kernels call. It compiles faster than a kernel, having no wrapper for Python."""
    return cast(F, register_jitable(function))


def _prefetch_definition(_context: Any, address: Any) -> Any:
    def emit(_target: Any, builder: Any, _signature: Any, arguments: Any) -> None:
        int32 = ir.IntType(32)
        signature = ir.FunctionType(ir.VoidType(), [_BYTE_POINTER, int32, int32, int32])
        function = cgutils.get_or_insert_function(builder.module, signature, "llvm.prefetch.p0")
        # For reading, into every level of the data cache.
        builder.call(function, [builder.inttoptr(arguments[0], _BYTE_POINTER), int32(0), int32(3), int32(1)])

    return types.void(address), emit


def _copying(instruction: Callable[..., None]) -> Any:
    def definition(_context: Any, to: Any, source: Any, size: Any) -> Any:
        def emit(_target: Any, builder: Any, _signature: Any, arguments: Any) -> None:
            pointers = (builder.inttoptr(address, _BYTE_POINTER) for address in arguments[:2])
            instruction(builder, *pointers, arguments[2], 1)

        return types.void(to, source, size), emit

    return intrinsic(definition)


def _load_definition(_context: Any, address: Any) -> Any:
    def emit(_target: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        int64 = ir.IntType(64)
        return builder.load(builder.inttoptr(arguments[0], int64.as_pointer()), align=1)

    return types.int64(address), emit


def _trailing_zeros_definition(_context: Any, number: Any) -> Any:
    def emit(_target: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        return builder.cttz(arguments[0], cgutils.false_bit)

    return number(number), emit


trailing_zeros = intrinsic(_trailing_zeros_definition)
# These take addresses as integers, and work only inside a kernel.
prefetch, copy_bytes = intrinsic(_prefetch_definition), _copying(cgutils.raw_memcpy)
move_bytes = _copying(cgutils.raw_memmove)
"""`copy_bytes` for places that may overlap."""
load_word = intrinsic(_load_definition)
"""The eight bytes at any address, as an int64."""
