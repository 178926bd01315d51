"""Support for `Generator(bit_generator)` in compiled code.

There, `bit_generator` is the address of a NumPy bit generator: see `jit.get_bit_generator_address`. It points to a
C struct with the generator's state and three functions. Numba's Generator holds the same four pointers, so
`_create_generator` copies them. Compiled code and Python then sample from one random stream.
"""

from typing import Any

from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, overload
from numpy.random import Generator

from polelab.jit import get_callee_options

_GENERATOR_TYPE = types.NumPyRandomGeneratorType("NumPyRandomGeneratorType")
_BIT_GENERATOR_TYPE = types.NumPyRandomBitGeneratorType("NumPyRandomBitGeneratorType")
# Numba's names for the first fields of NumPy's C struct `bitgen_t`.
_BITGEN_FIELDS = "state", "fnptr_next_uint64", "fnptr_next_uint32", "fnptr_next_double"


@intrinsic
def _create_generator(_: Any, address: Any) -> Any:
    def generate_code(context: Any, builder: Any, _: Any, values: Any) -> Any:
        fields = builder.inttoptr(values[0], cgutils.intp_t.as_pointer())
        bit_generator = cgutils.create_struct_proxy(_BIT_GENERATOR_TYPE)(context, builder)
        for index, name in enumerate(_BITGEN_FIELDS):
            setattr(bit_generator, name, builder.load(cgutils.gep(builder, fields, index)))
        generator = cgutils.create_struct_proxy(_GENERATOR_TYPE)(context, builder)
        generator.bit_generator = bit_generator._getvalue()
        return generator._getvalue()

    return _GENERATOR_TYPE(address), generate_code


@overload(Generator, jit_options=get_callee_options(), strict=False)
def _overload_generator(address: Any) -> Any:
    return (lambda address: _create_generator(address)) if isinstance(address, types.Integer) else None
