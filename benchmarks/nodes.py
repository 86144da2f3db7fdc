"""Two `torchrun` nodes on this machine, one of which is killed and comes back. The run must end with the same bits."""

import contextlib
import hashlib
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import surestep
from benchmarks.timing import print_table

LAYOUTS = ("DDP", "FSDP2", "pipeline")
STEPS, SAVE_EVERY, KILLED_AT = 40, 5, 23
DEADLINE = 300


def build(layout: str):
    """Dropout, shuffling and a schedule make every bit depend on what a checkpoint restores."""
    torch.manual_seed(0)
    data = TensorDataset(x := torch.randn(128, 8), x.sin().sum(1, keepdim=True))
    model = nn.Sequential(nn.Linear(8, 32), nn.Dropout(0.1), nn.Tanh(), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 1))
    if layout == "pipeline":
        model = surestep.split_sequential(model, dist.get_world_size())[dist.get_rank()]
    else:
        model = nn.parallel.DistributedDataParallel(model) if layout == "DDP" else fully_shard(model)
    optimizer = surestep.AdamW(model.parameters(), 0.01)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.97)
    options = {"scheduler": scheduler, "micro_batches": 2, "max_grad_norm": 1.0}
    if layout == "pipeline":
        step = surestep.PipelineStep(model, optimizer, nn.functional.mse_loss, **options)
        return step, DataLoader(data, 16, sampler=DistributedSampler(data, 1, 0)), lambda x, y: step(x, target=y)
    step = surestep.TrainStep(model, optimizer, lambda m, x, y: nn.functional.mse_loss(m(x), y), **options)
    return step, DataLoader(data, 8, sampler=DistributedSampler(data)), step


def work(layout: str, folder: Path) -> None:
    """Each worker leaves the steps at which it began, and a digest of its last weights."""
    dist.init_process_group("gloo")
    (step, loader, train), rank, has_begun = build(layout), dist.get_rank(), False
    for batch in surestep.Run(step, loader, folder / "run", steps=STEPS, save_every=SAVE_EVERY, progress=False):
        if not has_begun and rank == 0:
            with (folder / "began").open("a") as file:
                print(step.steps, file=file)
        has_begun = True
        if step.steps == KILLED_AT and os.environ["NODE"] == "doomed":
            (folder / "worker.partial").write_text(str(os.getpid()))
            (folder / "worker.partial").rename(folder / "worker")
            time.sleep(DEADLINE)
        train(*batch)
    digest = hashlib.sha256()
    for tensor in step.state_dict()["model"].values():
        digest.update((tensor.to_local() if layout == "FSDP2" else tensor).numpy().tobytes())
    (folder / f"digest-{rank}").write_text(digest.hexdigest())
    dist.barrier()
    dist.destroy_process_group()


def start_node(name: str, layout: str, folder: Path, port: int, stack: contextlib.ExitStack) -> subprocess.Popen:
    # The heartbeats are quicker than torchrun's own, so that a lost node is given up in seconds.
    settings = f"is_host={int(name == 'first')},keep_alive_interval=1,keep_alive_max_attempt=5"
    command = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=1", "--max-restarts=3"]
    command += ["--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{port}", "--rdzv-id=run", f"--rdzv-conf={settings}"]
    command += ["--local-addr=127.0.0.1", "-m", "benchmarks.nodes", layout, str(folder)]
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    environment = os.environ | {"NODE": name, "GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1"}
    environment["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"  # Else a new node never learns where the store is.
    output = stack.enter_context((folder / f"{name}.txt").open("w"))
    node = stack.enter_context(subprocess.Popen(command, env=environment, stdout=output, stderr=subprocess.STDOUT))
    stack.callback(node.terminate)
    return node


def launch(layout: str, folder: Path, *, kill: bool) -> tuple[list[str], list[str]]:
    """Return the steps at which the job began, and its ranks' digests."""
    folder.mkdir()
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with contextlib.ExitStack() as stack:
        nodes = [start_node(name, layout, folder, port, stack) for name in ("first", "doomed" if kill else "second")]
        deadline = time.monotonic() + DEADLINE
        while kill and not (folder / "worker").exists() and nodes[1].poll() is None and time.monotonic() < deadline:
            time.sleep(0.1)
        if kill and (folder / "worker").exists():
            nodes[1].kill()
            os.kill(int((folder / "worker").read_text()), signal.SIGKILL)
            nodes[1] = start_node("replacement", layout, folder, port, stack)
        with contextlib.suppress(subprocess.TimeoutExpired):
            for node in nodes:
                node.wait(max(0, deadline - time.monotonic()))
        if any(node.poll() != 0 for node in nodes):
            sys.exit("A node failed.\n" + "\n".join(path.read_text()[-3000:] for path in folder.glob("*.txt")))
    return (folder / "began").read_text().split(), [(folder / f"digest-{rank}").read_text() for rank in range(2)]


def outcome(layout: str) -> list[str]:
    with tempfile.TemporaryDirectory() as folder:
        _, expected = launch(layout, Path(folder, "whole"), kill=False)
        began, found = launch(layout, Path(folder, "killed"), kill=True)
    if found != expected or len(began) < 2:
        sys.exit(f"{layout} began at the steps {began}, and ended with the weights {found} for {expected}.")
    return [layout, str(KILLED_AT), ", ".join(began[1:]), "The same bits"]


def main() -> None:
    header = ["Layout", "Node killed after step", "Resumed after step", f"Weights after step {STEPS}"]
    print_table("Two torchrun nodes", header, map(outcome, LAYOUTS))


if __name__ == "__main__":
    work(sys.argv[1], Path(sys.argv[2]))
