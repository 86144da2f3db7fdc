"""Train the demo's transformer in float16, cut into a stage per rank.

torchrun --nproc-per-node=2 examples/pipeline_lm.py
"""

import argparse
import os

import torch
import torch.distributed as dist

import surestep
from surestep.cli.byte_model import as_tokens, byte_transformer, language_reference, next_byte_loss, sample


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--rows", type=int, default=8, help="windows of text per step")
    parser.add_argument("--checkpoint", help="a folder to resume from, if it exists, and to save to")
    options = parser.parse_args()
    if "RANK" not in os.environ:
        parser.error("start this with: torchrun --nproc-per-node=2 examples/pipeline_lm.py")

    on_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if on_gpus else torch.device("cpu")
    if on_gpus:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if on_gpus else "gloo")

    torch.manual_seed(0)
    stage = surestep.split_sequential(byte_transformer(), dist.get_world_size())[dist.get_rank()].to(device)
    optimizer = surestep.Adan(stage.parameters(), lr=5e-3)
    step = surestep.PipelineStep(stage, optimizer, next_byte_loss, precision="fp16", micro_batches=4)
    if options.checkpoint and os.path.exists(options.checkpoint):
        step.load(options.checkpoint)

    tokens, reports = as_tokens(language_reference()), []
    for number in range(step.steps, options.steps):
        inputs, targets = sample(tokens, options.rows, torch.Generator().manual_seed(number))
        reports.append(step(inputs, target=targets))
        if dist.get_rank() == 0 and step.steps % 5 == 0:
            print(f"step {step.steps}/{options.steps}: {reports[-1]}", flush=True)
    step.check()
    if options.checkpoint:
        step.save(options.checkpoint)
    if dist.get_rank() == 0 and reports:
        print(f"Loss: {reports[0].loss:.3f} -> {reports[-1].loss:.3f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
