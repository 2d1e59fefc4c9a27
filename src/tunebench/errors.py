"""Every expected failure. Each message names the cause and the next step."""


class TunebenchError(Exception):
    """The base of every expected failure."""

    exit_status = 2


class ConfigError(TunebenchError):
    """A setting, flag or argument is wrong."""


class PluginError(TunebenchError):
    """A plugin cannot be imported, declares something wrong, or raised an error."""


class InputError(TunebenchError):
    """The arrays passed to a model do not fit it."""


class LimitError(TunebenchError):
    """A file or a config is larger than tunebench takes."""


class SourceError(TunebenchError):
    """A model's source cannot be used."""


class SourceMissingError(SourceError):
    """A model's files are not there, or cannot be downloaded."""


class WeightsFileError(SourceError):
    """A weights file is unreadable, or is not of the format that it should be."""


class UnknownArchitectureError(SourceError):
    """The tensors or config.json describe a network that is not implemented."""


class TensorMissingError(SourceError):
    """The architecture needs a tensor that the checkpoint lacks."""


class TensorTypeError(SourceError):
    """A tensor is not of a floating-point type."""


class TensorShapeError(SourceError):
    """A tensor has another shape than the architecture needs."""


class NonFiniteError(SourceError):
    """A tensor holds NaN or infinity."""


class Fp16RangeError(SourceError):
    """A weight is too large for fp16."""


class NoUsableGpuError(TunebenchError):
    """No driver, no device, or only devices that are too old.

    This is the one condition under which `auto` falls back to the CPU.
    """


class DriverMissingError(NoUsableGpuError):
    """No NVIDIA driver is installed."""


class DeviceTooOldError(NoUsableGpuError):
    """The device is older than sm75."""


class NoSuchDeviceError(TunebenchError):
    """The requested device index is not among the visible devices."""


class TierError(TunebenchError):
    """A kernel tier is unknown, or above what the device can run."""


class MathUnsupportedError(TunebenchError):
    """The device lacks the requested math mode."""


class LibraryMissingError(TunebenchError):
    """There is a GPU, but NVRTC, cuBLAS, cuDNN or their bindings are absent."""


class LibraryForbiddenError(TunebenchError):
    """A library was asked for under the driver-only policy."""


class ExecutionError(TunebenchError):
    """The request was sound, but the work failed."""

    exit_status = 1
    where = ""
    """The boundary, batch, math and tier, added by the caller that knows them."""

    def __str__(self) -> str:
        return f"In {self.where}: {self.args[0]}" if self.where else str(self.args[0])


class CompileError(ExecutionError):
    """A kernel does not compile."""


class ModuleLoadError(ExecutionError):
    """The driver refuses a compiled kernel."""


class CallError(ExecutionError):
    """A driver, cuBLAS or cuDNN call failed."""

    def __init__(self, call: str, code: str, advice: str = "") -> None:
        self.call, self.code = call, code
        self.advice = advice or "Run `tunebench doctor` to check the installation."
        super().__init__(f"{call} failed with {self.code}. {self.advice}")

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self.call, self.code, self.advice), self.__dict__


class OutOfMemoryError(CallError):
    """The device has too little free memory."""


class CaptureError(ExecutionError):
    """A launch cannot be put in a CUDA graph: it synchronises, or uses another stream."""


class NoKernelError(ExecutionError):
    """No backend has a candidate for a boundary."""


class InvalidGeometryError(ExecutionError):
    """Shapes or launch dimensions contradict each other: a bug, so nothing takes over."""


class SizeMismatchError(SourceError, InvalidGeometryError):
    """A model's layers do not fit each other, or the sizes that were chosen for its inputs."""

    exit_status = 2


class UnimplementedError(ExecutionError):
    """A candidate declines a valid problem, and another takes over."""


class BufferLengthError(ExecutionError):
    """A buffer is not as long as its tensor."""


class IndexOverflowError(ExecutionError):
    """A tensor has more elements than the kernels' 32-bit indices reach."""


class HostBusyError(ExecutionError):
    """The host is too busy for timings to mean anything."""


class WrongHostError(ExecutionError):
    """A cluster job landed on other hardware, or other libraries, than its target's probe found."""


class DoesNotFitError(ExecutionError):
    """A job needs more memory than the host has."""


class NothingSucceededError(ExecutionError):
    """Work was due, and every job was skipped or failed."""


class IncompleteError(ExecutionError):
    """Some of the work succeeded, and a requested model, batch or math has no plan."""

    exit_status = 3


class StorageError(ExecutionError):
    """A file cannot be written."""


class ShardError(TunebenchError):
    """A shard is unreadable, or its labels contradict what ran."""


class PlanError(TunebenchError):
    """A plan is absent, unreadable, or made for something else."""


class FormatVersionError(TunebenchError):
    """A shard, plan or pack was written by a newer tunebench."""

    def __str__(self) -> str:
        return "{} has format version {}, and this tunebench reads up to {}. Upgrade it.".format(
            *self.args
        )


class PlanWarning(UserWarning):
    """A plan loads, but was tuned under other conditions."""
