"""Compiles the simulated GPU for the torch at hand, once. It does not import torch, which must be loaded later."""

import functools
import hashlib
import importlib.metadata
import importlib.util
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent
CACHE = HERE.parents[1] / "build" / "simulator"


def torch_folder():
    return Path(importlib.util.find_spec("torch").origin).parent


def compiler():
    return shlex.split(os.environ.get("CXX") or "c++")


@functools.cache
def why_unavailable():
    """Return why the simulated GPU cannot run here, or None."""
    if sys.platform != "linux":
        return "the simulated GPU needs Linux"
    if any((torch_folder() / "lib" / f"libtorch_{kind}.so").exists() for kind in ("cuda", "hip", "xpu")):
        return "the simulated GPU needs a CPU build of torch, and this one is built for GPUs"
    if not shutil.which(compiler()[0]):
        return f"the simulated GPU needs a C++ compiler, and there is no `{compiler()[0]}`: install g++, or set CXX"
    return None


def library():
    """Return the path of the compiled library."""
    import fcntl

    torch = torch_folder()
    sources = sorted(HERE.glob("*.cpp"))
    command = [*compiler(), "-std=c++20", "-O1", "-w", "-shared", "-fPIC", f"-I{torch}/include"]
    command += [*(path.name for path in sources), f"-L{torch}/lib", "-lc10", "-ltorch_cpu", f"-Wl,-rpath,{torch}/lib"]
    texts = [path.read_text() for path in (*sources, *sorted(HERE.glob("*.h")))]
    key = hashlib.sha256(repr((command, texts, importlib.metadata.version("torch"))).encode()).hexdigest()
    path = CACHE / f"{key[:16]}.so"
    CACHE.mkdir(parents=True, exist_ok=True)
    with (CACHE / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # Ranks and workers start together.
        if not path.exists():
            subprocess.run([*command, "-o", str(path.with_suffix(".part"))], cwd=HERE, check=True)
            path.with_suffix(".part").replace(path)
    return path


if __name__ == "__main__":
    reason = why_unavailable()
    print(f"Its tests will be skipped: {reason}." if reason else f"The simulated GPU is {library()}")
