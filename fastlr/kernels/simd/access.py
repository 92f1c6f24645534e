"""Moving lanes to and from arrays.

An array of lanes has shape (n, WIDTH), or (n,) for lanes of width 1: the number of dimensions is
how the width reaches the compiler. Indices are never negative, so nothing here wraps around.
"""

import math
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils, config, types
from numba.extending import intrinsic

from fastlr.kernels.simd.lanes import WIDTH, Lanes, call_llvm, convert, splat, suffix

CACHE_LINE = 64


def aligned_zeros(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """Zeros that start on a cache line, so that a feature's lanes never straddle two."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    raw = np.zeros(size + CACHE_LINE, np.uint8)
    start = -raw.ctypes.data % CACHE_LINE
    return raw[start : start + size].view(dtype).reshape(shape)


def as_lanes(array: np.ndarray) -> np.ndarray:
    """An array of shape (..., width) in the form that kernels take."""
    return array.reshape(array.shape[:-1]) if array.shape[-1] == 1 else array


def lanes_of(array: Any) -> Lanes:
    return Lanes(array.dtype, 1 if array.ndim == 1 else WIDTH)


def element_address(
    context: Any, builder: Any, kind: Any, value: Any, index: Any, *, checked: bool = True
) -> Any:
    """The address of `array[index]`, for an array of this `kind`."""
    array = context.make_array(kind)(context, builder, value)
    if checked and config.BOUNDSCHECK:
        cgutils.do_boundscheck(context, builder, index, builder.extract_value(array.shape, 0))
    return builder.gep(array.data, [builder.mul(index, index.type(lanes_of(kind).width))])


def _address(context: Any, builder: Any, signature: Any, values: Any, checked: bool = True) -> Any:
    """That of the first two arguments of an intrinsic."""
    index = context.cast(builder, values[1], signature.args[1], types.intp)
    return element_address(context, builder, signature.args[0], values[0], index, checked=checked)


@intrinsic
def load(typing: Any, array: Any, index: Any) -> Any:
    lanes = lanes_of(array)

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        vector = context.get_value_type(lanes)
        address = _address(context, builder, signature, values)
        return builder.load(builder.bitcast(address, vector.as_pointer()), align=4)

    return lanes(array, index), emit


@intrinsic
def store(typing: Any, array: Any, index: Any, value: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        vector = convert(context, builder, values[2], value, lanes_of(array))
        address = _address(context, builder, signature, values)
        builder.store(vector, builder.bitcast(address, vector.type.as_pointer()), align=4)

    return types.void(array, index, value), emit


@intrinsic
def zeros(typing: Any, array: Any) -> Any:
    """Lanes of zero, of the kind that `array` holds."""
    lanes = lanes_of(array)
    return lanes(array), lambda context, *_: context.get_value_type(lanes)(None)


def _run(context: Any, builder: Any, signature: Any, values: Any) -> tuple[Any, Any, Any]:
    """Type, address and mask of the up to WIDTH elements in `array[start:stop]`."""
    start, stop = (context.cast(builder, values[k], signature.args[k], types.intp) for k in (1, 2))
    if config.BOUNDSCHECK:
        array = context.make_array(signature.args[0])(context, builder, values[0])
        past_the_end = builder.add(array.nitems, stop.type(1))
        for index in start, stop:
            cgutils.do_boundscheck(context, builder, index, past_the_end)
    count = builder.trunc(builder.sub(stop, start), cgutils.int32_t)
    ramp = ir.VectorType(cgutils.int32_t, WIDTH)(list(range(WIDTH)))
    mask = builder.icmp_signed("<", ramp, splat(builder, count, WIDTH))
    vector = context.get_value_type(Lanes(signature.args[0].dtype, WIDTH))
    address = _address(context, builder, signature, values, checked=False)
    return vector, builder.bitcast(address, vector.as_pointer()), mask


@intrinsic
def load_run(typing: Any, array: Any, start: Any, stop: Any, fill: Any) -> Any:
    """The first WIDTH elements of `array[start:stop]`, padded with `fill`."""
    lanes = Lanes(array.dtype, WIDTH)

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        vector, address, mask = _run(context, builder, signature, values)
        padding = convert(context, builder, values[3], fill, lanes)
        name = f"llvm.masked.load.{suffix(vector)}.p0"
        return call_llvm(builder, name, vector, address, cgutils.int32_t(4), mask, padding)

    return lanes(array, start, stop, fill), emit


@intrinsic
def store_run(typing: Any, array: Any, start: Any, stop: Any, value: Any) -> Any:
    """Write as many lanes as fit into `array[start:stop]`."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        vector, address, mask = _run(context, builder, signature, values)
        lanes = convert(context, builder, values[3], value, Lanes(array.dtype, WIDTH))
        name = f"llvm.masked.store.{suffix(vector)}.p0"
        call_llvm(builder, name, ir.VoidType(), lanes, address, cgutils.int32_t(4), mask)

    return types.void(array, start, stop, value), emit


def _fetch(builder: Any, address: Any, size: int) -> None:
    read, second_level, data = (cgutils.int32_t(flag) for flag in (0, 2, 1))
    for offset in range(0, size, CACHE_LINE):
        byte = builder.gep(builder.bitcast(address, cgutils.voidptr_t), [cgutils.intp_t(offset)])
        call_llvm(builder, "llvm.prefetch.p0", ir.VoidType(), byte, read, second_level, data)


def _bytes_of(array: Any) -> int:
    return int(lanes_of(array).width * array.dtype.bitwidth // 8)


@intrinsic
def prefetch(typing: Any, array: Any, index: Any) -> Any:
    """Start to fetch `array[index]`. An index past the end is harmless."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        _fetch(builder, _address(context, builder, signature, values, False), _bytes_of(array))

    return types.void(array, index), emit


@intrinsic(prefer_literal=True)
def prefetch_each(typing: Any, array: Any, indices: Any, start: Any, count: Any) -> Any:
    """`prefetch(array, j)` for each j of `indices[start:start + count]`, for a constant count."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        for k in range(count.literal_value):
            at = builder.add(values[2], values[2].type(k))
            j = builder.load(element_address(context, builder, indices, values[1], at))
            j = context.cast(builder, j, indices.dtype, types.intp)
            address = element_address(context, builder, array, values[0], j, checked=False)
            _fetch(builder, address, _bytes_of(array))

    return types.void(array, indices, types.intp, count), emit
