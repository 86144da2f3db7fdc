"""Python runs this first in each process that has its folder on PYTHONPATH."""

import gc

gc.set_threshold(50_000)  # By default, a fifth of the time for importing torch goes into searching its objects.
