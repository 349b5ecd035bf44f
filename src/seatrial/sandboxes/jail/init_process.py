"""The init process of a jail. It runs the driver's commands, and exits when the driver's socket closes.

In a local sandbox it is process 1, so commands cannot signal it, and its exit kills them all. In the host sandbox it is
an ordinary process that adopts its commands' orphans.

It runs on the machine's own Python (3.8 or later), where Seatrial is not installed. So it imports only the standard
library. It does so at its start, because that library is out of reach once it has entered an inner root.

Every sandbox pays for those imports. `json`, `signal`, `socket`, `contextlib` and `typing` would each take longer than
all the rest, so this module does without them.

Standard input is the lifeline to the driver (see `base/lifeline.py`). A message in either direction is two lengths, a
dict, and raw bytes. The driver's dicts are marshalled. Ours are Python literals, which the driver can parse safely.
"""

from __future__ import annotations

import _socket
import ctypes
import marshal
import os
import resource
import select
import struct
import sys
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    import signal
    from typing import Any

    from seatrial.sandboxes.jail.fallocate_gate import FallocateGate
else:
    import _signal as signal

HEADER = struct.Struct("!II")
MARSHAL_VERSION = 4
"""Every Python since 3.4 reads this version."""
LIFELINE = 0
PR_SET_DUMPABLE = 4
PR_CAPBSET_DROP = 24
PR_SET_CHILD_SUBREAPER = 36
CAP_SETPCAP = 8
CAP_SYS_CHROOT = 18
CAPABILITY_VERSION = 0x20080522
POLL_SECONDS = 0.05
NEVER = float("inf")
libc = ctypes.CDLL(None)
prctl = libc.prctl


class ProcessStat:
    """What /proc says about one process."""

    def __init__(self, parent: int, threads: int, resident_bytes: int) -> None:
        self.parent = parent
        self.threads = threads
        self.resident_bytes = resident_bytes


class Ignoring:
    """Stands in for `contextlib.suppress`."""

    def __init__(self, *errors: type[Exception]) -> None:
        self.errors = errors

    def __enter__(self) -> None:
        pass

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> bool:
        return isinstance(error, self.errors)


class CappedOutput:
    """Collects one stream of a command. Of a stream that is longer than the limit, it keeps the start and the end."""

    def __init__(self, limit: int) -> None:
        self.half_limit = limit // 2
        self.total_bytes = 0
        self.head = bytearray()
        self.tail = bytearray()

    def add(self, data: bytes) -> None:
        room_in_head = max(0, self.half_limit - len(self.head))
        self.total_bytes += len(data)
        self.head += data[:room_in_head]
        self.tail += data[room_in_head:]
        del self.tail[: max(0, len(self.tail) - self.half_limit)]

    @property
    def dropped_bytes(self) -> int:
        return self.total_bytes - len(self.head) - len(self.tail)

    def value(self) -> bytes:
        note = b""
        if self.dropped_bytes:
            note = b"\n[%d bytes of output left out]\n" % self.dropped_bytes
        return bytes(self.head) + note + bytes(self.tail)


class RunningCommand:
    """A command that has been started, and whose result has not yet been sent to the driver."""

    def __init__(self, request: dict[str, Any]) -> None:
        self.id = request["id"]
        self.deadline = time.monotonic() + (request["timeout"] or NEVER)
        self.stdout = CappedOutput(request["max_output"])
        self.stderr = CappedOutput(request["max_output"])
        self.timed_out = False


class InitProcess:
    """An event loop on one thread. It starts commands, collects their output, and enforces their limits."""

    def __init__(self, limits: dict[str, Any]) -> None:
        """`limits` comes from `JailLimits.for_init_process`."""
        self.limits = limits
        self.limit_hit: str | None = None
        self.commands: dict[int, RunningCommand] = {}
        """The running commands, by process id."""
        self.pipes: dict[int, CappedOutput | None] = {}
        """Where the data from each open pipe goes. None discards it."""
        self.poller = select.poll()
        self.next_limit_check = 0.0
        self.gate: FallocateGate | None = None
        self.gate_opens_at = 0.0
        if limits["isolated"]:
            pretend_to_change_owners(switching_users=limits["pretends_to_switch_users"])
        if limits["gate_fallocate"]:
            self.gate = install_gate(limits["rlimits"]["RLIMIT_FSIZE"])

    def serve(self) -> None:
        """Runs until the lifeline closes."""
        # The exit of a child wakes the loop through this pipe.
        wakeup_reader, wakeup_writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(wakeup_writer, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        self.poller.register(LIFELINE, select.POLLIN)
        self.poller.register(wakeup_reader, select.POLLIN)
        send({"id": 0})  # Tells the driver that the jail is ready.
        while True:
            seconds = min(self.reap_and_enforce(), self.pace_gate())
            for descriptor, _ in self.poller.poll(1000 * seconds):
                if descriptor == LIFELINE:
                    self.handle(receive_request())
                elif descriptor == wakeup_reader:
                    os.read(wakeup_reader, 4096)
                elif descriptor in self.pipes:
                    self.read_pipe(descriptor)
                elif self.gate and descriptor == self.gate.descriptor:
                    self.gate_opens_at = time.monotonic() + self.gate.answer()

    def pace_gate(self) -> float:
        """Ignores calls of `fallocate` until the pause after the last one is over. Returns the seconds until then."""
        if self.gate is None:
            return NEVER
        seconds = self.gate_opens_at - time.monotonic()
        if seconds > 0:
            self.poller.register(self.gate.descriptor, 0)
            return seconds
        self.poller.register(self.gate.descriptor, select.POLLIN)
        return NEVER

    def handle(self, request: dict[str, Any]) -> None:
        if request["op"] == "run":
            self.start_command(request)
        elif request["op"] == "cancel":
            for pid, command in self.commands.items():
                if command.id == request["id"]:
                    kill_tree(pid)
        elif request["op"] == "pause":
            signal_all(signal.SIGSTOP if request["paused"] else signal.SIGCONT)
        elif request["op"] == "reset":
            self.reset(request)
        elif request["op"] == "listen":
            send_listener(request)
        elif request["op"] == "look":
            send({"id": request["id"], **look_at(request["path"])})

    def reset(self, request: dict[str, Any]) -> None:
        if request["kill"]:
            kill_all()
            self.reap_children(0)
        for folder in request["folders"]:
            with Ignoring(OSError):
                os.chmod(folder, 0o755)
        send({"id": request["id"], "limit_hit": self.limit_hit})

    def start_command(self, request: dict[str, Any]) -> None:
        command = RunningCommand(request)
        stdout = self.open_pipe(command.stdout)
        stderr = self.open_pipe(command.stderr)
        try:
            pid = os.fork()
        except OSError as error:
            pid = -1
            command.stderr.add(b"cannot start a process: %s\n" % str(error.strerror).encode())
        if pid == 0:
            self.exec_command(request, stdout, stderr)
        os.close(stdout)
        os.close(stderr)
        if pid < 0:
            self.finish(command, 126)
        else:
            self.commands[pid] = command

    def open_pipe(self, output: CappedOutput) -> int:
        """Makes a pipe whose data goes to `output`, and returns its writing end."""
        reader, writer = os.pipe()
        os.set_blocking(reader, False)
        self.pipes[reader] = output
        self.poller.register(reader, select.POLLIN)
        return writer

    def exec_command(self, request: dict[str, Any], stdout: int, stderr: int) -> None:
        """Replaces the forked child with the command. Never returns."""
        try:
            os.dup2(os.open("/dev/null", os.O_RDONLY), 0)
            os.dup2(stdout, 1)
            os.dup2(stderr, 2)
            os.setsid()
            signal.set_wakeup_fd(-1)
            signal.signal(signal.SIGPIPE, signal.SIG_DFL)
            signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
            # The command adopts its own orphans, so that a time-out also finds those that have left its session.
            prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
            prctl(PR_SET_DUMPABLE, 1, 0, 0, 0)
            with Ignoring(OSError):  # When memory runs out, the kernel kills a command and not the init process.
                os.write(os.open("/proc/self/oom_score_adj", os.O_WRONLY), b"1000")
            for name, value in self.limits["rlimits"].items():
                with Ignoring(ValueError):  # The user's own limit is lower already.
                    resource.setrlimit(getattr(resource, name), (value, value))
            os.chdir(request["cwd"])
            os.execve(request["argv"][0], request["argv"], request["env"])
        except (OSError, ValueError) as error:
            os.write(2, (str(error) + "\n").encode(errors="replace"))
        finally:
            os._exit(126)

    def read_pipe(self, descriptor: int) -> None:
        try:
            data = os.read(descriptor, 1 << 20)
        except BlockingIOError:
            return
        output = self.pipes[descriptor]
        if not data:
            self.poller.unregister(descriptor)
            os.close(descriptor)
            del self.pipes[descriptor]
        elif output is not None:
            output.add(data)

    def finish(self, command: RunningCommand, code: int) -> None:
        """Collects the rest of a command's output, and sends its result to the driver."""
        for descriptor, output in list(self.pipes.items()):
            if output in (command.stdout, command.stderr):
                self.read_pipe(descriptor)
                if descriptor in self.pipes:
                    # A background child still has the pipe open. Closing it would kill that child when it writes.
                    self.pipes[descriptor] = None
        stdout = command.stdout.value()
        reply = {
            "id": command.id,
            "code": code,
            "timed_out": command.timed_out,
            "stdout_bytes": len(stdout),
            "stdout_was_cut": command.stdout.dropped_bytes > 0,
            "disk_limit_hit": self.gate is not None and self.gate.limit_was_hit,
            "written_bytes": resource.getrusage(resource.RUSAGE_CHILDREN).ru_oublock * 512,
        }
        send(reply, stdout + command.stderr.value())

    def reap_children(self, wait_options: int) -> bool:
        """Collects the children that have ended. Returns whether any are left.

        Without `os.WNOHANG` in `wait_options`, this waits for all children to end.
        """
        while True:
            try:
                pid, status = os.waitpid(-1, wait_options)
            except ChildProcessError:
                return False
            if pid == 0:
                return True
            if pid in self.commands:
                self.finish(self.commands.pop(pid), shell_exit_code(status))

    def reap_and_enforce(self) -> float:
        """Finishes the commands that have ended, and enforces limits. Returns the seconds until it is due again."""
        has_children = self.reap_children(os.WNOHANG)
        now = time.monotonic()
        next_due = now + 3600
        for pid, command in self.commands.items():
            if command.timed_out:
                continue
            if now >= command.deadline:
                command.timed_out = True
                kill_tree(pid)
            else:
                next_due = min(next_due, command.deadline)
        if self.limits["polling"] and is_process_1() and has_children:
            if now >= self.next_limit_check:
                self.enforce_polled_limits()
                self.next_limit_check = now + POLL_SECONDS
            next_due = min(next_due, self.next_limit_check)
        return max(0.0, next_due - now)

    def enforce_polled_limits(self) -> None:
        """Enforces the limits on processes and memory, on a machine where no cgroup does."""
        stats = process_stats()
        if sum(stat.threads for stat in stats.values()) >= self.limits["processes"]:
            self.limit_hit = "processes"
            kill_all()
        elif sum(stat.resident_bytes for stat in stats.values()) > self.limits["memory"]:
            shares = {pid: proportional_memory(pid, stat.resident_bytes) for pid, stat in stats.items()}
            if sum(shares.values()) > self.limits["memory"]:
                self.limit_hit = "memory"
                kill(max(shares, key=lambda pid: shares[pid]))


def pretend_to_change_owners(*, switching_users: bool) -> None:
    import ownership  # type: ignore[import-not-found]

    ownership.install(switching_users=switching_users)


def install_gate(limit: int) -> FallocateGate | None:
    import fallocate_gate  # type: ignore[import-not-found]

    gate: FallocateGate | None = fallocate_gate.install(limit)
    return gate


def enter_root(root: str) -> None:
    """Makes `root` the root of this process and its commands, and gives up the capabilities that could leave it."""
    os.chroot(root)
    os.chdir("/")
    statuses = [prctl(PR_CAPBSET_DROP, capability, 0, 0, 0) for capability in (CAP_SYS_CHROOT, CAP_SETPCAP)]
    no_capabilities = bytes(24)
    statuses.append(libc.capset(struct.pack("Ii", CAPABILITY_VERSION, 0), no_capabilities))
    if any(statuses):
        sys.exit("The sandbox could not give up its capabilities.")


def send_listener(request: dict[str, Any]) -> None:
    """Sends the driver a listening socket. It stays in the jail's network namespace, whoever holds it."""
    listener = _socket.socket()
    channel = _socket.socket(_socket.AF_UNIX, _socket.SOCK_DGRAM)
    problem = None
    try:
        listener.bind(("127.0.0.1", request["port"]))
        listener.listen()
        descriptor = (_socket.SOL_SOCKET, _socket.SCM_RIGHTS, struct.pack("i", listener.fileno()))
        channel.sendmsg([b"."], [descriptor], 0, request["address"])
    except OSError as error:
        problem = str(error)
    listener.close()
    channel.close()
    send({"id": request["id"], "error": problem})


def look_at(path: str) -> dict[str, bool]:
    """Tells whether a path is a folder, and whether it is one that is certainly empty."""
    is_empty = False
    with Ignoring(OSError, ValueError), os.scandir(path) as entries:
        is_empty = next(entries, None) is None
    return {"is_folder": os.path.isdir(path), "is_empty": is_empty}


def is_process_1() -> bool:
    """Tells a local sandbox, which has a process namespace of its own, from the host sandbox."""
    return os.getpid() == 1


def shell_exit_code(wait_status: int) -> int:
    if os.WIFEXITED(wait_status):
        return os.WEXITSTATUS(wait_status)
    return 128 + os.WTERMSIG(wait_status)


def process_stats() -> dict[int, ProcessStat]:
    """Reads the state of every living process except process 1."""
    stats = {}
    for name in os.listdir("/proc"):
        if name.isdigit() and name != "1":
            with Ignoring(OSError, IndexError), open(f"/proc/{name}/stat", "rb") as file:
                fields = file.read().rpartition(b")")[2].split()  # The program's name, in brackets, may hold spaces.
                if fields[0] != b"Z":
                    resident_bytes = int(fields[21]) * resource.getpagesize()
                    stats[int(name)] = ProcessStat(int(fields[1]), int(fields[17]), resident_bytes)
    return stats


def proportional_memory(pid: int, resident_bytes: int) -> int:
    """Returns a process's memory, with shared pages divided among their users. It is too slow to read at every poll."""
    with Ignoring(OSError, IndexError), open(f"/proc/{pid}/smaps_rollup", "rb") as file:
        return int(file.read().split(b"\nPss:")[1].split()[0]) * 1024
    return resident_bytes


def descendants(root: int) -> list[int]:
    """Lists the descendants of a process, with each parent before its children."""
    children: dict[int, list[int]] = {}
    for pid, stat in process_stats().items():
        children.setdefault(stat.parent, []).append(pid)
    found = children.get(root, [])
    for pid in found:  # The list grows while it is walked.
        found += children.get(pid, [])
    return found


def signal_all(number: int) -> None:
    if is_process_1():
        kill(-1, number)
        return
    for pid in descendants(os.getpid()):
        kill(pid, number)


def kill_descendants(root: int) -> bool:
    """Returns False if it gave up, because the descendants forked faster than they could be listed."""
    for _ in range(100):
        remaining = descendants(root)
        if not remaining:
            return True
        for pid in remaining:
            kill(pid)
        time.sleep(0.005)
    return False


def kill_tree(root: int) -> None:
    """Kills a command and all its descendants."""
    kill(root, signal.SIGSTOP)  # The command dies last, because its orphans can be found only while it adopts them.
    if kill_descendants(root):
        kill(root)
    else:
        kill_all()


def kill_all() -> None:
    """Kills every process of the jail except this one."""
    if is_process_1():
        kill(-1)
    else:  # On the host, -1 would mean all of the user's processes.
        kill_descendants(os.getpid())


def kill(pid: int, number: int = signal.SIGKILL) -> None:
    with Ignoring(ProcessLookupError, PermissionError):
        os.kill(pid, number)


def receive_request() -> dict[str, Any]:
    size, _ = HEADER.unpack(receive(HEADER.size))
    request: dict[str, Any] = marshal.loads(receive(size))
    return request


def receive(size: int) -> bytes:
    """Reads from the lifeline. Exits if the driver has closed it, or has died."""
    data = bytearray()
    while len(data) < size:
        chunk = os.read(LIFELINE, size - len(data))
        if not chunk:
            sys.exit()
        data += chunk
    return bytes(data)


def send(message: dict[str, Any], data: bytes = b"") -> None:
    body = ascii(message).encode()
    unsent = memoryview(HEADER.pack(len(body), len(data)) + body + data)
    while unsent:
        sent_bytes = os.write(LIFELINE, unsent)
        unsent = unsent[sent_bytes:]


def main() -> None:
    """The arguments are the marshalled limits in hexadecimal, and the inner root or an empty string."""
    prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    prctl(PR_SET_DUMPABLE, 0, 0, 0, 0)  # Commands share our user, but can now neither trace us nor open our socket.
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Process 1 receives only the signals that it handles.
    try:
        init_process = InitProcess(marshal.loads(bytes.fromhex(sys.argv[1])))
        if sys.argv[2]:
            enter_root(sys.argv[2])
        init_process.serve()
    finally:
        kill_all()
