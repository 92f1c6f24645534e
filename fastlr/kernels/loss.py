"""The logistic and softmax losses on lanes, stable at any margin.

exp and log are polynomials, because the C library's do not vectorise. Each is accurate to a few
units in the last place of its lanes' precision.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from llvmlite import ir
from llvmlite.ir import IRBuilder, Value
from numba.core.base import BaseContext as Context
from numba.core.typing import Signature
from numba.extending import intrinsic

from fastlr.kernels.simd import (
    Lanes,
    lane_max,
    lane_sum,
    like,
    load,
    maximum,
    minimum,
    store,
    where,
    zeros,
)
from fastlr.runtime.jit import Operands, helper

# ln 2 in two parts; the first has few enough bits that its product with an exponent is exact.
_LN2_HIGH = 0.693359375
_LN2_LOW = -2.1219444005469058e-4


class _Code:
    """Emits the instructions for one kind of lanes. Python numbers become constants."""

    def __init__(self, builder: IRBuilder, vector: Any, single: bool) -> None:
        self.builder = builder
        self.single = single
        self.floats = vector
        self.integers = ir.VectorType(ir.IntType(32 if single else 64), vector.count)
        self.mantissa_bits = 23 if single else 52
        # Adding this rounds to an integer and leaves it in the low bits.
        self.rounder = 1.5 * 2.0**self.mantissa_bits

    def number(self, x: Value) -> Value:
        return self.floats([x] * self.floats.count) if isinstance(x, float) else x

    def op(self, instruction: str, a: Value, b: Value) -> Value:
        emit = getattr(self.builder, instruction)
        return emit(self.number(a), self.number(b), flags=("contract",))

    def multiply_add(self, a: Value, b: Value, c: Value) -> Value:
        return self.op("fadd", self.op("fmul", a, b), c)

    def bits(self, x: Value) -> Value:
        return self.builder.bitcast(self.number(x), self.integers)

    def shift(self, instruction: str, bits: Value) -> Value:
        places = self.integers([self.mantissa_bits] * self.integers.count)
        return getattr(self.builder, instruction)(bits, places)

    def polynomial(self, x: Value, terms: Sequence[Any]) -> Value:
        """Estrin's scheme: a chain of log₂ n operations, where Horner's has n."""
        while len(terms) > 1:
            pairs = [terms[k : k + 2] for k in range(0, len(terms), 2)]
            terms = [self.multiply_add(p[1], x, p[0]) if len(p) == 2 else p[0] for p in pairs]
            x = self.op("fmul", x, x)
        return terms[0]

    def twice_atanh(self, s: Value, terms: int) -> Value:
        series = self.polynomial(self.op("fmul", s, s), [2 / (2 * k + 1) for k in range(terms)])
        return self.op("fmul", s, series)


def _on_lanes(formula: Callable[[_Code, Any], Any]) -> Any:
    def emit(context: Context, builder: IRBuilder, signature: Signature, values: Operands) -> Value:
        single = signature.return_type.dtype.bitwidth == 32
        return formula(_Code(builder, values[0].type, single), values[0])

    return intrinsic(lambda typing, x: (x(x), emit) if isinstance(x, Lanes) else None)


@_on_lanes
def exp(code: _Code, x: Value) -> Value:
    """eˣ for x up to about 80. It is 0 well before products with it turn denormal and slow."""
    rounded = code.multiply_add(x, 1 / math.log(2), code.rounder)
    power = code.op("fsub", rounded, code.rounder)
    rest = code.multiply_add(power, -_LN2_LOW, code.multiply_add(power, -_LN2_HIGH, x))
    series = code.polynomial(rest, [1 / math.factorial(k) for k in range(7 if code.single else 13)])
    scaled = code.builder.add(code.bits(series), code.shift("shl", code.bits(rounded)))
    vanishes = code.builder.fcmp_ordered("<", x, code.number(-60.0 if code.single else -650.0))
    result = code.builder.bitcast(scaled, code.floats)
    return code.builder.select(vanishes, code.number(0.0), result)


@_on_lanes
def log(code: _Code, x: Value) -> Value:
    """ln x for x > 0. It is finite at 0, so that x·log(x) is 0 there."""
    builder = code.builder
    exponent = code.shift("ashr", builder.sub(code.bits(x), code.bits(math.sqrt(0.5))))
    mantissa = builder.bitcast(builder.sub(code.bits(x), code.shift("shl", exponent)), code.floats)
    biased = builder.bitcast(builder.add(exponent, code.bits(code.rounder)), code.floats)
    s = code.op("fdiv", code.op("fsub", mantissa, 1.0), code.op("fadd", mantissa, 1.0))
    power = code.op("fsub", biased, code.rounder)
    return code.multiply_add(power, math.log(2), code.twice_atanh(s, 5 if code.single else 11))


@_on_lanes
def log1p(code: _Code, x: Value) -> Value:
    """ln(1 + x) for x in [0, 1]."""
    s = code.op("fdiv", x, code.op("fadd", x, 2.0))
    return code.twice_atanh(s, 7 if code.single else 16)


@helper
def sigmoid(z: Lanes) -> Lanes:
    small = exp(-abs(z))
    return where(z > 0, 1, small) / (1 + small)


@helper
def log_sigmoid(z: Lanes) -> Lanes:
    """ln σ(z)."""
    return minimum(z, 0) - log1p(exp(-abs(z)))


@helper
def binary_entropy(p: Lanes) -> Lanes:
    small = maximum(minimum(p, 1 - p), 0)
    return (1 - small) * log1p(small / (1 - small)) - small * log(small)


@helper
def logistic_loss(margin: Lanes, doubt: float) -> Lanes:
    """The cross-entropy of a label that gives a share `doubt` to its other side, less the label's
    own entropy. So a perfect answer costs 0, for a grade too."""
    loss = -log_sigmoid(margin)
    return loss + margin * doubt - binary_entropy(like(margin, doubt)) if doubt else loss


@helper
def softmax(scores: np.ndarray, blocks: int) -> Lanes:
    """Turn `scores[:blocks]` into probabilities. Return their log-sum-exp, in every lane."""
    top = load(scores, 0)
    for block in range(1, blocks):
        top = maximum(top, load(scores, block))
    top = like(top, lane_max(top))
    total = zeros(scores)
    for block in range(blocks):
        weight = exp(load(scores, block) - top)
        store(scores, block, weight)
        total += weight
    total = like(total, lane_sum(total))
    inverse = 1 / total
    for block in range(blocks):
        store(scores, block, load(scores, block) * inverse)
    return top + log(total)
