"""The seccomp filter of the sandbox: the system calls that namespaces and resource limits don't make safe.

The filter is a program in classic BPF, which bubblewrap loads. See `man 2 seccomp`.
"""

import errno
import platform
import struct
from functools import cache

from rollgrove.sandbox.result import SandboxError

_MACHINES = ("x86_64", "aarch64")
# Each pair in this file has a value for each of these machines.
_AUDIT_ARCHITECTURES = (0xC000003E, 0xC00000B7)
_DENIED_CALLS = {
    # Memory that no process is charged for. In a new namespace, a program could mount a tmpfs.
    "memfd_create": (319, 279),
    "memfd_secret": (447, 447),
    "shmget": (29, 194),
    "msgget": (68, 186),
    "semget": (64, 190),
    "unshare": (272, 97),
    # The user's keyring is shared with the sandbox.
    "add_key": (248, 217),
    "request_key": (249, 218),
    "keyctl": (250, 219),
    # The memory of the process that checks the tests.
    "ptrace": (101, 117),
    "process_vm_readv": (310, 270),
    "process_vm_writev": (311, 271),
    # The meter finds processes by their session, and does not count the time in which they wait for a core.
    "setsid": (112, 157),
    "setpriority": (141, 140),
    "sched_setscheduler": (144, 119),
    "sched_setattr": (314, 274),
    # Large parts of the kernel that no solution needs.
    "bpf": (321, 280),
    "io_uring_setup": (425, 425),
    "perf_event_open": (298, 241),
    "userfaultfd": (323, 282),
}
_CLONE = (56, 220)
_CLONE3 = (435, 435)
_MMAP = (9, 222)
_PRLIMIT = (302, 261)
_SOCKET = (41, 198)
_FIRST_X32_CALL = 0x40000000

_CLONE_NEWUSER = 0x10000000
_MAP_SHARED_ANONYMOUS = 0x21
_AF_UNIX = 1

# The BPF instructions, and the offsets in `struct seccomp_data`.
_LOAD = 0x20
_AND = 0x54
_JUMP_IF_EQUAL = 0x15
_JUMP_IF_AT_LEAST = 0x35
_RETURN = 0x06
_NUMBER_OFFSET = 0
_ARCHITECTURE_OFFSET = 4
_ARGUMENTS_OFFSET = 16

_ALLOW = 0x7FFF0000
_DENY = 0x00050000 | errno.EPERM
_NOT_IMPLEMENTED = 0x00050000 | errno.ENOSYS


@cache
def seccomp_filter() -> bytes:
    if platform.machine() not in _MACHINES:
        raise SandboxError(f"the sandbox supports {' and '.join(_MACHINES)}, but this machine is {platform.machine()}")
    machine = _MACHINES.index(platform.machine())
    program = [
        _instruction(_LOAD, _ARCHITECTURE_OFFSET),
        _instruction(_JUMP_IF_EQUAL, _AUDIT_ARCHITECTURES[machine], skip_if_true=1),
        _instruction(_RETURN, _NOT_IMPLEMENTED),
        _instruction(_LOAD, _NUMBER_OFFSET),
        _instruction(_JUMP_IF_AT_LEAST, _FIRST_X32_CALL, skip_if_false=1),
        _instruction(_RETURN, _NOT_IMPLEMENTED),
        *(_rule(numbers[machine], _DENY) for numbers in _DENIED_CALLS.values()),
        # A filter can't read the flags of clone3. After this error, the C library uses clone.
        _rule(_CLONE3[machine], _NOT_IMPLEMENTED),
        _argument_rule(_CLONE[machine], 0, mask=_CLONE_NEWUSER, value=0, allow=True),
        # Shared memory stays allocated when most of it is unmapped.
        _argument_rule(_MMAP[machine], 3, mask=_MAP_SHARED_ANONYMOUS, value=_MAP_SHARED_ANONYMOUS, allow=False),
        # A process may lower its own limits, but not those of another.
        _argument_rule(_PRLIMIT[machine], 0, value=0, allow=True),
        # Some kinds of socket, such as vsock, reach past a network namespace.
        _argument_rule(_SOCKET[machine], 0, value=_AF_UNIX, allow=True),
        _instruction(_RETURN, _ALLOW),
    ]
    return b"".join(program)


def _rule(number: int, action: int) -> bytes:
    return _instruction(_JUMP_IF_EQUAL, number, skip_if_false=1) + _instruction(_RETURN, action)


def _argument_rule(number: int, argument: int, *, mask: int = 0xFFFFFFFF, value: int, allow: bool) -> bytes:
    """Return a rule that allows or denies a call if `argument & mask == value`, and otherwise does the opposite."""
    body = [
        _instruction(_LOAD, _ARGUMENTS_OFFSET + 8 * argument),
        _instruction(_AND, mask),
        _instruction(_JUMP_IF_EQUAL, value, skip_if_false=1),
        _instruction(_RETURN, _ALLOW if allow else _DENY),
        _instruction(_RETURN, _DENY if allow else _ALLOW),
    ]
    return _instruction(_JUMP_IF_EQUAL, number, skip_if_false=len(body)) + b"".join(body)


def _instruction(code: int, operand: int, skip_if_true: int = 0, skip_if_false: int = 0) -> bytes:
    return struct.pack("HBBI", code, skip_if_true, skip_if_false, operand)
