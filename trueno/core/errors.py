"""Everything trueno raises on purpose. Each is also the built-in that a caller would expect."""


class TruenoError(Exception):
    """The base of every error that trueno raises on purpose."""


class InvalidValueError(TruenoError, ValueError):
    """A shape, an argument, a setting or the content of a file is wrong."""


class InvalidTypeError(InvalidValueError, TypeError):
    """An argument is the wrong kind of thing."""


class OutOfRangeError(InvalidValueError, IndexError):
    """A token id, a position or an axis lies outside its range."""


class UnsupportedError(InvalidValueError, NotImplementedError):
    """A well-formed request for something that trueno does not do."""


class FileAccessError(TruenoError, OSError):
    """A file could not be read, written or downloaded."""


class MissingFileError(FileAccessError, FileNotFoundError):
    """A file or a model does not exist."""


class MissingPackageError(TruenoError, ImportError):
    """An optional dependency is not installed."""


class StateError(TruenoError, RuntimeError):
    """A call came at the wrong time: before `execute()` or after `close()`."""


class QueueFullError(StateError):
    """A model has as many requests waiting as it allows. Trying again later may succeed."""


class DeviceError(TruenoError, RuntimeError):
    """No device fits the configuration, or its driver reported a failure."""


class CompileError(DeviceError):
    """A kernel's source does not compile."""


class OutOfMemoryError(TruenoError, MemoryError):
    """A tensor exceeds the device's memory or one of its limits."""
