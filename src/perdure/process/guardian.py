"""The process between a worker and a program. It stays until all of the program's descendants are gone.

It ends them when the program exits, and when the worker closes its side of their socket, which a killed
worker does too. It is run as a script, once for each command, so it imports little and nothing of Perdure.

It reads one order from the socket, and writes lines of a word and a number: `started PID` (or `no-folder ERRNO`,
`no-program ERRNO`), `exited STATUS`, `cleared 0`.
"""

import marshal
import os
import select
import signal
import sys
import time

PR_SET_CHILD_SUBREAPER = 36
WATCH_S = 0.5
CLEAR_S = 0.02

# By process id: the parent, the group, and the start time, which tells a process from a later one with its id.
Table = dict[int, tuple[int, int, bytes]]


class Family:
    """The program and its descendants."""

    def __init__(self, control: int, program: int, adopts: bool) -> None:
        self.control = control
        self.program = program  # also the id of its group
        self.adopts = adopts
        self.has_exited = False
        self.members: Table = {}

    def reap(self) -> bool:
        """Collect the children that have ended, and say whether any is left."""
        while True:
            try:
                pid, status = os.waitpid(-1, os.WNOHANG)
            except ChildProcessError:
                return False
            if pid == 0:
                return True
            if pid == self.program and not self.has_exited:
                self.has_exited = True
                report(self.control, "exited", os.waitstatus_to_exitcode(status))

    def find_members(self) -> Table:
        table = read_proc() if self.adopts else read_ps()
        children: dict[int, list[int]] = {}
        for pid, (parent, _, _) in table.items():
            children.setdefault(parent, []).append(pid)
        pending = list(children.get(os.getpid(), ()))
        if not self.adopts:  # orphans go to init, so they are known only by their group or from an earlier scan
            pending += [pid for pid, row in table.items() if row[1] == self.program]
            pending += [pid for pid, row in self.members.items() if pid in table and table[pid][2] == row[2]]
        self.members = {}
        while pending:
            if (pid := pending.pop()) not in self.members:
                self.members[pid] = table[pid]
                pending += children.get(pid, ())
        return self.members

    def is_alive(self) -> bool:
        # Where orphans are adopted, having no child is proof of having no descendant.
        return self.reap() or (not self.adopts and bool(self.find_members()))

    def send(self, *signals: int) -> None:
        # The group is signalled as a whole, which also reaches a member that is forking at this moment.
        targets = {-group if group == self.program else pid for pid, (_, group, _) in self.find_members().items()}
        for number in signals:
            for target in targets:
                try:  # noqa: SIM105 (importing contextlib would slow every command)
                    os.kill(target, number)
                except (ProcessLookupError, PermissionError):
                    pass

    def end(self, grace_s: float, wake: int) -> None:
        if not self.is_alive():
            return
        self.send(signal.SIGTERM, signal.SIGCONT)  # a stopped process acts on TERM only once it runs again
        deadline = time.monotonic() + grace_s
        while self.is_alive():
            late_s = time.monotonic() - deadline
            if late_s >= 0:
                self.send(signal.SIGKILL)
            wait([wake], wake, CLEAR_S if late_s < 1 else WATCH_S)  # a process may survive KILL for long


def read_proc() -> Table:
    table = {}
    for name in filter(str.isdigit, os.listdir("/proc")):
        try:
            with open(f"/proc/{name}/stat", "rb") as file:
                fields = file.read().rpartition(b")")[2].split()
            table[int(name)] = (int(fields[1]), int(fields[2]), fields[19])
        except (OSError, IndexError):  # it has just ended
            continue
    return table


def read_ps() -> Table:
    import subprocess

    columns = [word for name in ("pid", "ppid", "pgid", "stat", "lstart") for word in ("-o", f"{name}=")]
    with subprocess.Popen(["/bin/ps", "-A", *columns], stdout=subprocess.PIPE) as ps:
        rows = [line.split(None, 4) for line in ps.communicate()[0].splitlines()]
    return {
        int(pid): (int(parent), int(group), started)
        for pid, parent, group, state, started in rows
        if int(pid) != ps.pid and not state.startswith(b"Z")
    }


def adopt_orphans() -> bool:
    try:
        import ctypes
    except ImportError:
        return False
    return bool(ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0))) == 0)


def report(control: int, word: str, number: int) -> None:
    try:  # noqa: SIM105
        os.write(control, f"{word} {number}\n".encode())
    except OSError:  # the worker is gone
        pass


def wait(fds: list[int], wake: int, timeout_s: float) -> bool:
    """Sleep until something happens, and say whether it is a reason to stop."""
    ready = select.select(fds, [], [], timeout_s)[0]
    signals = set(os.read(wake, 4096)) if wake in ready else set()
    return bool(signals - {signal.SIGCHLD} or set(ready) - {wake})


def main(inherited: int) -> None:
    control = os.dup(inherited)  # a low number, as select needs, that the program does not inherit
    os.close(inherited)
    with open(control, "rb", closefd=False) as orders:
        argv, cwd, env, hold_fds, worker, grace_s, adopts = marshal.load(orders)
    for fd in hold_fds:
        os.set_inheritable(fd, False)
    adopts = adopts and adopt_orphans()

    wake, waker = os.pipe()
    os.set_blocking(waker, False)
    signal.set_wakeup_fd(waker, warn_on_full_buffer=False)
    for number in (signal.SIGCHLD, signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())

    failure = "no-folder"
    try:
        os.chdir(cwd)
        failure = "no-program"
        os.putenv(b"PATH", env.get(b"PATH", os.defpath))  # posix_spawnp searches this process's PATH
        program = os.posix_spawnp(argv[0], argv, env, setpgroup=0, setsigdef=(signal.SIGPIPE, signal.SIGXFSZ))
    except OSError as error:
        report(control, failure, error.errno or 0)
        return
    report(control, "started", program)
    nothing = os.open(os.devnull, os.O_RDWR)
    for fd in (0, 1, 2):  # the pipes must close when the program closes them
        os.dup2(nothing, fd)

    family = Family(control, program, adopts)
    # The parent is checked too, because a fork of the worker keeps the socket open after the worker has died.
    while not family.has_exited and os.getppid() == worker and not wait([control, wake], wake, WATCH_S):
        if family.reap() and not adopts:
            family.find_members()
    family.end(grace_s, wake)
    report(control, "cleared", 0)


if __name__ == "__main__":
    main(int(sys.argv[1]))
    os._exit(0)
