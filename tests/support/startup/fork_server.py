"""Saves the tests' processes from importing large libraries, which takes each of them four to twenty seconds.

A server imports those libraries once, for all pytest workers. A new process sends the server its arguments, its
environment and its open files, and a fork of the server does its work. The process that was started stays, as a proxy:
it passes on SIGINT, SIGTERM and SIGHUP, it exits with the fork's status, and the fork is killed when the proxy dies.
`processes.descendants` takes the fork's children for the proxy's. libraries.py says what each server imports.

These are forks:

- Trainers, but for those of the tests that are about their imports; see conftest.py.
- The `seatrial` commands that a test runs to their end, with `runs.seatrial` or `Shell.run`.
- Other commands that a test starts with `FORKED_COMMAND`, and programs that it names with `forking`. To suspend one
  or to look at its memory, a test takes `processes.working_process`.

A process starts in the ordinary way if a fork would differ from it: in another network or process namespace, or with
other settings for Python or those libraries.
"""

import contextlib
import functools
import gc
import json
import os
import runpy
import select
import signal
import socket
import sys
import tempfile

ADDRESS = "SEATRIAL_TEST_FORK_SERVER"
"""The environment variable that names the folder with the servers' sockets."""
PROGRAMS = "SEATRIAL_TEST_FORKED"
"""The environment variable that names the programs to fork, with spaces between them."""
TRAINER = "seatrial.trainer.backends.local.worker"
PREFECT_PROGRAMS = ("prefect.engine", "_workspace_runtime_bootstrap.py")
"""Those with which a Prefect worker runs a flow, and the flow's hooks."""
FORKED_COMMAND = {"SEATRIAL_TEST_FORKED_COMMAND": "1"}
"""Makes one `seatrial` command a fork. Its children do not inherit the variable."""

_LIBRARY_VARIABLES = ("HF_", "TRANSFORMERS_", "TORCH", "PYTORCH_", "OMP_", "CUDA_", "XDG_CACHE_HOME")
_PYTHON_VARIABLES = ("PYTHON", "LANG", "LC_", "TZ")
_HARMLESS_VARIABLES = (
    "HF_HUB_DISABLE_PROGRESS_BARS",  # The driver sets these two for each trainer.
    "PYTORCH_CUDA_ALLOC_CONF",
    "TORCHINDUCTOR_CACHE_DIR",  # torch sets it in each process that imports it.
    "TORCH_WARM_POOL",  # And this, in each that compiles.
    "PYTHONPATH",  # A fork gets its proxy's `sys.path`.
)
_SET_BY_LIBRARIES = ("TIKTOKEN_CACHE_DIR",)
_JOINED_NAMESPACES = ("user", "mnt")
"""A fork joins these of its proxy, in this order. So it sees the small disks that tests mount."""
_PASSED_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_MESSAGE_BYTES = 1 << 20


def forking(*programs):
    """Return the variables with which these programs are forks too. Each is a module, a script's file name, or `-c`.

    Name `seatrial` if its driver uses Cortex or litellm. It is then a fork of the server that has those too.
    """
    return {PROGRAMS: " ".join([TRAINER, *programs])}


def supervisor_name(proxy_pid):
    """Return the process name of the parent of this proxy's fork."""
    return f"for-{proxy_pid}"


def _program():
    """Return how Python was told what to run, which is `-m`, `-c` or `script`, and the module, code or path."""
    if sys.argv[0] in ("-m", "-c"):
        return sys.argv[0], sys.orig_argv[-len(sys.argv)]
    return "script", sys.argv[0]


def _context():
    """Return what a fork cannot change after the libraries are imported."""
    prefixes = _LIBRARY_VARIABLES + _PYTHON_VARIABLES
    variables = {name: value for name, value in os.environ.items() if name.startswith(prefixes)}
    for name in _HARMLESS_VARIABLES:
        variables.pop(name, None)
    variables["HF_HOME"] = os.path.expanduser(variables.get("HF_HOME", "~/.cache/huggingface"))
    namespaces = [os.readlink(f"/proc/self/ns/{kind}") for kind in ("net", "pid")]
    return [sys.prefix, variables, namespaces]


def become_proxy(server_name):
    """Have a fork of that server do this process's work, then exit. Returns if no fork can do it."""
    kind, program = _program()
    first_folder = {"-m": os.getcwd(), "-c": "", "script": os.path.dirname(os.path.abspath(program))}[kind]
    request = {
        "pid": os.getpid(),
        "context": _context(),
        "program": [kind, program],
        "argv": sys.argv,
        "orig_argv": sys.orig_argv,
        "path": sys.path if sys.flags.safe_path else [first_folder, *sys.path],
        "env": dict(os.environ),
        "cwd": os.getcwd(),
        "umask": os.umask(0o077),
    }
    os.umask(request["umask"])
    namespaces = [os.open(f"/proc/self/ns/{kind}", os.O_RDONLY) for kind in _JOINED_NAMESPACES]
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as server:
        try:
            server.connect(f"{os.environ[ADDRESS]}/{server_name}")
            socket.send_fds(server, [json.dumps(request).encode()], [0, 1, 2, *namespaces])
            is_accepted = server.recv(1)
        except OSError:
            return
        finally:
            for namespace in namespaces:
                os.close(namespace)
        if not is_accepted:
            return
        for number in _PASSED_SIGNALS:
            if signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, lambda number, _frame: _pass_on(server, number))
        status = _receive_status(server)
    if status < 0:
        if -status in _PASSED_SIGNALS:
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    os._exit(status)


def _pass_on(server, signal_number):
    with contextlib.suppress(OSError):  # The fork has just ended.
        server.send(bytes([signal_number]))


def _receive_status(server):
    try:
        return int(server.recv(16) or 1)
    except ConnectionResetError:  # The supervisor has left a last signal unread. Its own message comes next.
        return int(server.recv(16) or 1)


def _serve(name, listener):
    """Give each proxy a supervisor, until standard input closes. The imports wait for the first proxy.

    Only the forks that do a proxy's work return. They get its request, its standard streams and the libraries'
    variables.
    """
    if os.fork():
        os._exit(0)  # Tests count their child processes, so the server must not be one.
    context = _context()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while sys.stdin not in select.select([sys.stdin, listener], [], [])[0]:
        proxy, _ = listener.accept()
        message, files, _, _ = socket.recv_fds(proxy, _MESSAGE_BYTES, 3 + len(_JOINED_NAMESPACES))
        if message and json.loads(message)["context"] == context:
            variables = _import_libraries(name)
            if not os.fork():
                listener.close()
                _join(files[3:])
                _fork_and_supervise(proxy, json.loads(message)["pid"])
                return json.loads(message), files[:3], variables
        proxy.close()
        for file in files:
            os.close(file)
    os._exit(0)


@functools.cache
def _import_libraries(name):
    """Return the environment variables that the libraries have set. litellm finds its tokenizer's files by one."""
    from libraries import IMPORTERS

    os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    handler = signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # The imports run programs, and wait for them.
    gc.disable()
    IMPORTERS[name]()
    gc.freeze()
    gc.enable()
    signal.signal(signal.SIGCHLD, handler)
    return {variable: os.environ[variable] for variable in _SET_BY_LIBRARIES if variable in os.environ}


def _join(namespaces):
    """Exit if the kernel refuses. The proxy then does its own work."""
    for kind, namespace in zip(_JOINED_NAMESPACES, namespaces, strict=True):
        try:
            if not os.path.samestat(os.fstat(namespace), os.stat(f"/proc/self/ns/{kind}")):
                os.setns(namespace)
        except OSError:
            os._exit(1)
        os.close(namespace)


def _fork_and_supervise(proxy, proxy_pid):
    """Return in a fork. This process gives the fork the proxy's signals, and the proxy the fork's exit status."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    has_exited, held_by_fork = os.pipe()
    try:
        proxy.send(b".")
    except OSError:
        os._exit(1)
    usual_name = _rename(supervisor_name(proxy_pid))
    fork = os.fork()
    if not fork:
        _rename(usual_name)
        proxy.close()
        return
    try:
        os.close(held_by_fork)
        while has_exited not in select.select([proxy, has_exited], [], [])[0]:
            number = _next_signal(proxy)
            os.kill(fork, number)
            if number == signal.SIGKILL:
                break
        proxy.send(b"%d" % os.waitstatus_to_exitcode(os.waitpid(fork, 0)[1]))
    finally:
        os._exit(1)


def _rename(name):
    """Give this process a new name, and return its old one."""
    with open("/proc/self/comm") as file:
        old_name = file.read().strip()
    with open("/proc/self/comm", "w") as file:
        file.write(name)
    return old_name


def _next_signal(proxy):
    """Return the signal that the proxy has passed on, or SIGKILL if the proxy has died."""
    with contextlib.suppress(ConnectionResetError):
        message = proxy.recv(1)
        if message:
            return message[0]
    return signal.SIGKILL


def _run(request, streams, variables):
    from libraries import set_up_fork

    for number, file in enumerate(streams):
        os.dup2(file, number)
        os.close(file)
    sys.stdout = sys.__stdout__ = os.fdopen(1, "w", closefd=False)  # The old one takes its file for /dev/null.
    os.chdir(request["cwd"])
    os.umask(request["umask"])
    os.environ.clear()
    os.environ.update(variables | request["env"])
    tempfile.tempdir = None
    sys.argv[:] = request["argv"]
    sys.orig_argv[:] = request["orig_argv"]
    sys.path[:] = request["path"]
    set_up_fork()
    kind, program = request["program"]
    if kind == "-m":
        runpy.run_module(program, run_name="__main__", alter_sys=True)
    elif kind == "-c":
        exec(program, {"__name__": "__main__"})
    else:
        runpy.run_path(os.path.abspath(program), run_name="__main__")


if __name__ == "__main__":
    _run(*_serve(sys.argv[1], socket.socket(fileno=int(sys.argv[2]))))
