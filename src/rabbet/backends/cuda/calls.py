"""Calling the CUDA driver, whose statuses become Rabbet's errors."""

from typing import Any

from cuda.bindings import driver

from rabbet.base.errors import AllocationError, DeviceError

_SUCCESS, _FULL = driver.CUresult.CUDA_SUCCESS, driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY


def call(name: str, *arguments: Any) -> Any:
    """The result of a driver function, or its results if it has several."""
    status, *results = getattr(driver, name)(*arguments)
    if status != _SUCCESS:
        if status == _FULL:
            raise AllocationError(f"the CUDA device is out of memory ({name})")
        raise DeviceError(f"{name} failed with {status.name}")
    return results[0] if len(results) == 1 else results


def new_event() -> Any:
    return call("cuEventCreate", driver.CUevent_flags.CU_EVENT_DISABLE_TIMING.value)


def new_stream() -> Any:
    return call("cuStreamCreate", driver.CUstream_flags.CU_STREAM_NON_BLOCKING.value)
