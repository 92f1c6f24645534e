"""`Lanes`: a SIMD value with one class in each lane, and its arithmetic.

Kernels are written once, on lanes. A two-class model has lanes of width 1, which LLVM turns into
scalar code; many classes come in blocks of `WIDTH`, which it lowers for whatever CPU is there.
A number mixed with lanes takes their precision, so float32 kernels stay in float32.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

WIDTH = 16

# Compile-time code takes Numba's contexts, builders and types, none of which is annotated.
Emit = Callable[..., Any]


class Lanes(types.Type):
    def __init__(self, dtype: Any, width: int) -> None:
        self.dtype = dtype
        self.width = width
        super().__init__(name=f"Lanes({dtype}, {width})")


@register_model(Lanes)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, lanes: Lanes) -> None:
        element = manager.lookup(lanes.dtype).get_value_type()
        super().__init__(manager, lanes, ir.VectorType(element, lanes.width))


def splat(builder: Any, scalar: Any, width: int) -> Any:
    empty = ir.Constant(ir.VectorType(scalar.type, width), ir.Undefined)
    first = builder.insert_element(empty, scalar, cgutils.int32_t(0))
    return builder.shuffle_vector(first, empty, ir.VectorType(cgutils.int32_t, width)(None))


def convert(context: Any, builder: Any, value: Any, source: Any, target: Lanes) -> Any:
    """A number, or lanes of another precision, as `target`."""
    if not isinstance(source, Lanes):
        return splat(builder, context.cast(builder, value, source, target.dtype), target.width)
    if source == target:
        return value
    resize = builder.fpext if target.dtype == types.float64 else builder.fptrunc
    return resize(value, context.get_value_type(target))


def suffix(vector: Any) -> str:
    """How LLVM spells a vector type in the name of an intrinsic."""
    return f"v{vector.count}{vector.element.intrinsic_name}"


def call_llvm(builder: Any, name: str, result: Any, *arguments: Any, **flags: Any) -> Any:
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    function = cgutils.get_or_insert_function(builder.module, signature, name)
    return builder.call(function, arguments, **flags)


def _common(*operands: Any) -> Lanes | None:
    lanes = [operand for operand in operands if isinstance(operand, Lanes)]
    return max(lanes, key=lambda each: each.dtype.bitwidth, default=None)


def _converted(context: Any, builder: Any, sources: Any, values: Any) -> list[Any]:
    target = _common(*sources)
    assert target is not None
    pairs = zip(values, sources, strict=True)
    return [convert(context, builder, value, source, target) for value, source in pairs]


def _define_binary(function: Any, emit: Emit, *, gives_mask: bool = False) -> None:
    def typer(left: Any, right: Any) -> Lanes | None:
        lanes = _common(left, right)
        return Lanes(types.boolean, lanes.width) if lanes and gives_mask else lanes

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return emit(builder, *_converted(context, builder, signature.args, values))

    type_callable(function)(lambda context: typer)
    for operands in (Lanes, Lanes), (Lanes, types.Number), (types.Number, Lanes):
        lower_builtin(function, *operands)(lower)


def _define_unary(function: Any, emit: Emit) -> None:
    type_callable(function)(lambda context: lambda x: x if isinstance(x, Lanes) else None)
    lower_builtin(function, Lanes)(lambda context, builder, _, values: emit(builder, *values))


def _arithmetic(instruction: str) -> Emit:
    return lambda builder, a, b: getattr(builder, instruction)(a, b, flags=("contract",))


def _comparison(symbol: str) -> Emit:
    return lambda builder, a, b: builder.fcmp_ordered(symbol, a, b)


def _choice(symbol: str) -> Emit:
    return lambda builder, a, b: builder.select(builder.fcmp_ordered(symbol, b, a), b, a)


def minimum(a: Any, b: Any) -> Any:
    raise NotImplementedError("only for kernels")


def maximum(a: Any, b: Any) -> Any:
    raise NotImplementedError("only for kernels")


for _name, _instruction in {"add": "fadd", "sub": "fsub", "mul": "fmul", "truediv": "fdiv"}.items():
    _define_binary(getattr(operator, _name), _arithmetic(_instruction))
    _define_binary(getattr(operator, f"i{_name}"), _arithmetic(_instruction))
_define_binary(operator.lt, _comparison("<"), gives_mask=True)
_define_binary(operator.gt, _comparison(">"), gives_mask=True)
_define_binary(minimum, _choice("<"))
_define_binary(maximum, _choice(">"))
_define_unary(operator.neg, lambda builder, x: builder.fneg(x))
_define_unary(abs, lambda builder, x: call_llvm(builder, f"llvm.fabs.{suffix(x.type)}", x.type, x))


@intrinsic
def where(typing: Any, mask: Any, chosen: Any, otherwise: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        options = _converted(context, builder, signature.args[1:], values[1:])
        return builder.select(values[0], *options)

    lanes = _common(chosen, otherwise)
    return lanes and (lanes(mask, chosen, otherwise), emit)


@intrinsic
def like(typing: Any, model: Any, value: Any) -> Any:
    """`value`, a number or lanes, with the width and precision of `model`."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return convert(context, builder, values[1], value, model)

    return model(model, value), emit


@intrinsic
def mask_of(typing: Any, model: Any, bits: Any) -> Any:
    """A mask as wide as `model`, set in lane k where bit k of `bits` is."""
    mask = Lanes(types.boolean, model.width)

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        low = builder.trunc(values[1], ir.IntType(model.width))
        return builder.bitcast(low, context.get_value_type(mask))

    return mask(model, bits), emit


@intrinsic
def any_lane(typing: Any, mask: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        bits = builder.bitcast(values[0], ir.IntType(mask.width))
        return builder.icmp_unsigned("!=", bits, bits.type(0))

    return types.boolean(mask), emit


@intrinsic
def bits_of(typing: Any, mask: Any) -> Any:
    """The inverse of `mask_of`."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.zext(builder.bitcast(values[0], ir.IntType(mask.width)), ir.IntType(64))

    return types.int64(mask), emit


@intrinsic
def lowest_bit(typing: Any, bits: Any) -> Any:
    return bits(bits), lambda context, builder, _, values: builder.cttz(*values, cgutils.true_bit)


@intrinsic
def bit_count(typing: Any, bits: Any) -> Any:
    return bits(bits), lambda context, builder, _, values: builder.ctpop(*values)


@intrinsic
def lane(typing: Any, x: Any, k: Any) -> Any:
    return x.dtype(x, k), lambda context, builder, _, values: builder.extract_element(*values)


@intrinsic
def rounded(typing: Any, x: Any, dropped_bits: Any) -> Any:
    """The nearest float32 whose last `dropped_bits` are 0, in the precision of `x`."""
    single = Lanes(types.float32, x.width)

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        floats = convert(context, builder, values[0], x, single)
        bits = builder.bitcast(floats, ir.VectorType(cgutils.int32_t, x.width))
        unit = builder.shl(cgutils.int32_t(1), builder.trunc(values[1], cgutils.int32_t))
        bits = builder.add(bits, splat(builder, builder.lshr(unit, unit.type(1)), x.width))
        bits = builder.and_(bits, splat(builder, builder.neg(unit), x.width))
        return convert(context, builder, builder.bitcast(bits, floats.type), single, x)

    return x(x, types.int64), emit


def halved(builder: Any, x: Any, combine: Emit) -> Any:
    """A vector reduced to one of width 1. Halving by hand fixes the order on every CPU."""
    while (half := x.type.count // 2) > 0:
        picks = ir.VectorType(cgutils.int32_t, half)
        low = builder.shuffle_vector(x, x, picks(list(range(half))))
        high = builder.shuffle_vector(x, x, picks(list(range(half, 2 * half))))
        x = combine(low, high)
    return x


def _reduction(combine: Emit) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        single = halved(builder, values[0], lambda a, b: combine(builder, a, b))
        return builder.extract_element(single, cgutils.int32_t(0))

    return intrinsic(lambda typing, x: (x.dtype(x), emit))


lane_sum = _reduction(_arithmetic("fadd"))
lane_max = _reduction(_choice(">"))
