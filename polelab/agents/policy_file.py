"""Serialization of policies to and from `policy.npz`."""

import io
import zipfile
from typing import IO

import numpy as np

from polelab.agents.policy import ACTIVATIONS, NetworkPolicy, Policy, TablePolicy
from polelab.errors import LabError
from polelab.plant.kernels import MAX_MEMORY_STEPS, get_observation_size
from polelab.plant.parameters import MAX_FORCE_LEVELS, Plant
from polelab.validation import MAX_LAYERS, MAX_TABLE_CELLS, make_int_validator, validate_net_arch

MAX_POLICY_BYTES = 64_000_000
_VALID_FORCE_LEVELS = range(2, MAX_FORCE_LEVELS + 1)


def is_compatible_with_plant(policy: Policy | None, plant: Plant) -> bool:
    """Return True if `policy` is array-based, and maps CartPoleLab's observation to the force levels of `plant`."""
    if not policy or not policy.to_arrays() or policy.force_levels != plant.force_levels:
        return False
    if not isinstance(policy, NetworkPolicy):
        return True
    return bool(policy.weights[0].shape[1] == get_observation_size(policy.memory_steps))


def serialize_policy(policy: Policy | None, plant: Plant) -> dict[str, bytes]:
    """Return {"policy.npz": content}, or {} for user code and for a policy with other inputs or outputs."""
    if not policy or not is_compatible_with_plant(policy, plant):
        return {}
    file = io.BytesIO()
    np.savez(file, kind=policy.kind, **policy.to_arrays())  # type: ignore[arg-type]
    return {"policy.npz": file.getvalue()}


def load_policy(file: IO[bytes]) -> Policy:
    """Read an untrusted `policy.npz`, without pickle and with size limits. Raise LabError if it is invalid."""
    try:
        with zipfile.ZipFile(file) as archive:
            members = archive.infolist()
        if sum(member.file_size for member in members) > MAX_POLICY_BYTES or len(members) > 3 * MAX_LAYERS:
            raise LabError(
                f"it unpacks to over {MAX_POLICY_BYTES // 10**6} MB, or has more than {3 * MAX_LAYERS} arrays",
                code="invalid_policy_file",
            )
        file.seek(0)
        with np.load(file, allow_pickle=False) as arrays:
            return _build_policy(dict(arrays))
    except Exception as error:  # zipfile, zlib and NumPy each raise different exception types
        cause = f"it has no array {error}" if isinstance(error, KeyError) else error
        raise LabError(f"policy.npz cannot be used: {cause}", code="invalid_policy_file") from None


def _build_policy(arrays: dict[str, np.ndarray]) -> Policy:
    kind = str(arrays.pop("kind"))[:20]
    activation = str(arrays.pop("activation", ""))
    for name, array in arrays.items():
        if array.dtype.kind not in "fiu":
            raise LabError(f"{name[:20]!r} has dtype {array.dtype.name}; expected numbers", code="invalid_policy_file")
    if "q" in arrays:
        return _build_table_policy(kind, arrays["q"], arrays["bounds"])
    return _build_network_policy(kind, activation, arrays)


def _build_table_policy(kind: str, q: np.ndarray, bounds: np.ndarray) -> TablePolicy:
    if q.ndim != 5 or q.shape[4] not in _VALID_FORCE_LEVELS or not 0 < q.size <= 2 * MAX_TABLE_CELLS:
        raise LabError(
            f"q has shape {q.shape}; expected 4 bucket axes, then 2 to {MAX_FORCE_LEVELS} actions, "
            f"and 1 to {2 * MAX_TABLE_CELLS:,} values",
            code="invalid_policy_file",
        )
    if bounds.shape != (4,) or not (bounds > 0).all():
        raise LabError("bounds must be 4 numbers above 0", code="invalid_policy_file")
    return TablePolicy(kind, q, bounds)


def _build_network_policy(kind: str, activation: str, arrays: dict[str, np.ndarray]) -> NetworkPolicy:
    if activation not in ACTIVATIONS:
        raise LabError(f"it names the unknown activation {activation[:20]!r}", code="invalid_policy_file")
    layer_count = max(1, sum(name.startswith("weight_") for name in arrays))
    weights = [arrays[f"weight_{index}"] for index in range(layer_count)]
    biases = [arrays[f"bias_{index}"] for index in range(layer_count)]
    force_levels = biases[-1].size if biases[-1].size in _VALID_FORCE_LEVELS else 2
    memory_steps = make_int_validator(0, MAX_MEMORY_STEPS)("memory_steps", np.ravel(arrays.get("memory_steps", 0))[0])
    hidden_sizes = validate_net_arch("net_arch", [bias.size for bias in biases[:-1]])
    sizes = [get_observation_size(memory_steps), *hidden_sizes, force_levels]
    for index, (weight, bias) in enumerate(zip(weights, biases, strict=True)):
        input_size, output_size = sizes[index : index + 2]
        if weight.shape != (output_size, input_size) or bias.shape != (output_size,):
            raise LabError(
                f"weight_{index} and bias_{index} have shapes {weight.shape} and {bias.shape}; expected "
                f"{(output_size, input_size)} and {(output_size,)}, to map from the state to the actions",
                code="invalid_policy_file",
            )
    return NetworkPolicy(kind, weights, biases, activation, memory_steps)
