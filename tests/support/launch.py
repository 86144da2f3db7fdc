"""Runs scenarios on real ranks over gloo on the loopback interface. A launch is slow, so it runs many."""

import contextlib
import datetime
import gc
import importlib
import json
import os
import subprocess
import sys
import time
import traceback
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

ROOT = Path(__file__).parents[2]


def environment(**variables):
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    path = os.pathsep.join(map(str, (ROOT / "src", ROOT)))
    return os.environ | {"PYTHONPATH": path, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": loopback, **variables}


def start(scenarios, size, folder, module=__name__):
    """Run scenarios, each `(module, function, arguments)`. Return the ranks' exit codes and output."""
    store, logs = folder / f"store-{os.urandom(4).hex()}", [folder / f"output-{rank}" for rank in range(size)]
    processes = []
    for rank, log in enumerate(logs):
        with log.open("w") as output:
            command = [sys.executable, "-m", module, json.dumps([rank, size, str(store), str(folder), scenarios])]
            processes.append(subprocess.Popen(command, env=environment(), stdout=output, stderr=subprocess.STDOUT))
    try:
        with contextlib.suppress(subprocess.TimeoutExpired):  # A rank that hangs has the exit code None.
            for process in processes:
                process.wait(800)
        return [process.poll() for process in processes], [log.read_text() for log in logs]
    finally:
        for process in processes:
            process.kill()


class Launch:
    """Reports each scenario as its own test. A failure leaves the ranks out of step, so the rest start afresh."""

    def __init__(self, size, scenarios, folder, module=__name__):
        self.module = module
        self.size, self.waiting, self.folder, self.results = size, list(scenarios), folder, {}

    def check(self, scenario):
        while scenario not in self.results:
            codes, outputs = start(self.waiting, self.size, self.folder, self.module)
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
    timeout = datetime.timedelta(seconds=60)
    dist.init_process_group(backend, init_method=f"file://{store}", rank=rank, world_size=size, timeout=timeout)
    os.chdir(folder)
    gc.set_threshold(50_000)  # Python's default spends seconds on torch's own objects while it imports.
    for module, function, arguments in scenarios:
        torch.manual_seed(0)
        began = time.monotonic()
        scenario = getattr(importlib.import_module(module), function)
        with around_each(rank):
            scenario(*arguments)
        dist.barrier()
        print(f"{time.monotonic() - began:.1f} s for {function}{arguments}\nSCENARIO PASSED", flush=True)
    dist.barrier()


def main(backend="gloo", around_each=contextlib.nullcontext):
    try:
        _run_rank(backend, around_each, *json.loads(sys.argv[1]))
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)  # Quicker than Python's own shutdown, which has a test to itself.


if __name__ == "__main__":
    main()
