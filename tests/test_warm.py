"""A warm launch must be one that the other tests cannot tell from a cold one."""

import contextlib
import signal
import subprocess
import sys

import pytest
import warm
from support import python

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="elsewhere every launch is cold")

PROGRAM = """
import atexit, multiprocessing, os, signal, sys

def child(parent):
    print(os.getppid() == parent, signal.pthread_sigmask(signal.SIG_BLOCK, []), flush=True)
    sys.exit(5)

if __name__ == "__main__":
    atexit.register(print, "at exit", file=sys.stderr)
    print(sys.argv, sys.path, os.getcwd(), os.environ["WORD"], os.getppid(), os.getpgrp())
    print("lrpilot" in sys.modules, signal.getsignal(signal.SIGINT))
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
    process = multiprocessing.get_context("spawn").Process(target=child, args=(os.getpid(),))
    process.start()
    process.join()
    sys.exit(process.exitcode)
"""


@pytest.mark.parametrize("way", ["{}/program.py", "-m program"])
def test_a_program_sees_and_does_the_same(way, tmp_path, monkeypatch):
    (tmp_path / "program.py").write_text(PROGRAM)
    monkeypatch.setenv("WORD", way)
    results = []
    for manner in (contextlib.nullcontext, warm.cold):
        with manner():
            results.append(vars(python(*way.format(tmp_path).split(), "--flag", cwd=tmp_path)))
    assert results[0] == results[1]
    assert results[0]["returncode"] == 5


def test_only_a_warm_launch_finds_the_libraries_imported():
    code = "import sys; print('torch' in sys.modules)"
    assert python("-c", code).stdout == "True\n"
    with warm.cold():
        assert python("-c", code).stdout == "False\n"


def test_what_a_warm_process_starts_is_warm():
    check = "import sys; sys.exit(7 * ('torch' in sys.modules))"
    code = f"""if True:
        import multiprocessing
        for method in ("spawn", "forkserver"):
            process = multiprocessing.get_context(method).Process(target=exec, args=({check!r},))
            process.start()
            process.join()
            print(process.exitcode)"""
    assert python("-c", code).stdout.split() == ["7", "7"]


def test_an_error_is_reported():
    result = python("-c", "1 / 0")
    assert (result.returncode, result.stderr.split()[-1]) == (1, "zero")


def test_each_launch_has_random_numbers_of_its_own():
    code = "import numpy, torch; print(numpy.random.rand(), torch.rand(1).item())"
    assert len({*python("-c", code).stdout.split(), *python("-c", code).stdout.split()}) == 4


def test_a_signal_ends_it():
    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as process:
        process.terminate()
        assert process.wait(60) == -signal.SIGTERM
