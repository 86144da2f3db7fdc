"""One rank of a launch, with a simulated GPU of its own as the default device."""

import contextlib

from tests import simulator

if __name__ == "__main__":
    simulator.install()

    import torch

    from tests.simulator import kernels, nccl, watch
    from tests.support import launch

    @contextlib.contextmanager
    def on_own_gpu(rank):
        torch.cuda.set_device(rank)
        with watch.only_device(rank), kernels.in_use(), torch.device("cuda", rank):
            yield

    nccl.install()
    launch.main(backend=None, around_each=on_own_gpu)  # torch chooses NCCL, and `get_backend` does not say so.
