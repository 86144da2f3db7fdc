"""Runs scenarios on real ranks over gloo on the loopback interface. A launch is slow, so it runs many."""

import contextlib
import datetime
import gc
import importlib
import json
import os
import re
import signal
import subprocess
import sys
import time
import traceback
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import surestep
from surestep.distributed.ranks import _apart
from tests.support.tensors import with_grad

ROOT = Path(__file__).parents[2]


def environment(**variables):
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    path = os.pathsep.join(map(str, (ROOT / "src", ROOT, ROOT / "tests" / "support" / "startup")))
    return os.environ | {"PYTHONPATH": path, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": loopback, **variables}


def start(scenarios, size, folder, module=__name__, forked=True):
    """Run scenarios, each `(module, function, arguments)`. Return the ranks' exit codes and output.

    Ranks that are `forked` share the cost of one process's imports. They also share its hashes and addresses, so a
    set has the same order on all of them, which in a real job it has not.
    """
    store = folder / f"store-{os.urandom(4).hex()}"
    logs = [_log(folder, rank, size) for rank in range(size)]
    for log in logs:
        log.write_text("")
    parents = []
    for ranks in [list(range(size))] if forked else [[rank] for rank in range(size)]:
        command = [sys.executable, "-m", module, json.dumps([ranks, size, str(store), str(folder), scenarios])]
        with logs[ranks[0]].open("a") as errors:
            options = {"stdout": subprocess.PIPE, "stderr": errors, "start_new_session": True}
            parents.append(subprocess.Popen(command, env=environment(), **options))
    try:
        with contextlib.suppress(subprocess.TimeoutExpired):  # A rank that hangs has no exit code.
            for parent in parents:
                parent.wait(800)
    finally:
        for parent in parents:
            if parent.poll() is None:
                os.killpg(parent.pid, signal.SIGKILL)
    codes = [int(code) for parent in parents for code in re.findall(rb"EXIT CODE (\S+)", parent.communicate()[0])]
    return codes, [log.read_text() for log in logs]


def _log(folder, rank, size):
    return Path(folder, f"output-{rank}-of-{size}")


class Launch:
    """Reports each scenario as its own test. A failure leaves the ranks out of step, so the rest start afresh."""

    def __init__(self, size, scenarios, folder, module=__name__, forked=True):
        self.module = module
        self.forked = forked
        self.size, self.waiting, self.folder, self.results = size, list(scenarios), folder, {}

    def check(self, scenario):
        while scenario not in self.results:
            codes, outputs = start(self.waiting, self.size, self.folder, self.module, self.forked)
            passed = min(output.count("SCENARIO PASSED") for output in outputs)
            self.results |= dict.fromkeys(self.waiting[:passed])
            if passed < len(self.waiting):
                tails = (
                    output.split("SCENARIO PASSED\n")[min(passed, output.count("SCENARIO PASSED"))]
                    for output in outputs
                )
                self.results[self.waiting[passed]] = f"exit codes {codes}\n" + "\n--- next rank ---\n".join(tails)
            del self.waiting[: passed + 1]
        if self.results[scenario] is not None:
            pytest.fail(self.results[scenario], pytrace=False)


def _run_rank(backend, around_each, rank, size, store, folder, scenarios):
    with _log(folder, rank, size).open("a") as log:
        os.dup2(log.fileno(), sys.stdout.fileno())
        os.dup2(log.fileno(), sys.stderr.fileno())
    timeout = datetime.timedelta(seconds=60)
    dist.init_process_group(backend, init_method=f"file://{store}", rank=rank, world_size=size, timeout=timeout)
    os.chdir(folder)
    for module, function, arguments in scenarios:
        torch.manual_seed(0)
        began = time.process_time()
        with around_each(rank):
            getattr(sys.modules[module], function)(*arguments)
        dist.barrier()
        _drop_groups(size)
        print(f"{time.process_time() - began:.2f} s for {function}{arguments}\nSCENARIO PASSED", flush=True)
    dist.barrier()


def _drop_groups(size):
    """End the groups that surestep has made for a scenario. Each has a thread that wakes every 10 ms."""
    if made := {group for group in _apart if group.size() == size}:  # torch may use a smaller one's name again.
        _apart.difference_update(made)
        while made:
            dist.destroy_process_group(made.pop())
        gc.collect()


def _fork(function, *arguments):
    if child := os.fork():
        return child
    try:
        function(*arguments)
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)  # Quicker than Python's own shutdown, which has a test to itself.


def _load(modules):
    """Do what each rank would repeat. None of it starts a thread, which a fork would lose."""
    gc.disable()
    for module in ("torch._dynamo", *modules):
        importlib.import_module(module)
    surestep.clip_grad_norm_(with_grad([1.0]), 1.0)  # Numba sets itself up.
    gc.freeze()
    gc.enable()


def main(backend="gloo", around_each=contextlib.nullcontext):
    ranks, size, store, folder, scenarios = json.loads(sys.argv[1])
    _load(module for module, _, _ in scenarios)
    if sys.platform == "linux":  # gloo's thread spins on a lock if it may take the core from the thread that holds it.
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    children = [_fork(_run_rank, backend, around_each, rank, size, store, folder, scenarios) for rank in ranks]
    for child in children:
        print("EXIT CODE", os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
    os._exit(0)


if __name__ == "__main__":
    main()
