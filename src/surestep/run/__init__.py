"""`Run`: the epoch loop, with resuming, saving, stopping and progress."""
