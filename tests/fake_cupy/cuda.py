"""Two fake GPUs: the current device, reported memory, and a record of operations."""

import sys
import threading
from contextlib import contextmanager
from dataclasses import dataclass, field

DEVICE_COUNT = 2
MEMORY_BYTES = 16 * 2**30


@dataclass
class OperationRecord:
    syncs: list = field(default_factory=list)
    """The name of each call that synchronizes the host with the device."""
    uploads: list = field(default_factory=list)
    """Sizes in bytes, as in `downloads` and `copies`."""
    downloads: list = field(default_factory=list)
    copies: list = field(default_factory=list)
    """Implicit copies made by `matmul` or `reshape`."""
    serial_sums: list = field(default_factory=list)
    """The input size of each scalar sum that would run in a single thread block."""


_records = []


@contextmanager
def record_operations():
    _records.append(record := OperationRecord())
    try:
        yield record
    finally:
        _records.pop()


def record_event(event_type, value):
    for record in _records:
        getattr(record, event_type).append(value)


class _DeviceStack(threading.local):
    def __init__(self):
        self.stack = [0]


_thread_state = _DeviceStack()


class Device:
    """Compares by `id` and is unhashable, like `cupy.cuda.Device`."""

    def __init__(self, device=None):
        self.id = _thread_state.stack[-1] if device is None else int(device)

    def __int__(self):
        return self.id

    def __eq__(self, other):
        return isinstance(other, Device) and self.id == other.id

    def __repr__(self):
        return f"<fake device {self.id}>"

    def __enter__(self):
        if not 0 <= self.id < DEVICE_COUNT:
            raise CUDARuntimeError(
                f"Invalid device id {self.id}; the device count is {DEVICE_COUNT}."
            )
        _thread_state.stack.append(self.id)
        return self

    def __exit__(self, *_):
        _thread_state.stack.pop()

    @property
    def mem_info(self):
        return MEMORY_BYTES, MEMORY_BYTES

    @property
    def cublas_handle(self):
        return self.id


def is_called_by_gmm_xp():
    frame = sys._getframe()
    while frame and not frame.f_globals.get("__name__", "").startswith("gmm_xp."):
        frame = frame.f_back
    return frame is not None


def resolve_device(device_ids):
    """Return the id of the device that runs a kernel with operands on `device_ids`.

    CuPy runs it on the current device, and warns or raises if an operand is on another device.
    This is enforced only for calls from gmm_xp; calls from tests run on their operands' device.
    """
    current_id = _thread_state.stack[-1]
    if device_ids <= {current_id}:
        return current_id
    if is_called_by_gmm_xp() or len(device_ids) > 1:
        raise ValueError(
            f"Operands are on devices {device_ids}; the current device is {current_id}."
        )
    return min(device_ids)


class CUDARuntimeError(RuntimeError):
    pass


class _MemoryPool:
    """Reports on the current device. Arrays do not allocate from it: tests set its counters."""

    def __init__(self):
        self.limits, self.used, self.cached = ([0] * DEVICE_COUNT for _ in range(3))

    def get_limit(self):
        return self.limits[Device().id]

    def used_bytes(self):
        return self.used[Device().id]

    def free_bytes(self):
        return self.cached[Device().id]


POOL = _MemoryPool()
RUNTIME = {"getDeviceCount": lambda: DEVICE_COUNT, "CUDARuntimeError": CUDARuntimeError}
