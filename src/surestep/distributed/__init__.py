"""Every collective, and how DDP, FSDP2 and pipelines lay a model out over the ranks."""
