"""The saved-file format: plain arrays and a JSON header in one `.npz`. See docs/saving.md."""

import io
import json
import math
import os
import secrets
import zipfile
from collections.abc import Set
from importlib import import_module
from pathlib import Path
from typing import IO, Any, NamedTuple, TypeAlias

import numpy as np

from ._backend import NUMPY, NumPyArray, as_array, get_backend, get_device_backend, move_array
from ._migrations import migrate_from_version_1

PathOrFile: TypeAlias = str | os.PathLike[str] | IO[bytes]
FORMAT_VERSION = 3
_MODEL_CLASS_NAMES = (
    *("Mixture", "GaussianMixture", "BayesianGaussianMixture", "GaussianMixtureSearch"),
    *("GaussianMixtureClassifier", "TabularMixture", "MixtureImputer"),
    *("StudentTMixture", "StudentTMixtureSearch", "StudentTDistribution"),
)
_DECODE_ERRORS = (
    LookupError,
    TypeError,
    ValueError,
    AttributeError,
    ArithmeticError,
    RecursionError,
)
_BIT_GENERATOR_NAMES = ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")


class ModelRecord(NamedTuple):
    """A model's class name, constructor parameters and fitted attributes."""

    class_name: str
    parameters: dict[str, Any]
    fitted_attributes: dict[str, Any]


def _check_binary_file(file: Any, method: str) -> None:
    if isinstance(file, io.TextIOBase) or not hasattr(file, method):
        raise TypeError(
            f"Expected a path or a binary file, but got {type(file).__name__}. Open the file with "
            f"mode '{method[0]}b', or use io.BytesIO."
        )


def save_model(model: Any, path: PathOrFile) -> None:
    arrays: dict[str, Any] = {}
    header = json.dumps(_encode_value(model, "", arrays))
    try:
        _decode_value(json.loads(header), arrays, FORMAT_VERSION)
    except _DECODE_ERRORS as error:
        raise ValueError(
            f"This model was altered and could not be loaded again: {error}"
        ) from error
    arrays = {"format_version": FORMAT_VERSION, "gmm_xp": header, **arrays}
    if isinstance(path, str | os.PathLike):
        _write_atomically(path, arrays)
        return
    _check_binary_file(path, "write")
    # A zip archive stores offsets, which must not depend on the file's current position.
    archive = io.BytesIO()
    np.savez(archive, **arrays)
    path.write(archive.getvalue())


def _write_atomically(path: str | os.PathLike[str], arrays: dict[str, Any]) -> None:
    """Write to a temporary file and rename it to `path`, so a failure keeps the old file."""
    target = Path(os.path.realpath(path))
    if os.path.exists(path) and not (target.is_file() or target.is_dir()):
        raise ValueError(f"{path} is a pipe or a device, not a regular file. Save to a file.")
    temporary_path = target.with_name(f".{secrets.token_hex(8)}.tmp")
    try:
        with temporary_path.open("xb") as file:
            np.savez(file, **arrays)
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            temporary_path.chmod(target.stat().st_mode)
        os.replace(temporary_path, target)
    except OSError as error:
        error.filename, error.filename2 = os.fspath(path), None
        raise
    finally:
        temporary_path.unlink(missing_ok=True)


def _encode_value(value: Any, name: str, arrays: dict[str, NumPyArray]) -> Any:
    """Convert `value` to JSON types, and store its numeric arrays in `arrays`, keyed by path."""

    def encode_dict(values: dict[str, Any]) -> dict[str, Any]:
        return {
            k: _encode_value(v, f"{name}.{k}" if name else k, arrays) for k, v in values.items()
        }

    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if hasattr(value, "_to_record"):
        class_name, parameters, attributes = value._to_record()
        return {
            "model": class_name,
            "parameters": encode_dict(parameters),
            "fitted": encode_dict(attributes),
        }
    if isinstance(value, dict):
        return {"dict": encode_dict(value)}
    if isinstance(value, list | tuple | Set):
        items = list(encode_dict({str(i): item for i, item in enumerate(value)}).values())
        return {"tuple": items} if isinstance(value, tuple) else items
    if isinstance(value, range):
        return {"range": [value.start, value.stop, value.step]}
    if isinstance(value, np.random.RandomState):
        return {"random_state": encode_dict(dict(value.get_state(legacy=False)))}
    if isinstance(value, np.random.Generator):
        return {"generator": encode_dict(dict(value.bit_generator.state))}
    if (
        isinstance(value, np.ndarray)
        and value.dtype.kind in "OU"
        and isinstance(value.flat[0], str)
    ):
        return {"strings": value.tolist()}
    array = as_array(value, name)
    arrays[name] = move_array(get_backend(array).detach(array), NUMPY)
    return {"array": name}


def _decode_value(value: Any, arrays: dict[str, NumPyArray], version: int) -> Any:
    def decode_dict(values: dict[str, Any]) -> dict[str, Any]:
        return {key: _decode_value(item, arrays, version) for key, item in values.items()}

    match value:
        case list():
            return [_decode_value(item, arrays, version) for item in value]
        case {"model": class_name} if class_name in _MODEL_CLASS_NAMES:
            record = ModelRecord(
                class_name, decode_dict(value["parameters"]), decode_dict(value["fitted"])
            )
            if version == 1:
                record = record._replace(fitted_attributes=migrate_from_version_1(*record))
            return getattr(import_module("gmm_xp"), class_name)._from_record(record)
        case {"dict": items}:
            return decode_dict(items)
        case {"tuple": items}:
            return tuple(_decode_value(items, arrays, version))
        case {"range": bounds}:
            return range(*bounds)
        case {"strings": items}:
            return np.array(items, dtype=object)
        case {"array": name}:
            return arrays[name]
        case {"random_state": state} | {"generator": state} if (
            state["bit_generator"] in _BIT_GENERATOR_NAMES
        ):
            bit_generator = getattr(np.random, state["bit_generator"])()
            if "generator" in value:
                bit_generator.state = decode_dict(state)
                return np.random.Generator(bit_generator)
            random_state = np.random.RandomState(bit_generator)
            random_state.set_state(decode_dict(state))
            return random_state
        case dict():
            raise ValueError(f"the header has an unknown entry with the keys {list(value)}")
    return value


def _count_declared_bytes(archive: zipfile.ZipFile) -> int:
    """Count the bytes that NumPy would allocate, from the array headers alone."""
    npy_format, n_bytes = np.lib.format, 0
    for member in archive.infolist():
        with archive.open(member) as entry:
            is_version_1 = npy_format.read_magic(entry) == (1, 0)
            read_header = (
                npy_format.read_array_header_1_0
                if is_version_1
                else npy_format.read_array_header_2_0
            )
            shape, _, dtype = read_header(entry)
        n_bytes += abs(math.prod(shape)) * max(1, dtype.itemsize)
    return n_bytes


def _open_seekable(path: PathOrFile) -> IO[bytes]:
    """Return a seekable file that the caller must close. A file object is copied to memory."""
    if isinstance(path, str | os.PathLike):
        return open(path, "rb")
    _check_binary_file(path, "read")
    if not (content := path.read()):
        raise ValueError("The file has nothing left to read. After writing to it, call seek(0).")
    return io.BytesIO(content)


def _verify_checksums(archive: zipfile.ZipFile) -> None:
    """Verify each member's CRC. NumPy parses a header first, and may not read to the end."""
    if member_name := archive.testzip():
        raise ValueError(f"its member {member_name!r} fails the integrity check")


def _read_arrays(path: PathOrFile) -> dict[str, NumPyArray]:
    with _open_seekable(path) as file:
        try:
            with zipfile.ZipFile(file) as zip_file:
                _verify_checksums(zip_file)
                if _count_declared_bytes(zip_file) > file.seek(0, os.SEEK_END):
                    raise ValueError("it declares more data than it holds")
            file.seek(0)
            with np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
                return dict(archive)
        except MemoryError:
            raise
        except Exception as error:  # the zip and npy parsers raise many unrelated types
            raise ValueError(
                f"{path} is not a gmm_xp model file, or it is truncated or damaged ({error})."
            ) from error


def load(path: PathOrFile, device: Any = "cpu") -> Any:
    """Open a model that `save` wrote, with its arrays on `device`. Nothing is ever unpickled.

    Parameters
    ----------
    path : str, path or binary file
        From this release or an earlier one. An open file is read to its end, and left open.
    device : str or device object, default="cpu"
        As for an estimator, but not "auto".

    Raises
    ------
    ValueError
        If the file is truncated, foreign or inconsistent, or comes from a newer release.
    """
    backend = get_device_backend(device)
    arrays = _read_arrays(path)
    if "gmm_xp" not in arrays or "format_version" not in arrays:
        raise ValueError(f"{path} is not a gmm_xp model file: it has no header or format version.")
    version = np.asarray(arrays["format_version"]).tolist()
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise ValueError(
            f"{path} has format version {version}, which is newer than the version "
            f"{FORMAT_VERSION} that this release reads. Upgrade gmm_xp."
        )
    try:
        header = json.loads(str(arrays["gmm_xp"]))
        if version not in range(1, FORMAT_VERSION + 1) or header["model"] not in _MODEL_CLASS_NAMES:
            raise ValueError("its format version or model class is unknown")
        model = _decode_value(header, arrays, version)
    except _DECODE_ERRORS as error:
        reason = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise ValueError(f"{path} is inconsistent or damaged: {reason}") from error
    return model if backend is NUMPY else model.to(device)
