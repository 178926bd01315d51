"""Pass a large named tuple to compiled code by pointer.

Numba would copy every field at each call and each `yield`. For the training loop's thirty
arrays, that takes LLVM over a minute to compile. Kernels access the fields through the pointer with the same syntax.
"""

from typing import Any

import numpy as np
from numba import extending, typeof, types
from numba.core import cgutils
from numba.core.typing.templates import AttributeTemplate

from polelab import jit
from polelab.plant.physics import SimulationConfig

_MAX_STRUCT_BYTES = 8_192
_type_cache: dict[object, tuple[StructPointer, Any]] = {}


class PinnedStruct:
    """A named tuple stored as a C struct at a fixed address. The arrays in it are not copied.

    The caller must keep a reference for as long as compiled code may use the struct.
    """

    def __init__(self, value: tuple[Any, ...]) -> None:
        self._value = value
        self._storage = np.zeros(_MAX_STRUCT_BYTES // 8)
        self.address = self._storage.ctypes.data
        layout = _get_layout_key(value)
        if layout not in _type_cache:  # Numba takes a millisecond to infer such a type
            tuple_type = typeof(value)
            _type_cache[layout] = (
                StructPointer(tuple_type),
                jit.compile_entry_point(_write_struct, (types.intp, tuple_type)),
            )
        self._numba_type_, write_struct = _type_cache[layout]
        write_struct(self.address, value)


def _get_layout_key(value: object) -> object:
    """Return a cache key with everything that determines the Numba type of `value`."""
    if isinstance(value, np.ndarray):
        return value.dtype, value.ndim, value.flags.c_contiguous
    return (type(value), *map(_get_layout_key, value)) if isinstance(value, tuple) else type(value)


class StructPointer(types.Type):
    """The Numba type of a PinnedStruct. A field that is itself a named tuple is a StructPointer too."""

    def __init__(self, target: Any) -> None:
        self.target = target
        super().__init__(f"StructPointer({target.instance_class.__name__})")

    @property
    def key(self) -> Any:
        return self.target

    def get_field_type(self, name: str) -> Any:
        """Return the Numba type of the field `name`. A SimulationConfig is read by value."""
        field_type = self.target[self.target.fields.index(name)]
        is_struct = isinstance(field_type, types.BaseNamedTuple) and field_type.instance_class is not SimulationConfig
        return StructPointer(field_type) if is_struct else field_type


@extending.register_model(StructPointer)
def _create_data_model(manager: Any, pointer_type: StructPointer) -> Any:
    struct_type = manager.lookup(pointer_type.target).get_data_type()
    return extending.models.PrimitiveModel(manager, pointer_type, struct_type.as_pointer())


@extending.unbox(StructPointer)
def _unbox_pointer(pointer_type: StructPointer, pinned: Any, unboxer: Any) -> Any:
    address_object = unboxer.pyapi.object_getattr_string(pinned, "address")
    address = unboxer.builder.bitcast(
        unboxer.pyapi.long_as_voidptr(address_object), unboxer.context.get_value_type(pointer_type)
    )
    unboxer.pyapi.decref(address_object)
    return extending.NativeValue(address)


@extending.infer_getattr
class _FieldTemplate(AttributeTemplate):
    key = StructPointer

    def generic_resolve(self, pointer_type: StructPointer, name: str) -> Any:
        return pointer_type.get_field_type(name) if name in pointer_type.target.fields else None


@extending.lower_getattr_generic(StructPointer)
def _lower_field_access(context: Any, builder: Any, pointer_type: StructPointer, address: Any, name: str) -> Any:
    field = cgutils.gep_inbounds(builder, address, 0, pointer_type.target.fields.index(name))
    if isinstance(pointer_type.get_field_type(name), StructPointer):
        return field
    data = builder.load(field)
    data.set_metadata("invariant.load", builder.module.add_metadata([]))  # LLVM may hoist the load out of loops
    return context.data_model_manager[pointer_type.get_field_type(name)].from_data(builder, data)


@extending.intrinsic
def _store_struct(_: Any, address: Any, value: Any) -> Any:
    def generate_code(context: Any, builder: Any, _: Any, values: Any) -> Any:
        layout = context.get_data_type(value)
        assert context.get_abi_sizeof(layout) <= _MAX_STRUCT_BYTES
        destination = builder.inttoptr(values[0], layout.as_pointer())
        context.pack_value(builder, value, values[1], destination)
        return context.get_dummy_value()

    return types.void(address, value), generate_code


def _write_struct(address: int, value: Any) -> None:
    _store_struct(address, value)
