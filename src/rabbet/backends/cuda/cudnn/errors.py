"""An exception for each family of cuDNN's statuses."""

from rabbet.backends.cuda.cudnn.prototypes import member
from rabbet.base.errors import DeviceError


class CudnnError(DeviceError):
    """A cuDNN call that failed. `status` is the cudnnStatus_t that it returned."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message, status)
        self.status = status

    def __str__(self) -> str:
        return self.args[0]


class NotInitializedError(CudnnError):
    """cuDNN could not start: it has no driver, or parts of it are missing or of other versions."""


class BadParamError(CudnnError, ValueError):
    """Arguments that are not valid, or do not fit each other."""


class NotSupportedError(CudnnError, NotImplementedError):
    """Valid arguments that cuDNN has no kernel for."""


class InternalError(CudnnError):
    """A fault inside cuDNN."""


class AllocFailedError(InternalError, MemoryError):
    """cuDNN ran out of host or device memory."""


class ExecutionFailedError(CudnnError):
    """A kernel could not be launched, or failed."""


# A status's thousands give its family.
_FAMILIES = {
    member("Status", name) // 1000: error
    for name, error in (
        ("NOT_INITIALIZED", NotInitializedError),
        ("BAD_PARAM", BadParamError),
        ("NOT_SUPPORTED", NotSupportedError),
        ("INTERNAL_ERROR", InternalError),
        ("EXECUTION_FAILED", ExecutionFailedError),
    )
}
_NO_MEMORY = [member("Status", f"INTERNAL_ERROR_{m}_ALLOCATION_FAILED") for m in ("HOST", "DEVICE")]


def error_for(status: int, message: str) -> CudnnError:
    family = AllocFailedError if status in _NO_MEMORY else _FAMILIES.get(status // 1000, CudnnError)
    return family(message, status)
