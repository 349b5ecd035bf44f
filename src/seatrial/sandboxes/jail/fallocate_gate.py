"""Checks each `fallocate` call of a local sandbox against the disk limit, before the kernel carries it out.

Writing takes time, so the driver can see a disk fill up. But `fallocate` takes gigabytes in an instant, and one
of its modes ignores the limit on a file's size. So a seccomp filter holds each call until the init process allows it.

Like `init_process`, this runs on the machine's own Python (3.8 or later), and imports only the standard library.
"""

from __future__ import annotations

import ctypes
import errno
import fcntl
import os
import struct

# For each machine: its seccomp architecture, and its numbers of seccomp, ioctl, fallocate and 32-bit fallocate.
MACHINES = {"x86_64": (0xC000003E, 317, 16, 285, 324), "aarch64": (0xC00000B7, 277, 29, 47, 352)}
IO_URING_SETUP = 425
RESERVING_IOCTLS = (0x40305828, 0x4030582A, 0x40305839)  # FS_IOC_RESVSP, FS_IOC_RESVSP64 and FS_IOC_ZERO_RANGE.
FREEING_MODES = 0x02 | 0x08  # FALLOC_FL_PUNCH_HOLE and FALLOC_FL_COLLAPSE_RANGE.

# From linux/filter.h and linux/seccomp.h.
LOAD = 0x20
JUMP_IF_EQUAL = 0x15
RETURN = 0x06
# The offsets of what the filter can load about a system call.
NUMBER = 0
ARCHITECTURE = 4
SECOND_ARGUMENT = 24
# The filter's verdicts. ASK holds the call, and notifies the gate.
ALLOW = 0x7FFF0000
ASK = 0x7FC00000
FAIL = 0x00050000
# The operation and the flags that install a filter.
SET_MODE_FILTER = 1
SPEC_ALLOW = 4
NEW_LISTENER = 8
# The ioctls that fetch and answer a held call, and the flag that lets the call go on.
RECEIVE = 0xC0502100
SEND = 0xC0182101
CONTINUE = 1
REQUEST = struct.Struct("QIIiIQ6Q")
RESPONSE = struct.Struct("QqiI")

BYTES_PER_SECOND = 1 << 30
LONGEST_PAUSE_SECONDS = 0.1
SHARE_OF_FREE_SPACE = 8
"""One call may take an eighth of what is free, because other sandboxes may be making theirs at the same moment."""


class FallocateGate:
    """Allows or refuses the `fallocate` calls that the filter holds."""

    def __init__(self, descriptor: int, limit: int) -> None:
        self.descriptor = descriptor
        """Becomes readable when a call is waiting."""
        self.limit = limit
        self.limit_was_hit = False

    def answer(self) -> float:
        """Answers one held call. Returns the seconds to wait before the next, so that the driver can see its effect."""
        request = bytearray(REQUEST.size)
        try:
            fcntl.ioctl(self.descriptor, RECEIVE, request)
        except OSError:  # The caller has been killed.
            return 0
        identifier, *_, mode, _, length, _, _ = REQUEST.unpack(request)
        size = 0 if mode & FREEING_MODES else length
        error = self.error_for(size)
        if error:
            self.respond(identifier, -error, 0)
            return 0
        self.respond(identifier, 0, CONTINUE)
        return float(min(size / BYTES_PER_SECOND, LONGEST_PAUSE_SECONDS))

    def respond(self, identifier: int, error: int, flags: int) -> None:
        try:
            fcntl.ioctl(self.descriptor, SEND, RESPONSE.pack(identifier, 0, error, flags))
        except OSError:  # The caller has been killed.
            return

    def error_for(self, size: int) -> int:
        """Returns the error number with which a call for `size` bytes must fail, or 0 if the call is allowed."""
        disk = os.statvfs("/")
        if size > self.limit:
            self.limit_was_hit = True
            return errno.ENOSPC
        if size > disk.f_bavail * disk.f_frsize // SHARE_OF_FREE_SPACE:
            return errno.EOPNOTSUPP  # Libraries then write zeros instead, at a pace that the driver can follow.
        return 0


def install(limit: int) -> FallocateGate | None:
    """Installs the filter for this process and its future descendants. Returns None where that is not supported."""
    machine = MACHINES.get(os.uname().machine)
    if machine is None:
        return None
    architecture, seccomp, ioctl, fallocate, fallocate_32 = machine
    unsupported = FAIL | errno.EOPNOTSUPP
    foreign_calls = [instruction(LOAD, NUMBER), *rule(fallocate_32, unsupported), instruction(RETURN, ALLOW)]
    program = [
        instruction(LOAD, NUMBER),
        *rule(IO_URING_SETUP, FAIL | errno.ENOSYS),  # Its requests would bypass the filter. Docker blocks it too.
        instruction(LOAD, ARCHITECTURE),
        instruction(JUMP_IF_EQUAL, architecture, skip_if_true=len(foreign_calls)),
        *foreign_calls,
        instruction(LOAD, NUMBER),
        *rule(fallocate, ASK),
        instruction(JUMP_IF_EQUAL, ioctl, skip_if_true=1),
        instruction(RETURN, ALLOW),
        instruction(LOAD, SECOND_ARGUMENT),
    ]
    for request in RESERVING_IOCTLS:
        program += rule(request, unsupported)
    program.append(instruction(RETURN, ALLOW))
    descriptor = add_filter(seccomp, program, SPEC_ALLOW | NEW_LISTENER)
    if descriptor < 0:
        return None
    return FallocateGate(descriptor, limit)


def add_filter(seccomp: int, program: list[bytes], flags: int) -> int:
    """Makes the system call numbered `seccomp` that installs a filter, and returns its result."""
    code = ctypes.create_string_buffer(b"".join(program))
    header = struct.pack("HP", len(program), ctypes.addressof(code))
    return int(ctypes.CDLL(None).syscall(seccomp, SET_MODE_FILTER, flags, header))


def rule(value: int, verdict: int) -> list[bytes]:
    """Returns filter instructions that give `verdict` if the word that was loaded last equals `value`."""
    return [instruction(JUMP_IF_EQUAL, value, skip_if_false=1), instruction(RETURN, verdict)]


def instruction(code: int, value: int, skip_if_true: int = 0, skip_if_false: int = 0) -> bytes:
    return struct.pack("HBBI", code, skip_if_true, skip_if_false, value)
