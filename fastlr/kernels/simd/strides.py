"""The work on `STRIDE` neighbouring nonzeros of a row, with no loop.

Their values are converted, and for lanes of width 1 also multiplied, as one vector. LLVM does not
find that by itself. Every width does the same operations in order, and so gets the same bits.
"""

from typing import Any

from llvmlite import ir
from numba.core import cgutils, config, types
from numba.extending import intrinsic

from fastlr.kernels.simd.access import element_address, lanes_of
from fastlr.kernels.simd.lanes import Lanes, call_llvm, convert, halved, splat, suffix

STRIDE = 8

_HALF = STRIDE // 2


class _Stride:
    """Emits code for an intrinsic whose arguments start with weights, indices, values and k."""

    def __init__(self, context: Any, builder: Any, signature: Any, values: Any) -> None:
        self.context, self.builder = context, builder
        weights, indices, numbers, at = list(zip(signature.args, values, strict=True))[:4]
        self.stored = lanes_of(weights[0])
        first = context.cast(builder, at[1], at[0], types.intp)
        self.places = []
        for k in range(STRIDE):
            entry = element_address(context, builder, *indices, builder.add(first, first.type(k)))
            feature = context.cast(builder, builder.load(entry), indices[0].dtype, types.intp)
            self.places.append(self._as(element_address(context, builder, *weights, feature)))
        if config.BOUNDSCHECK:
            element_address(context, builder, *numbers, builder.add(first, first.type(STRIDE - 1)))
        self._numbers = Lanes(numbers[0].dtype, STRIDE)
        self._address = self._as(element_address(context, builder, *numbers, first), self._numbers)

    def _as(self, address: Any, lanes: Lanes | None = None) -> Any:
        vector = self.context.get_value_type(lanes or self.stored)
        return self.builder.bitcast(address, vector.as_pointer())

    def values(self, lanes: Lanes) -> Any:
        """All of them as one vector, in the precision of `lanes`."""
        loaded = self.builder.load(self._address, align=4)
        return self.convert(loaded, self._numbers, Lanes(lanes.dtype, STRIDE))

    def convert(self, value: Any, source: Lanes, target: Lanes) -> Any:
        return convert(self.context, self.builder, value, source, target)

    def weight(self, k: int, lanes: Lanes) -> Any:
        return self.convert(self.builder.load(self.places[k], align=4), self.stored, lanes)

    def spread(self, vector: Any, k: int, width: int) -> Any:
        """Element k in each of `width` lanes."""
        return splat(self.builder, self.builder.extract_element(vector, cgutils.int32_t(k)), width)

    def multiply_add(self, a: Any, b: Any, c: Any) -> Any:
        return call_llvm(self.builder, f"llvm.fmuladd.{suffix(a.type)}", a.type, a, b, c)

    def gathered(self, x: Any, first: int, lanes: Lanes) -> tuple[Any, Any]:
        """Half a stride of weights of width 1 as one vector, and their values `x` as another."""
        picks = ir.VectorType(cgutils.int32_t, _HALF)(list(range(first, first + _HALF)))
        x = self.builder.shuffle_vector(x, x, picks)
        weights = ir.Constant(x.type, ir.Undefined)
        for k in range(_HALF):
            weight = self.builder.extract_element(self.weight(first + k, lanes), cgutils.int32_t(0))
            weights = self.builder.insert_element(weights, weight, cgutils.int32_t(k))
        return weights, x


@intrinsic
def stride_dot(typing: Any, weights: Any, indices: Any, values: Any, k: Any, zero: Any) -> Any:
    """Σ weights[indices[j]] · values[j] over the stride from k, in the precision of `zero`."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        stride = _Stride(context, builder, signature, arguments)
        x = stride.values(zero)
        if zero.width == 1:
            low, high = (stride.gathered(x, first, zero) for first in (0, _HALF))
            return halved(builder, stride.multiply_add(*high, builder.fmul(*low)), builder.fadd)
        terms = [(stride.weight(j, zero), stride.spread(x, j, zero.width)) for j in range(STRIDE)]
        a, b, c, d = (
            stride.multiply_add(*terms[_HALF + j], builder.fmul(*terms[j])) for j in range(_HALF)
        )
        return builder.fadd(builder.fadd(a, c), builder.fadd(b, d))

    return zero(weights, indices, values, k, zero), emit


@intrinsic
def stride_add(typing: Any, weights: Any, indices: Any, values: Any, k: Any, step: Any) -> Any:
    """weights[indices[j]] += step · values[j] over the stride from k."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        stride = _Stride(context, builder, signature, arguments)
        wider = max(step, stride.stored, key=lambda lanes: lanes.dtype.bitwidth)
        x, factor = stride.values(wider), stride.convert(arguments[4], step, wider)
        for j, place in enumerate(stride.places):
            value = stride.spread(x, j, step.width)
            moved = stride.multiply_add(factor, value, stride.weight(j, wider))
            builder.store(stride.convert(moved, wider, stride.stored), place, align=4)

    return types.void(weights, indices, values, k, step), emit
