"""Four simulated CUDA devices in host memory, for torch's CPU build. `docs/gpu.md` says what they show."""

is_installed = False


def install():
    """Give this process the devices. Call it before the first `import torch`."""
    global is_installed
    from tests.simulator import native

    native.library.install_device()
    native.library.install_operators()

    from tests.simulator import runtime

    runtime.install()
    is_installed = True
