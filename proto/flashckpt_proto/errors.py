"""Every error that flashckpt raises. A message names the key or file, the values, and what to do."""

_SHOWN = 10


class CheckpointError(RuntimeError):
    """Base of all flashckpt errors."""


class UsageError(CheckpointError, ValueError):
    """An argument or a setting is wrong."""


class UnsupportedValueError(CheckpointError):
    """The state holds something that could not be read back."""


class MismatchError(CheckpointError):
    """The checkpoint does not fit the state that it should fill."""


class DamagedError(CheckpointError):
    """Stored bytes are missing, unreadable or not what was written."""


class AbsentError(CheckpointError):
    """There is no save where one was asked for."""


class UnavailableError(CheckpointError):
    """A save is sound, but some of its pieces are out of this rank's reach."""


class NoSpaceError(CheckpointError):
    """A slot does not fit in shared memory."""


class SlotLostError(CheckpointError):
    """A slot vanished between its reservation and its seal."""


class PeerError(CheckpointError):
    """The other side of a peer connection refused, or broke the protocol."""


class NotReplicatedError(CheckpointError):
    """A save did not reach its peers. It is in its own nodes' memory all the same."""


class OutdatedAgentError(CheckpointError):
    """A feature needs a newer agent than the one that is running."""


class DeadlineError(CheckpointError, TimeoutError):
    """A wait ran out of time."""


class CheckpointWarning(UserWarning):
    """Something was passed over, and the call went on."""


def some_of(names: list[str], separator: str = ", ") -> str:
    """Returns the first few names for a message, and how many more there are."""
    more = f"{separator}and {len(names) - _SHOWN} more" if len(names) > _SHOWN else ""
    return separator.join(names[:_SHOWN]) + more


def rebuild(kind: str, message: str) -> CheckpointError:
    """Returns the error that another process has described by its class name and its message."""
    classes = {error.__name__: error for error in CheckpointError.__subclasses__()}
    return classes.get(kind, CheckpointError)(message)
