"""How a model is spread over ranks: on one process, under DDP, under FSDP2, or as a pipeline."""
