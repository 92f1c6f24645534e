"""`Lanes`: a SIMD value with one class in each lane, its arithmetic, and its loads and stores.

Kernels are written once, on lanes. A two-class model has lanes of width 1, which LLVM turns into
scalar code; many classes come in blocks of `WIDTH`, which it lowers for whatever CPU is there.
A number mixed with lanes takes their precision, so float32 kernels stay in float32.

An array of lanes has shape (n, WIDTH), (n, 1, NARROW), or (n,) for lanes of width 1: the number of
dimensions is how the width reaches the compiler. Indices are never negative, so nothing wraps.
Lanes of integers are unsigned, and hold neighbouring elements: bytes of a text, or hashes.

`stride_dot` and `stride_add` handle `STRIDE` neighbouring nonzeros of a row as one vector, which
LLVM does not find by itself. Every width does the same operations in order, so gets the same bits.
"""

import math
import operator
from typing import Any

import numpy as np
from llvmlite import ir
from llvmlite.ir import IRBuilder, Value
from numba.core import cgutils, config, types
from numba.core.base import BaseContext as Context
from numba.core.types import Type
from numba.core.typing import BaseContext as Typing
from numba.core.typing import Signature
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable
from numpy.typing import DTypeLike

from fastlr.kernels.arrays import PACKED_BIAS, PACKED_FEATURES, PACKED_MAGNITUDE, PACKED_SHIFT
from fastlr.runtime.jit import Emit, Operands, Typed, helper

WIDTH, NARROW = 16, 4


CACHE_LINE = 64

BYTES = 64  # in lanes of bytes, so that a mask of them is the bits of one integer

STRIDE = 8

_HALF = STRIDE // 2
_BITS_AT_ONCE = 10


class Lanes(types.Type):
    def __init__(self, dtype: Type, width: int) -> None:
        self.dtype = dtype
        self.width = width
        super().__init__(name=f"Lanes({dtype}, {width})")


@register_model(Lanes)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, lanes: Lanes) -> None:
        element = manager.lookup(lanes.dtype).get_value_type()
        super().__init__(manager, lanes, ir.VectorType(element, lanes.width))


def splat(builder: IRBuilder, scalar: Value, width: int) -> Value:
    empty = ir.Constant(ir.VectorType(scalar.type, width), ir.Undefined)
    first = builder.insert_element(empty, scalar, cgutils.int32_t(0))
    return builder.shuffle_vector(first, empty, ir.VectorType(cgutils.int32_t, width)(None))


def convert(
    context: Context, builder: IRBuilder, value: Value, source: Type, target: Lanes
) -> Value:
    """A number, or lanes of another precision, as `target`."""
    if not isinstance(source, Lanes):
        return splat(builder, context.cast(builder, value, source, target.dtype), target.width)
    if source == target:
        return value
    is_wider = target.dtype.bitwidth > source.dtype.bitwidth
    if isinstance(target.dtype, types.Integer):
        resize = builder.zext if is_wider else builder.trunc
    else:
        resize = builder.fpext if is_wider else builder.fptrunc
    return resize(value, context.get_value_type(target))


def suffix(vector: Any) -> str:
    """How LLVM spells a vector type in the name of an intrinsic."""
    return f"v{vector.count}{vector.element.intrinsic_name}"


def call_llvm(builder: IRBuilder, name: str, result: Any, *arguments: Value, **flags: Any) -> Value:
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    function = cgutils.get_or_insert_function(builder.module, signature, name)
    return builder.call(function, arguments, **flags)


def _common(*operands: Type) -> Lanes | None:
    lanes = [operand for operand in operands if isinstance(operand, Lanes)]
    return max(lanes, key=lambda each: getattr(each.dtype, "bitwidth", 1), default=None)


def _converted(context: Context, builder: IRBuilder, sources: Any, values: Operands) -> list[Any]:
    target = _common(*sources)
    assert target is not None
    pairs = zip(values, sources, strict=True)
    return [convert(context, builder, value, source, target) for value, source in pairs]


def _define_binary(function: Any, emit: Emit, *, gives_mask: bool = False) -> None:
    def typer(left: Type, right: Type) -> Lanes | None:
        lanes = _common(left, right)
        return Lanes(types.boolean, lanes.width) if lanes and gives_mask else lanes

    def lower(
        context: Context, builder: IRBuilder, signature: Signature, values: Operands
    ) -> Value:
        return emit(builder, *_converted(context, builder, signature.args, values))

    type_callable(function)(lambda context: typer)
    for operands in (Lanes, Lanes), (Lanes, types.Number), (types.Number, Lanes):
        lower_builtin(function, *operands)(lower)


def _define_unary(function: Any, emit: Emit) -> None:
    type_callable(function)(lambda context: lambda x: x if isinstance(x, Lanes) else None)
    lower_builtin(function, Lanes)(lambda context, builder, _, values: emit(builder, *values))


def _are_integers(vector: Any) -> bool:
    return isinstance(vector.type.element, ir.IntType)


def _arithmetic(instruction: str) -> Emit:
    def emit(builder: IRBuilder, a: Value, b: Value) -> Value:
        if _are_integers(a):
            return getattr(builder, instruction)(a, b)
        return getattr(builder, f"f{instruction}")(a, b, flags=("contract",))

    return emit


def _comparison(symbol: str) -> Emit:
    def emit(builder: IRBuilder, a: Value, b: Value) -> Value:
        return (builder.icmp_unsigned if _are_integers(a) else builder.fcmp_ordered)(symbol, a, b)

    return emit


def _choice(symbol: str) -> Emit:
    return lambda builder, a, b: builder.select(builder.fcmp_ordered(symbol, b, a), b, a)


def minimum(a: Lanes, b: Lanes) -> Lanes:
    raise NotImplementedError("only for kernels")


def maximum(a: Lanes, b: Lanes) -> Lanes:
    raise NotImplementedError("only for kernels")


_INSTRUCTIONS = {"truediv": "div", "rshift": "lshr", "lshift": "shl"}
for _name in "add", "sub", "mul", "xor", "and_", "or_", *_INSTRUCTIONS:
    for _operator in _name, f"i{_name.rstrip('_')}":
        _define_binary(getattr(operator, _operator), _arithmetic(_INSTRUCTIONS.get(_name, _name)))
for _name, _symbol in {"lt": "<", "gt": ">", "eq": "=="}.items():
    _define_binary(getattr(operator, _name), _comparison(_symbol), gives_mask=True)
_define_binary(minimum, _choice("<"))
_define_binary(maximum, _choice(">"))
_define_unary(operator.neg, lambda builder, x: builder.fneg(x))
_define_unary(abs, lambda builder, x: call_llvm(builder, f"llvm.fabs.{suffix(x.type)}", x.type, x))


@intrinsic
def where(typing: Typing, mask: Type, chosen: Type, otherwise: Type) -> Typed:
    def emit(context: Context, builder: IRBuilder, signature: Signature, values: Operands) -> Value:
        options = _converted(context, builder, signature.args[1:], values[1:])
        return builder.select(values[0], *options)

    lanes = _common(chosen, otherwise)
    return lanes and (lanes(mask, chosen, otherwise), emit)


@intrinsic
def like(typing: Typing, model: Type, value: Type) -> Typed:
    """`value`, a number or lanes, with the width and precision of `model`."""

    def emit(context: Context, builder: IRBuilder, signature: Signature, values: Operands) -> Value:
        return convert(context, builder, values[1], value, model)

    return model(model, value), emit


@intrinsic
def mask_of(typing: Typing, model: Type, bits: Type) -> Typed:
    """A mask as wide as `model`, set in lane k where bit k of `bits` is."""
    mask = Lanes(types.boolean, model.width)

    def emit(context: Context, builder: IRBuilder, signature: Signature, values: Operands) -> Value:
        low = builder.trunc(values[1], ir.IntType(model.width))
        return builder.bitcast(low, context.get_value_type(mask))

    return mask(model, bits), emit


@intrinsic
def any_lane(typing: Typing, mask: Type) -> Typed:
    def emit(context: Context, builder: IRBuilder, signature: Signature, values: Operands) -> Value:
        bits = builder.bitcast(values[0], ir.IntType(mask.width))
        return builder.icmp_unsigned("!=", bits, bits.type(0))

    return types.boolean(mask), emit


@intrinsic
def bits_of(typing: Typing, mask: Type) -> Typed:
    """The inverse of `mask_of`."""

    def emit(context: Context, builder: IRBuilder, signature: Signature, values: Operands) -> Value:
        return builder.zext(builder.bitcast(values[0], ir.IntType(mask.width)), ir.IntType(64))

    return types.int64(mask), emit


@intrinsic
def lowest_bit(typing: Typing, bits: Type) -> Typed:
    """The place of the lowest bit that is set, or the number of bits if none is."""
    return bits(bits), lambda context, builder, _, values: builder.cttz(*values, cgutils.false_bit)


@intrinsic
def bit_count(typing: Typing, bits: Type) -> Typed:
    return bits(bits), lambda context, builder, _, values: builder.ctpop(*values)


@intrinsic
def lane(typing: Typing, x: Type, k: Type) -> Typed:
    return x.dtype(x, k), lambda context, builder, _, values: builder.extract_element(*values)


@intrinsic
def rounded(typing: Typing, x: Type, dropped_bits: Type) -> Typed:
    """The nearest float32 whose last `dropped_bits` are 0, in the precision of `x`."""
    single = Lanes(types.float32, x.width)

    def emit(context: Context, builder: IRBuilder, signature: Signature, values: Operands) -> Value:
        floats = convert(context, builder, values[0], x, single)
        bits = builder.bitcast(floats, ir.VectorType(cgutils.int32_t, x.width))
        unit = builder.shl(cgutils.int32_t(1), builder.trunc(values[1], cgutils.int32_t))
        bits = builder.add(bits, splat(builder, builder.lshr(unit, unit.type(1)), x.width))
        bits = builder.and_(bits, splat(builder, builder.neg(unit), x.width))
        return convert(context, builder, builder.bitcast(bits, floats.type), single, x)

    return x(x, types.int64), emit


@intrinsic
def from_high_bits(typing: Typing, x: Type) -> Typed:
    """Lanes as float64. Those of uint16 are the first 16 bits of such numbers, in the order
    of a transposed square, which takes no shuffle."""
    floats = Lanes(types.float64, x.width)

    def emit(context: Context, builder: IRBuilder, signature: Signature, values: Operands) -> Value:
        if not _are_integers(values[0]):
            return convert(context, builder, values[0], x, floats)
        words = builder.bitcast(values[0], ir.VectorType(ir.IntType(64), NARROW))
        shifted = (builder.shl(words, words.type(shift)) for shift in (48, 32, 16, 0))
        parts = [builder.and_(part, words.type(-1 << 48)) for part in shifted]
        while len(parts) > 1:
            count = 2 * parts[0].type.count
            both = ir.VectorType(cgutils.int32_t, count)(list(range(count)))
            parts = [*parts[2:], builder.shuffle_vector(*parts[:2], both)]
        return builder.bitcast(parts[0], context.get_value_type(floats))

    return floats(x), emit


def halved(builder: IRBuilder, x: Value, combine: Emit) -> Value:
    """A vector reduced to one of width 1. Halving by hand fixes the order on every CPU."""
    while (half := x.type.count // 2) > 0:
        picks = ir.VectorType(cgutils.int32_t, half)
        low = builder.shuffle_vector(x, x, picks(list(range(half))))
        high = builder.shuffle_vector(x, x, picks(list(range(half, 2 * half))))
        x = combine(low, high)
    return x


@helper
def low_bits(count: int) -> int:
    return (1 << count) - 1 if count < BYTES else -1


@helper
def list_bits(bits: int, first: int, out: np.ndarray, count: int) -> int:
    """Add `first` plus the place of each set bit to the `count` numbers in `out`. Return the new
    count. It writes in batches, since a test for each bit would be mispredicted."""
    end = count + bit_count(bits)
    while count < end:
        for k in range(_BITS_AT_ONCE):
            out[np.uint64(count + k)] = first + lowest_bit(bits)
            bits &= bits - 1
        count += _BITS_AT_ONCE
    return end


def _reduction(combine: Emit) -> Any:
    def emit(context: Context, builder: IRBuilder, signature: Signature, values: Operands) -> Value:
        single = halved(builder, values[0], lambda a, b: combine(builder, a, b))
        return builder.extract_element(single, cgutils.int32_t(0))

    return intrinsic(lambda typing, x: (x.dtype(x), emit))


lane_sum = _reduction(_arithmetic("add"))
lane_max = _reduction(_choice(">"))


def aligned_zeros(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """Zeros that start on a cache line, so that a feature's lanes never straddle two."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    raw = np.zeros(size + CACHE_LINE, np.uint8)
    start = -raw.ctypes.data % CACHE_LINE
    return raw[start : start + size].view(dtype).reshape(shape)


def as_lanes(array: np.ndarray) -> np.ndarray:
    """An array of shape (..., width) in the form that kernels take."""
    *outer, width = array.shape
    return array.reshape(*outer, *{1: (), NARROW: (1, NARROW), WIDTH: (WIDTH,)}[width])


def lanes_of(array: Type) -> Lanes:
    return Lanes(array.dtype, (1, WIDTH, NARROW)[array.ndim - 1])


def element_address(
    context: Context,
    builder: IRBuilder,
    kind: Value,
    value: Value,
    index: Value,
    *,
    checked: bool = True,
) -> Value:
    """The address of `array[index]`, for an array of this `kind`."""
    array = context.make_array(kind)(context, builder, value)
    if checked and config.BOUNDSCHECK:
        cgutils.do_boundscheck(context, builder, index, builder.extract_value(array.shape, 0))
    return builder.gep(array.data, [builder.mul(index, index.type(lanes_of(kind).width))])


def _address(
    context: Context,
    builder: IRBuilder,
    signature: Signature,
    values: Operands,
    checked: bool = True,
) -> Value:
    """The address of the element that an intrinsic's first two arguments name."""
    index = context.cast(builder, values[1], signature.args[1], types.intp)
    return element_address(context, builder, signature.args[0], values[0], index, checked=checked)


@intrinsic
def load(typing: Typing, array: Type, index: Type) -> Typed:
    lanes = lanes_of(array)

    def emit(context: Context, builder: IRBuilder, signature: Signature, values: Operands) -> Value:
        vector = context.get_value_type(lanes)
        address = _address(context, builder, signature, values)
        return builder.load(builder.bitcast(address, vector.as_pointer()), align=4)

    return lanes(array, index), emit


@intrinsic
def store(typing: Typing, array: Type, index: Type, value: Type) -> Typed:
    def emit(context: Context, builder: IRBuilder, signature: Signature, values: Operands) -> Value:
        vector = convert(context, builder, values[2], value, lanes_of(array))
        address = _address(context, builder, signature, values)
        builder.store(vector, builder.bitcast(address, vector.type.as_pointer()), align=4)

    return types.void(array, index, value), emit


@intrinsic
def zeros(typing: Typing, array: Type) -> Typed:
    """Lanes of zero, of the kind that `array` holds."""
    lanes = lanes_of(array)
    return lanes(array), lambda context, *_: context.get_value_type(lanes)(None)


def _run(
    context: Context, builder: IRBuilder, signature: Signature, values: Operands
) -> tuple[Any, Any, Any]:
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
def load_run(typing: Typing, array: Type, start: Type, stop: Type, fill: Type) -> Typed:
    """The first WIDTH elements of `array[start:stop]`, padded with `fill`."""
    lanes = Lanes(array.dtype, WIDTH)

    def emit(context: Context, builder: IRBuilder, signature: Signature, values: Operands) -> Value:
        vector, address, mask = _run(context, builder, signature, values)
        padding = convert(context, builder, values[3], fill, lanes)
        name = f"llvm.masked.load.{suffix(vector)}.p0"
        return call_llvm(builder, name, vector, address, cgutils.int32_t(4), mask, padding)

    return lanes(array, start, stop, fill), emit


@intrinsic
def store_run(typing: Typing, array: Type, start: Type, stop: Type, value: Type) -> Typed:
    """Write as many lanes as fit into `array[start:stop]`."""

    def emit(context: Context, builder: IRBuilder, signature: Signature, values: Operands) -> Value:
        vector, address, mask = _run(context, builder, signature, values)
        lanes = convert(context, builder, values[3], value, Lanes(array.dtype, WIDTH))
        name = f"llvm.masked.store.{suffix(vector)}.p0"
        call_llvm(builder, name, ir.VoidType(), lanes, address, cgutils.int32_t(4), mask)

    return types.void(array, start, stop, value), emit


def _vector_at(
    context: Context, builder: IRBuilder, signature: Signature, values: Operands, lanes: Lanes
) -> Value:
    """The address of `array[start:]` as `lanes`, all of which must be there."""
    if config.BOUNDSCHECK:
        start = context.cast(builder, values[1], signature.args[1], types.intp)
        count = lanes.width * lanes.dtype.bitwidth // signature.args[0].dtype.bitwidth
        last = builder.add(start, start.type(count - 1))
        element_address(context, builder, signature.args[0], values[0], last)
    address = _address(context, builder, signature, values)
    return builder.bitcast(address, context.get_value_type(lanes).as_pointer())


@intrinsic
def load_full(typing: Typing, array: Type, start: Type) -> Typed:
    """`array[start:start + WIDTH]`. With no mask it is quicker than `load_run`, but needs room."""
    lanes = Lanes(array.dtype, WIDTH)

    def emit(context: Context, builder: IRBuilder, signature: Signature, values: Operands) -> Value:
        return builder.load(_vector_at(context, builder, signature, values, lanes), align=1)

    return lanes(array, start), emit


@intrinsic
def store_full(typing: Typing, array: Type, start: Type, value: Type) -> Typed:
    """Write all lanes from `array[start]` on."""
    lanes = Lanes(array.dtype, value.width)

    def emit(context: Context, builder: IRBuilder, signature: Signature, values: Operands) -> Value:
        address = _vector_at(context, builder, signature, values, lanes)
        builder.store(convert(context, builder, values[2], value, lanes), address, align=1)

    return types.void(array, start, value), emit


@intrinsic
def item_bits(typing: Typing, array: Type) -> Typed:
    """The size of an element, as a constant."""
    return types.intp(array), lambda *_: cgutils.intp_t(array.dtype.bitwidth)


@intrinsic
def word_at(typing: Typing, text: Type, start: Type) -> Typed:
    """The eight bytes from `text[start]` on, with the first in the lowest bits."""

    def emit(context: Context, builder: IRBuilder, signature: Signature, values: Operands) -> Value:
        address = _vector_at(context, builder, signature, values, Lanes(types.uint64, 1))
        return builder.extract_element(builder.load(address, align=1), cgutils.int32_t(0))

    return types.uint64(text, start), emit


@intrinsic
def bytes_at(typing: Typing, text: Type, start: Type) -> Typed:
    """The BYTES bytes from `text[start]` on. Those past its end are 0."""
    lanes = Lanes(types.uint8, BYTES)

    def emit(context: Context, builder: IRBuilder, signature: Signature, values: Operands) -> Value:
        vector, address = (
            context.get_value_type(lanes),
            _address(context, builder, signature, values),
        )
        size = context.make_array(text)(context, builder, values[0]).nitems
        left = builder.sub(size, context.cast(builder, values[1], start, types.intp))
        copy = cgutils.alloca_once(builder, vector)
        is_short = builder.icmp_signed("<", left, left.type(BYTES))
        with builder.if_then(is_short, likely=False):
            builder.store(vector(None), copy)
            cgutils.raw_memcpy(builder, copy, address, left, 1)
        address = builder.select(is_short, copy, builder.bitcast(address, copy.type))
        return builder.load(address, align=1)

    return lanes(text, start), emit


def _is_packed(values: types.Array) -> bool:
    return isinstance(values.dtype, types.Integer)


def _feature(
    context: Context, builder: IRBuilder, indices: Any, address: Value, values: types.Array
) -> Value:
    """Load the feature of the entry at `address` of `indices`, in rows that have such `values`."""
    entry = builder.load(address)
    if _is_packed(values):
        entry = builder.and_(entry, entry.type(PACKED_FEATURES - 1))
    return context.cast(builder, entry, indices.dtype, types.intp)


def _unpacked(builder: IRBuilder, codes: Value) -> Value:
    """The float32 value of a packed nonzero, or of each in a vector."""
    kind = ir.FloatType()
    if isinstance(codes.type, ir.VectorType):
        kind = ir.VectorType(kind, codes.type.count)
    bits = builder.ashr(codes, codes.type(PACKED_SHIFT))
    bits = builder.and_(bits, codes.type(PACKED_MAGNITUDE - (1 << 31)))
    return builder.bitcast(builder.add(bits, codes.type(PACKED_BIAS)), kind)


@intrinsic
def is_packed(typing: Typing, values: Type) -> Typed:
    """Whether rows with such `values` are packed, as a constant."""
    return types.boolean(values), lambda *_: cgutils.bool_t(_is_packed(values))


@intrinsic
def feature_at(typing: Typing, indices: Type, values: Type, k: Type) -> Typed:
    """The feature of entry k of some rows, packed or not."""

    def emit(
        context: Context, builder: IRBuilder, signature: Signature, arguments: Operands
    ) -> Value:
        address = element_address(context, builder, indices, arguments[0], arguments[2])
        return _feature(context, builder, indices, address, values)

    return types.uintp(indices, values, types.intp), emit


@intrinsic
def value_at(typing: Typing, values: Type, k: Type) -> Typed:
    """The value of entry k of some rows, packed or not."""

    def emit(
        context: Context, builder: IRBuilder, signature: Signature, arguments: Operands
    ) -> Value:
        value = builder.load(element_address(context, builder, values, *arguments))
        return _unpacked(builder, value) if _is_packed(values) else value

    return (types.float32 if _is_packed(values) else values.dtype)(values, types.intp), emit


def _fetch(builder: IRBuilder, address: Value, size: int) -> None:
    read, second_level, data = (cgutils.int32_t(flag) for flag in (0, 2, 1))
    for offset in range(0, size, CACHE_LINE):
        byte = builder.gep(builder.bitcast(address, cgutils.voidptr_t), [cgutils.intp_t(offset)])
        call_llvm(builder, "llvm.prefetch.p0", ir.VoidType(), byte, read, second_level, data)


def _bytes_of(array: Type) -> int:
    return int(lanes_of(array).width * array.dtype.bitwidth // 8)


@intrinsic
def prefetch(typing: Typing, array: Type, index: Type) -> Typed:
    """Start to fetch `array[index]`. An index past the end is harmless."""

    def emit(context: Context, builder: IRBuilder, signature: Signature, values: Operands) -> Value:
        _fetch(builder, _address(context, builder, signature, values, False), _bytes_of(array))

    return types.void(array, index), emit


@intrinsic(prefer_literal=True)
def prefetch_each(
    typing: Typing, array: Type, indices: Type, values: Type, k: Type, count: Type
) -> Typed:
    """`prefetch(array, j)` for the feature j of a constant `count` of entries, from k on."""

    def emit(
        context: Context, builder: IRBuilder, signature: Signature, arguments: Operands
    ) -> Value:
        for step in range(count.literal_value):
            at = builder.add(arguments[3], arguments[3].type(step))
            entry = element_address(context, builder, indices, arguments[1], at)
            j = _feature(context, builder, indices, entry, values)
            address = element_address(context, builder, array, arguments[0], j, checked=False)
            _fetch(builder, address, _bytes_of(array))

    return types.void(array, indices, values, types.intp, count), emit


class _Stride:
    """Emits code for an intrinsic whose arguments start with weights, indices, values and k."""

    def __init__(
        self, context: Context, builder: IRBuilder, signature: Signature, values: Operands
    ) -> None:
        self.context, self.builder = context, builder
        weights, indices, numbers, at = list(zip(signature.args, values, strict=True))[:4]
        self.stored = lanes_of(weights[0])
        first = context.cast(builder, at[1], at[0], types.intp)
        self.places = []
        for k in range(STRIDE):
            entry = element_address(context, builder, *indices, builder.add(first, first.type(k)))
            feature = _feature(context, builder, indices[0], entry, numbers[0])
            self.places.append(self._as(element_address(context, builder, *weights, feature)))
        if config.BOUNDSCHECK:
            element_address(context, builder, *numbers, builder.add(first, first.type(STRIDE - 1)))
        self._numbers = Lanes(numbers[0].dtype, STRIDE)
        self._address = self._as(element_address(context, builder, *numbers, first), self._numbers)

    def _as(self, address: Value, lanes: Lanes | None = None) -> Value:
        vector = self.context.get_value_type(lanes or self.stored)
        return self.builder.bitcast(address, vector.as_pointer())

    def values(self, lanes: Lanes) -> Any:
        """The stride's values as one vector, in the precision of `lanes`."""
        loaded, kind = self.builder.load(self._address, align=4), self._numbers
        if _are_integers(loaded):
            loaded, kind = _unpacked(self.builder, loaded), Lanes(types.float32, STRIDE)
        return self.convert(loaded, kind, Lanes(lanes.dtype, STRIDE))

    def convert(self, value: Value, source: Lanes, target: Lanes) -> Value:
        return convert(self.context, self.builder, value, source, target)

    def weight(self, k: int, lanes: Lanes) -> Value:
        return self.convert(self.builder.load(self.places[k], align=4), self.stored, lanes)

    def spread(self, vector: Any, k: int, width: int) -> Value:
        """Element k in each of `width` lanes."""
        return splat(self.builder, self.builder.extract_element(vector, cgutils.int32_t(k)), width)

    def multiply_add(self, a: Value, b: Value, c: Value) -> Value:
        return call_llvm(self.builder, f"llvm.fmuladd.{suffix(a.type)}", a.type, a, b, c)

    def gathered(self, x: Value, first: int, lanes: Lanes) -> tuple[Any, Any]:
        """Half a stride of weights of width 1 as one vector, and their values `x` as another."""
        picks = ir.VectorType(cgutils.int32_t, _HALF)(list(range(first, first + _HALF)))
        x = self.builder.shuffle_vector(x, x, picks)
        weights = ir.Constant(x.type, ir.Undefined)
        for k in range(_HALF):
            weight = self.builder.extract_element(self.weight(first + k, lanes), cgutils.int32_t(0))
            weights = self.builder.insert_element(weights, weight, cgutils.int32_t(k))
        return weights, x


@intrinsic
def stride_dot(
    typing: Typing, weights: Type, indices: Type, values: Type, k: Type, zero: Type
) -> Typed:
    """Σ weights[indices[j]] · values[j] over the stride from k, in the precision of `zero`."""

    def emit(
        context: Context, builder: IRBuilder, signature: Signature, arguments: Operands
    ) -> Value:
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
def stride_add(
    typing: Typing, weights: Type, indices: Type, values: Type, k: Type, step: Type
) -> Typed:
    """weights[indices[j]] += step · values[j] over the stride from k."""

    def emit(
        context: Context, builder: IRBuilder, signature: Signature, arguments: Operands
    ) -> Value:
        stride = _Stride(context, builder, signature, arguments)
        wider = max(step, stride.stored, key=lambda lanes: lanes.dtype.bitwidth)
        x, factor = stride.values(wider), stride.convert(arguments[4], step, wider)
        for j, place in enumerate(stride.places):
            value = stride.spread(x, j, step.width)
            moved = stride.multiply_add(factor, value, stride.weight(j, wider))
            builder.store(stride.convert(moved, wider, stride.stored), place, align=4)

    return types.void(weights, indices, values, k, step), emit
