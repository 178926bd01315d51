"""Matrix multiplication for small networks.

A BLAS library multiplies every element. Most outputs of a ReLU layer are zero, and so are most gradients that flow
back through it, so `multiply_matrices` skips zeros. It is also single-threaded, so one seed gives one result however
many runs share the machine. Only very large products use BLAS.
"""

import importlib.util

import numpy as np
from numba.extending import get_cython_function_address

from polelab.fastdqn.kernels.simd import (
    LANES,
    TILE_SIZE,
    Matrix,
    broadcast_element,
    call_sgemm,
    count_trailing_zeros,
    get_nonzero_mask,
    load_vector,
    select_if_positive,
    store_vector,
    transpose_tile,
)
from polelab.jit import kernel

MIN_BLAS_MULTIPLICATIONS = 12_000_000  # per product: from this size on, BLAS on all cores is faster


def allocate_aligned(size: int) -> np.ndarray:
    """Return `size` float32 zeros, aligned to a 64-byte cache line."""
    padded = np.zeros(size + 16, np.float32)
    offset = -padded.ctypes.data % 64 // 4
    return padded[offset : offset + size]


@kernel
def round_up(count: int, multiple: int) -> int:
    """Round `count` up to a multiple of `multiple`."""
    return (count + multiple - 1) // multiple * multiple


@kernel
def compute_stride(width: int) -> int:
    """Return the row stride in elements. Long rows are padded so that they do not evict each other from the cache."""
    if width <= TILE_SIZE:
        return TILE_SIZE
    return LANES if width <= LANES else round_up(width, LANES) + 16


@kernel
def view_matrix(data: np.ndarray, offset: int, row_count: int, width: int) -> Matrix:
    """Return the matrix that starts at data[offset], without copying."""
    return Matrix(data, offset, row_count, width, compute_stride(width))


def to_array(matrix: Matrix) -> np.ndarray:
    """Return a two-dimensional NumPy view of `matrix`."""
    elements = matrix.data[matrix.offset : matrix.offset + matrix.row_count * matrix.stride]
    return elements.reshape(matrix.row_count, -1)[:, : matrix.width]


@kernel
def multiply_matrices(out: Matrix, a: Matrix, b: Matrix, bias: Matrix, apply_relu: bool, sgemm_address: int) -> None:
    """Set out = a @ b + bias, followed by ReLU if `apply_relu`. `bias` has one row."""
    if sgemm_address and out.row_count * out.width * b.row_count >= MIN_BLAS_MULTIPLICATIONS:
        _multiply_with_blas(out, a, b, bias, apply_relu, sgemm_address)
        return
    for column in range(0, out.width, LANES):
        if b.row_count <= TILE_SIZE:  # as in the input layer: too few terms to gain from skipping zeros
            for row in range(out.row_count):
                total = load_vector(bias, 0, column)
                for k in range(b.row_count):
                    total = total + broadcast_element(a, row, k) * load_vector(b, k, column)
                store_vector(out, row, column, select_if_positive(total, total, 0.0) if apply_relu else total)
            continue
        for block_start in range(0, b.row_count, LANES):  # a block of 64 rows of b fits in the L1 cache
            remaining_rows = b.row_count - block_start
            block_mask = -1 if remaining_rows >= LANES else (1 << remaining_rows) - 1
            next_mask = get_nonzero_mask(load_vector(a, 0, block_start)) & block_mask
            for row in range(out.row_count):
                mask = next_mask & block_mask
                next_mask = get_nonzero_mask(load_vector(a, min(row + 1, out.row_count - 1), block_start))
                total = load_vector(bias, 0, column) if block_start == 0 else load_vector(out, row, column)
                while mask:
                    k = block_start + count_trailing_zeros(mask)
                    total = total + broadcast_element(a, row, k) * load_vector(b, k, column)
                    mask &= mask - 1  # clear the lowest set bit
                if apply_relu and remaining_rows <= LANES:
                    total = select_if_positive(total, total, 0.0)
                store_vector(out, row, column, total)


@kernel
def _multiply_with_blas(out: Matrix, a: Matrix, b: Matrix, bias: Matrix, apply_relu: bool, sgemm_address: int) -> None:
    for row in range(out.row_count):
        for column in range(0, out.width, LANES):
            store_vector(out, row, column, load_vector(bias, 0, column))
    call_sgemm(sgemm_address, out, a, b)
    if apply_relu:
        for row in range(out.row_count):
            for column in range(0, out.width, LANES):
                total = load_vector(out, row, column)
                store_vector(out, row, column, select_if_positive(total, total, 0.0))


def find_sgemm_address(multiplication_count: int) -> int:
    """Return the address of SciPy's sgemm, or 0 if SciPy is missing or a product of this size does not need it."""
    if multiplication_count < MIN_BLAS_MULTIPLICATIONS or not importlib.util.find_spec("scipy"):
        return 0
    return int(get_cython_function_address("scipy.linalg.cython_blas", "sgemm"))


@kernel
def transpose_matrix(out: Matrix, matrix: Matrix) -> None:
    """Set out = matrix.T, tile by tile. Both must be allocated with their shape rounded up to TILE_SIZE."""
    for row in range(0, matrix.row_count, TILE_SIZE):
        for column in range(0, matrix.width, TILE_SIZE):
            transpose_tile(out, matrix, row, column)
