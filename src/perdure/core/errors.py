"""The errors that users see. Each message names the thing, the cause and the next step."""


class PerdureError(Exception):
    """Any error that Perdure raises on purpose."""

    def __reduce__(self) -> tuple[object, ...]:
        # By default, unpickling calls the class with `args`, which are not what every `__init__` here takes.
        return _rebuilt, (type(self), self.args), self.__dict__


class ConfigError(PerdureError, ValueError):
    """A setting, an argument or an agent's definition is wrong."""


class StoreError(PerdureError):
    """The store cannot be used: it is unreachable at start, read-only, newer, or no store at all."""


class Refused(PerdureError):
    """The task's status does not allow this, or another caller was first."""


class NotFound(Refused):
    """No task or request has this id."""


class Forbidden(Refused):
    """The caller has no authority for this."""


class Quarantined(Refused):
    """The task's log cannot be read. It is kept as it is and never run."""


class FromNewerRelease(Refused):
    """The task has events that only a newer release can read, so it is left to that release's processes."""


class StopTimeout(PerdureError):
    """A pause or cancel is recorded and will take effect, but has not yet."""

    def __init__(self, message: str, code: str) -> None:
        super().__init__(message)
        self.code = code


class TaskFailed(PerdureError):
    """The task ended as FAILED. An engine raises this to end it so."""

    def __init__(self, reason: str, error: str) -> None:
        super().__init__(f"{error} ({reason})")
        self.reason = reason
        self.error = error


class TaskCancelled(PerdureError):
    """The task ended as CANCELLED."""


def _rebuilt(kind: type[PerdureError], args: tuple[object, ...]) -> PerdureError:
    return kind.__new__(kind, *args)


def missing_extra(what: str, extra: str, package: str) -> ConfigError:
    return ConfigError(
        f"{what} needs the extra `{extra}`. In a clone of Perdure, run: pip install '.[{extra}]'. "
        f"Without a clone: pip install '{package}'"
    )
