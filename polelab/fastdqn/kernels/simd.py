"""A Numba type for SIMD vectors of 64 float32 values, and the intrinsics that operate on it.

LLVM maps the 64 lanes onto the processor's registers: 16 with NEON, 8 with AVX2 or 4 with AVX-512.
Nothing in this module is specific to DQN, and no index is bounds-checked.
"""

import operator
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

LANES = 64
TILE_SIZE = 8  # `transpose_tile` transposes TILE_SIZE x TILE_SIZE elements

_FLOAT = ir.FloatType()
_INT = ir.IntType(32)
_VECTOR = ir.VectorType(_FLOAT, LANES)


class Matrix(NamedTuple):
    """A row-major matrix view of a flat float32 array."""

    data: np.ndarray
    offset: int
    row_count: int
    width: int
    stride: int  # elements from one row to the next


class VectorType(types.Type):
    """The Numba type of a SIMD vector. It supports + - * / with other vectors and with floats."""


vector_type = VectorType("Vector")
register_model(VectorType)(lambda manager, numba_type: models.PrimitiveModel(manager, numba_type, _VECTOR))


def _define_intrinsic(return_type: Any) -> Callable[[Callable[..., Any]], Any]:
    """Return a decorator that turns `emit(builder, *arguments)`, which emits LLVM IR, into a Numba intrinsic."""

    def create_intrinsic(emit: Callable[..., Any]) -> Any:
        def infer_types(_: Any, *argument_types: Any) -> Any:
            def generate_code(context: Any, builder: Any, _: Any, packed_arguments: Any) -> Any:
                values = cgutils.unpack_tuple(builder, packed_arguments[0])
                pairs = zip(argument_types, values, strict=True)
                value = emit(builder, *(_lower_argument(context, builder, *pair) for pair in pairs))
                return context.get_dummy_value() if return_type is types.void else value

            return return_type(types.StarArgTuple.from_types(argument_types)), generate_code

        infer_types.__name__ = emit.__name__
        return intrinsic(infer_types)

    return create_intrinsic


def _lower_argument(context: Any, builder: Any, numba_type: Any, value: Any) -> Any:
    """Convert an argument for `emit`: arrays and named tuples get named fields, and floats are broadcast."""
    if isinstance(numba_type, types.BaseNamedTuple):
        parts = zip(numba_type.fields, numba_type.types, cgutils.unpack_tuple(builder, value), strict=True)
        return SimpleNamespace(**{name: _lower_argument(context, builder, *part) for name, *part in parts})
    if isinstance(numba_type, types.Array):
        return context.make_array(numba_type)(context, builder, value)
    if isinstance(numba_type, types.Float):
        return _emit_broadcast(builder, context.cast(builder, value, numba_type, types.float32))
    return value


def _shuffle_lanes(builder: Any, first: Any, second: Any, order: list[int]) -> Any:
    return builder.shuffle_vector(first, second, ir.VectorType(_INT, len(order))(order))


def _emit_broadcast(builder: Any, scalar: Any) -> Any:
    first = builder.insert_element(_VECTOR(None), scalar, _INT(0))
    return _shuffle_lanes(builder, first, first, [0] * LANES)


def _get_element_pointer(builder: Any, matrix: Any, row: Any, column: Any, pointee_type: Any = _VECTOR) -> Any:
    index = builder.add(builder.add(matrix.offset, builder.mul(row, matrix.stride)), column)
    return builder.bitcast(builder.gep(matrix.data.data, [index]), pointee_type.as_pointer())


@_define_intrinsic(vector_type)
def load_vector(builder: Any, matrix: Any, row: Any, column: Any) -> Any:
    """Return matrix[row, column : column + LANES]."""
    return builder.load(_get_element_pointer(builder, matrix, row, column), align=4)


@_define_intrinsic(types.void)
def store_vector(builder: Any, matrix: Any, row: Any, column: Any, value: Any) -> None:
    """Set matrix[row, column : column + LANES] = value."""
    builder.store(value, _get_element_pointer(builder, matrix, row, column), align=4)


@_define_intrinsic(vector_type)
def broadcast_element(builder: Any, matrix: Any, row: Any, column: Any) -> Any:
    """Return a vector with matrix[row, column] in every lane."""
    return _emit_broadcast(builder, builder.load(_get_element_pointer(builder, matrix, row, column, _FLOAT)))


@_define_intrinsic(vector_type)
def broadcast_scalar(builder: Any, scalar: Any) -> Any:
    """Return a vector with `scalar` in every lane."""
    return scalar


@_define_intrinsic(vector_type)
def select_if_positive(builder: Any, condition: Any, if_true: Any, if_false: Any) -> Any:
    """Return `if_true if condition > 0 else if_false` per lane. NaN counts as positive, so that it propagates."""
    return builder.select(builder.fcmp_unordered(">", condition, _VECTOR(None)), if_true, if_false)


@_define_intrinsic(types.int64)
def get_nonzero_mask(builder: Any, value: Any) -> Any:
    """Return an integer whose bit k is set if lane k is nonzero."""
    return builder.bitcast(builder.fcmp_unordered("!=", value, _VECTOR(None)), ir.IntType(LANES))


@_define_intrinsic(types.int64)
def count_trailing_zeros(builder: Any, mask: Any) -> Any:
    """Return the index of the lowest set bit. `mask` must be nonzero."""
    return builder.cttz(mask, cgutils.true_bit)


@_define_intrinsic(types.float32)
def sum_lanes(builder: Any, value: Any) -> Any:
    """Return the sum of all lanes."""
    while value.type.count > 1:
        half = value.type.count // 2
        low = _shuffle_lanes(builder, value, value, list(range(half)))
        high = _shuffle_lanes(builder, value, value, list(range(half, 2 * half)))
        value = builder.fadd(low, high)
    return builder.extract_element(value, _INT(0))


@_define_intrinsic(types.void)
def transpose_tile(builder: Any, out: Any, matrix: Any, row: Any, column: Any) -> None:
    """Write the transpose of the tile that starts at matrix[row, column] to the tile at out[column, row]."""
    row_type = ir.VectorType(_FLOAT, TILE_SIZE)

    def get_row_pointer(array: Any, first_row: Any, first_column: Any, k: int) -> Any:
        return _get_element_pointer(builder, array, builder.add(first_row, first_row.type(k)), first_column, row_type)

    tile_rows = [builder.load(get_row_pointer(matrix, row, column, k), align=4) for k in range(TILE_SIZE)]
    for size in (1, 2, 4):  # swap the off-diagonal blocks of each size
        upper = [TILE_SIZE + k - size if k & size else k for k in range(TILE_SIZE)]
        lower = [TILE_SIZE + k if k & size else k + size for k in range(TILE_SIZE)]
        tile_rows = [
            _shuffle_lanes(builder, tile_rows[k & ~size], tile_rows[k | size], lower if k & size else upper)
            for k in range(TILE_SIZE)
        ]
    for k in range(TILE_SIZE):
        builder.store(tile_rows[k], get_row_pointer(out, column, row, k), align=4)


@_define_intrinsic(types.void)
def prefetch_element(builder: Any, array: Any, index: Any) -> None:
    """Start loading array[index] into the cache, without blocking."""
    offset = builder.mul(index, builder.extract_value(array.strides, 0))
    address = builder.gep(builder.bitcast(array.data, cgutils.voidptr_t), [offset])
    function_type = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, _INT, _INT, _INT])
    function = cgutils.get_or_insert_function(builder.module, function_type, "llvm.prefetch.p0")
    builder.call(function, [address, _INT(0), _INT(3), _INT(1)])


@_define_intrinsic(types.void)
def call_sgemm(builder: Any, sgemm_address: Any, out: Any, a: Any, b: Any) -> None:
    """Compute out += a @ b with BLAS sgemm. It expects column-major matrices, so a and b are swapped."""

    def pass_by_reference(value: Any) -> Any:
        return builder.bitcast(cgutils.alloca_once_value(builder, value), cgutils.voidptr_t)

    def pass_int(value: Any) -> Any:
        return pass_by_reference(builder.trunc(value, _INT))

    def pass_matrix(matrix: Any) -> list[Any]:
        first_element = builder.gep(matrix.data.data, [matrix.offset])
        return [builder.bitcast(first_element, cgutils.voidptr_t), pass_int(matrix.stride)]

    no_transpose = pass_by_reference(ir.IntType(8)(ord("N")))
    one = pass_by_reference(_FLOAT(1))
    shape = map(pass_int, (out.width, out.row_count, b.row_count))
    arguments = [no_transpose, no_transpose, *shape, one, *pass_matrix(b), *pass_matrix(a), one, *pass_matrix(out)]
    function_type = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t] * len(arguments))
    builder.call(builder.inttoptr(sgemm_address, function_type.as_pointer()), arguments)


def _define_arithmetic(operation: Callable[..., Any], instruction: str) -> None:
    """Implement the operator `operation` for vectors with the LLVM `instruction`."""

    @lower_builtin(operation, VectorType, VectorType)
    @lower_builtin(operation, VectorType, types.Float)
    @lower_builtin(operation, types.Float, VectorType)
    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        pairs = zip(signature.args, values, strict=True)
        a, b = (_lower_argument(context, builder, *pair) for pair in pairs)
        return getattr(builder, instruction)(a, b, flags=["contract"])  # a * b + c may fuse

    type_callable(operation)(lambda _: lambda a, b: vector_type if vector_type in (a, b) else None)


_define_arithmetic(operator.add, "fadd")
_define_arithmetic(operator.sub, "fsub")
_define_arithmetic(operator.mul, "fmul")
_define_arithmetic(operator.truediv, "fdiv")
