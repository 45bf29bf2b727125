"""What a tool returns when its work ends elsewhere, and later."""

from perdure.core import checks
from perdure.core.durations import Duration, seconds


class WaitFor:
    """The call's result is the value of the signal with this name. Its task holds no worker until that comes."""

    def __init__(self, name: str, timeout: Duration | None = None) -> None:
        self.name = name
        self.timeout = timeout

    def __repr__(self) -> str:
        return f"WaitFor({self.name!r}, timeout={self.timeout!r})"


def checked(wait: WaitFor) -> tuple[str, float | None]:
    """The signal's name and the seconds to wait. Raises ConfigError.

    `WaitFor` does not check them itself: a tool has acted by then, and an error from it would say that it had not.
    """
    timeout_s = None if wait.timeout is None else seconds(wait.timeout, "The timeout of a wait for a signal")
    return checks.signal_name(wait.name), timeout_s
