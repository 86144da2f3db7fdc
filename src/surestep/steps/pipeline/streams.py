"""Random streams of a rank's own, for its stages.

All ranks start from one seed, to build the same model and shuffle alike. Drawing from that, the stages would repeat
each other's dropout masks, and move the ranks' streams apart wherever they draw different amounts.
"""

import contextlib
import hashlib
import random
import sys
from collections.abc import Iterable, Iterator
from typing import TypeVar

import torch

from surestep.distributed.stages import Topology
from surestep.runtime.random_state import RandomState

_Item = TypeVar("_Item")


class StageStreams:
    """Seeds the global random streams differently on each rank while its stages run.

    It keeps no state: the global stream and the step's number give the seed, so a replay or a resume repeats it.
    """

    def __init__(self, topology: Topology, data_ranks: int) -> None:
        self._place = [topology.pipeline.rank]
        # Tensor-parallel ranks compute one batch together, so they need the same masks. They come last in a mesh.
        with_own_data = min(topology.pipeline.gather(data_ranks))
        for ranks in topology.copies:
            if with_own_data > 1:
                self._place.append(ranks.rank)
                with_own_data //= ranks.size

    @contextlib.contextmanager
    def in_place(self, step: int, device: torch.device) -> Iterator[None]:
        """Reseed the global streams for this step, and restore them afterwards."""
        users = RandomState.capture(device)
        try:
            self._seed(step, device)
            yield
        finally:
            users.restore(device)

    def for_each(self, batches: Iterable[_Item], device: torch.device) -> Iterator[_Item]:
        """Yield each batch with the streams reseeded, but draw it from the user's own streams.

        After an error, the caller restores them.
        """
        for number, batch in enumerate(batches):
            users = RandomState.capture(device)
            self._seed(-1 - number, device)
            yield batch
            users.restore(device)

    def _seed(self, number: int, device: torch.device) -> None:
        drawn = int(torch.randint(2**62, (), device="cpu"))
        digest = hashlib.blake2b(repr((drawn, number, self._place)).encode(), digest_size=16).digest()
        seed = int.from_bytes(digest[:8], "little")
        torch.default_generator.manual_seed(seed)
        if device.type not in ("cpu", "meta"):
            state = torch.Generator(device).manual_seed(seed).get_state()
            torch.get_device_module(device).set_rng_state(state, device)
        # All three use the same algorithm, so one seed would give them related numbers.
        random.seed(int.from_bytes(digest[8:12], "little"))
        if (numpy := sys.modules.get("numpy.random")) is not None:
            numpy.seed(int.from_bytes(digest[12:], "little"))
