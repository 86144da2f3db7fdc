"""The guarded step over `torch.distributed.pipelining`."""
