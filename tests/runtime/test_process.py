import ctypes
import logging
import os
import platform

import pytest
from helpers.support import SAMPLE, run_python

from rubato_sdk.runtime import process


def test_library_calls_leave_the_process_unchanged(tokenizer, detokenizer, monkeypatch):
    def get_logger_levels():
        loggers = logging.root.manager.loggerDict.values()
        return {logger.name: logger.level for logger in loggers if getattr(logger, "level", 0)}

    def fail_test(*_):
        pytest.fail("a C library was reconfigured")

    monkeypatch.setattr(process, "ctypes", type("ctypes", (), {"CDLL": fail_test}))
    levels = get_logger_levels()
    detokenizer.pool(2).close()
    assert len(detokenizer.decode(tokenizer.encode(SAMPLE))) > 0
    assert get_logger_levels().items() >= levels.items()


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")
def test_configure_process_sets_allocator_thresholds(monkeypatch):
    calls = []
    libc = type("libc", (), {"mallopt": lambda *arguments: calls.append(arguments)})
    monkeypatch.setattr(ctypes, "CDLL", lambda name: libc)
    process.configure_process()
    assert dict(calls) == {-1: 256 << 20, -2: 64 << 20, -3: 32 << 20}  # see malloc.h


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs GNU OpenMP")
def test_idle_openmp_threads_exit_and_restart_on_demand():
    code = """
import os, psutil, signal, time, torch
from rubato_sdk import configure_process
torch.set_num_threads(3)
x = torch.ones(1000, 1000)
count_threads = psutil.Process().num_threads
x + x
if not os.fork():  # the child must not wait for its parent's threads
    signal.alarm(20)
    configure_process()
    os._exit(0)
assert os.wait()[1] == 0
x + x
before = count_threads()
configure_process()
for _ in range(2000):
    time.sleep(0.01 * (count_threads() > before - 2))
print(before - count_threads(), (x + x).sum().item(), before - count_threads())
"""
    assert run_python(code) == "2 2000000.0 0\n"


def test_hub_timeouts_are_limited_to_what_a_selector_accepts(monkeypatch):
    monkeypatch.setenv("HF_HUB_ETAG_TIMEOUT", "1500000000")
    monkeypatch.setenv("HF_HUB_DOWNLOAD_TIMEOUT", "300")
    process.configure_hub_client()
    assert 1e6 < int(os.environ["HF_HUB_ETAG_TIMEOUT"]) < 2**31 / 1000
    assert os.environ["HF_HUB_DOWNLOAD_TIMEOUT"] == "300"
