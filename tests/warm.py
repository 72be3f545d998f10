"""Starts Python quickly: each launch is forked from a server that has imported the libraries.

After `install()` this holds for whatever runs `sys.executable` through `subprocess` or
`multiprocessing`, and for what that starts in turn. The process is a real child of its caller, with
its own signals, status, title, files and environment, and has imported nothing of this project.
Every such process has one idle child more than it would have: its own server.

A test of what is imported, or of how Python starts, launches `with cold():`.
"""

import atexit
import contextlib
import ctypes
import fcntl
import functools
import gc
import importlib.machinery
import inspect
import itertools
import multiprocessing.process
import multiprocessing.util
import os
import pickle
import runpy
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from typing import NamedTuple

LIBRARIES = """torch torch._dynamo torch.distributed.run torchvision gymnasium matplotlib.figure
pandas scipy.stats psutil setproctitle"""
READ_AT_START = ("PYTHON", "LC_", "LANG", "OMP_")  # a launch that changes one of these is cold
APPLIED_LATER = ("PYTHONPATH", "PYTHONUNBUFFERED")
SWITCHES = ("-u", "-B")  # the options of Python's own that torchrun and multiprocessing add
PR_SET_CHILD_SUBREAPER = 36

_execute_child, _spawnv = subprocess.Popen._execute_child, multiprocessing.util.spawnv_passfds
_lock = threading.Lock()
_owner = None  # the process whose launches are warm
_server = None  # the socket to its server
_start_up = {}


class Launch(NamedTuple):
    arguments: list[str]
    cwd: str
    env: dict[str, str]
    fds: list[int]  # the numbers that the descriptors sent with it must get
    new_session: bool
    blocked: set[int]
    ignored: set[int]


def install():
    global _owner, _start_up
    if sys.platform == "linux":
        _owner, _start_up = os.getpid(), _start_up_variables(os.environ)
        subprocess.Popen._execute_child = _warm_execute_child
        multiprocessing.util.spawnv_passfds = _warm_spawnv


@contextlib.contextmanager
def cold():
    global _owner
    owner, _owner = _owner, None
    try:
        yield
    finally:
        _owner = owner


def _start_up_variables(env):
    return {k: v for k, v in env.items() if k.startswith(READ_AT_START) and k not in APPLIED_LATER}


def _can_be_warm(command, env):
    program, *arguments = (word for word in map(os.fsdecode, command) if word not in SWITCHES)
    return (
        _owner == os.getpid()
        and program == sys.executable
        and bool(arguments)
        and (arguments[0] in ("-c", "-m") or arguments[0].endswith(".py"))
        and "multiprocessing.resource_tracker" not in arguments[-1]  # it imports next to nothing
        and _start_up_variables(env) == _start_up
    )


def _warm_execute_child(popen, *arguments):
    given = inspect.signature(_execute_child).bind(popen, *arguments).arguments
    command, env = given["args"], os.environ if given["env"] is None else given["env"]
    special = given["shell"] or given["preexec_fn"] or given["process_group"] != -1
    if special or not isinstance(command, list | tuple) or not _can_be_warm(command, env):
        return _execute_child(popen, *arguments)
    streams = enumerate(given[name] for name in ("p2cread", "c2pwrite", "errwrite"))
    fds = {fd: fd for fd in given["pass_fds"]} | {n: fd for n, fd in streams if fd != -1}
    popen.pid = _launch(command, fds, env, given["cwd"] or ".", given["start_new_session"])
    popen._child_created = True
    pipes = ("p2cread", "p2cwrite", "c2pread", "c2pwrite", "errread", "errwrite")
    popen._close_pipe_fds(*(given[name] for name in pipes))


def _warm_spawnv(program, command, fds):
    if not _can_be_warm(command, os.environ):
        return _spawnv(program, command, fds)
    return _launch(command, {fd: fd for fd in fds}, os.environ)


def _launch(command, fds, env, cwd=".", new_session=False):
    global _server
    fds = {0: 0, 1: 1, 2: 2} | fds
    launch = Launch(
        [os.fsdecode(word) for word in command[1:]],
        str(Path(cwd).resolve(strict=True)),
        {name: os.fsdecode(value) for name, value in env.items()},
        list(fds),
        new_session,
        blocked=signal.pthread_sigmask(signal.SIG_BLOCK, []),
        ignored={n for n in signal.valid_signals() if signal.getsignal(n) == signal.SIG_IGN},
    )
    prctl = ctypes.CDLL(None).prctl
    with _lock:
        _server = _server or _start_server()
        prctl(PR_SET_CHILD_SUBREAPER, 1)  # the server leaves an orphan, which we thus adopt
        try:
            socket.send_fds(_server, [pickle.dumps(launch)], list(fds.values()))
            return int(_server.recv(32))
        finally:
            prctl(PR_SET_CHILD_SUBREAPER, 0)


def _start_server():
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    env = {k: v for k, v in os.environ.items() if k not in APPLIED_LATER}
    env |= {"OPENBLAS_NUM_THREADS": "1", "PYTHONPATH": str(Path(__file__).parent)}
    command = [sys.executable, "-c", "__import__('warm')._main()"]
    with theirs:
        os.posix_spawn(
            command[0], command, env, file_actions=[(os.POSIX_SPAWN_DUP2, theirs.fileno(), 0)]
        )
    return ours


def _main():
    """The first server. It ends when the other end of its socket is closed, as all do."""
    global _server
    del sys.path[:2]  # the working folder and this file's
    gc.disable()
    path = list(sys.path)
    for name in LIBRARIES.split():
        importlib.import_module(name)
    sys.path[:] = path  # PyTorch 2.9 adds a temporary folder
    sys.modules["setproctitle"].getproctitle()  # it finds the title's place by the first environ
    if sys.dont_write_bytecode:
        _compile_the_project()
    gc.freeze()
    gc.enable()

    channel = socket.socket(fileno=os.dup(0))
    while True:
        launch = _serve(channel)
        _server, channel = socket.socketpair(type=socket.SOCK_SEQPACKET)
        if os.fork():  # a process can adopt only from a server that descends from it
            channel.close()
            _imitate_start(launch)
            _exit(_run(launch))
        _server.close()
        for fd in set(launch.fds) - {0, 1, 2}:
            os.close(fd)


def _compile_the_project():
    """With no __pycache__, each process would."""
    root = Path(__file__).parent.parent
    compiled = functools.cache(lambda source, path: compile(source, path, "exec"))
    importlib.machinery.SourceFileLoader.source_to_code = lambda _, *file, **__: compiled(*file[:2])
    for path in [*root.glob("*.py"), *root.glob("lrpilot/**/*.py")]:
        compiled(path.read_bytes(), str(path))


def _serve(channel):
    """Returns only in a launched process, once that has its parent, session and descriptors."""
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    with Path(os.devnull).open("r+") as nothing:
        for fd in range(3):
            os.dup2(nothing.fileno(), fd)
    while True:
        message, fds, *_ = socket.recv_fds(channel, 2**20, 250)
        if not message:
            os._exit(0)
        if not (go_between := os.fork()):
            break
        os.waitpid(go_between, 0)
        for fd in fds:
            os.close(fd)

    launch, go_between = pickle.loads(message), os.getpid()
    if os.fork():
        os._exit(0)
    while os.getppid() == go_between:
        time.sleep(0.001)
    if launch.new_session:
        os.setsid()
    with channel:
        channel.send(b"%d" % os.getpid())
    aside = [fcntl.fcntl(fd, fcntl.F_DUPFD, max(launch.fds) + 1) for fd in fds]
    for fd in fds:
        os.close(fd)
    for fd, number in zip(aside, launch.fds, strict=True):
        os.dup2(fd, number)
        os.close(fd)
    return launch


def _imitate_start(launch):
    """What the interpreter and the libraries do as they start."""
    os.chdir(launch.cwd)
    os.environ.clear()
    os.environ.update(launch.env)
    multiprocessing.process.ORIGINAL_DIR, tempfile.tempdir = launch.cwd, None
    sys.orig_argv = [sys.executable, *launch.arguments]
    sys.modules["setproctitle"].setproctitle(" ".join(sys.orig_argv))
    sys.modules["numpy"].random.seed()
    sys.modules["torch"].default_generator.seed()
    by_line = launch.arguments[0] == "-u" or "PYTHONUNBUFFERED" in launch.env
    for fd, name in enumerate(("stdin", "stdout", "stderr")):
        mode, buffering = "w" if fd else "r", 1 if by_line or fd == 2 else -1
        stream = os.fdopen(fd, mode, buffering, errors=getattr(sys, name).errors, closefd=False)
        setattr(sys, name, stream)
        setattr(sys, f"__{name}__", stream)
    for number in launch.ignored:
        signal.signal(number, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_SETMASK, launch.blocked)
    install()


def _run(launch):
    """Returns the status. An error goes on to the interpreter, which reports it."""
    first, *rest = itertools.dropwhile(SWITCHES.__contains__, launch.arguments)
    folders = filter(None, launch.env.get("PYTHONPATH", "").split(os.pathsep))
    home = {"-c": "", "-m": launch.cwd}.get(first, str(Path(first).resolve().parent))
    sys.path[:] = [home, *dict.fromkeys([*(str(Path(f).absolute()) for f in folders), *sys.path])]
    sys.path_importer_cache.clear()
    sys.argv = [first, *rest[first in ("-c", "-m") :]]
    try:
        if first == "-c":
            exec(rest[0], vars(sys.modules["__main__"]))
        elif first == "-m":
            runpy.run_module(rest[0], run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(str(Path(first).absolute()), run_name="__main__")
    except SystemExit as error:
        if not isinstance(error.code, int | None):
            raise
        return error.code or 0
    return 0


def _exit(status):
    """As Python does, but for taking the libraries' modules apart, which is most of a short run."""
    threading._shutdown()
    atexit._run_exitfuncs()
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)
