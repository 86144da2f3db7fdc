"""Clipping and the updates on a CUDA GPU, against batched Adan, torch's optimizers, and the copy bandwidth."""

import gc
import math
import sys

import torch

import surestep
from benchmarks.timing import duration, print_table, race
from surestep.kernels import rules


def gpt_shapes(width, layers, context):
    linears = [(3 * width, width), (width, width), (4 * width, width), (width, 4 * width)]
    block = [shape for rows, columns in linears for shape in ((rows, columns), (rows,))] + [(width,)] * 4
    return [(50257, width), (context, width), *block * layers, (width,), (width,)]


SHAPES = {"124M": gpt_shapes(768, 12, 1024), "1.3B": gpt_shapes(2048, 24, 2048)}
SPEED_TARGET, BANDWIDTH_TARGET = 3.5, 0.85

# float32: the norm reads 1 float, the update reads 6 and writes 5. 16-bit weights add a master and come to the same.
_BYTES_MOVED = 48
# Weights, gradients, four moments and batched Adan's temporary.
_BYTES_HELD = 28
_COPY_BYTES = 2**29
# Calls are queued as in training, where the host runs ahead. Only the last of these is waited for.
_CALLS = 10


class BatchedAdan:
    """Adan in `foreach` operations, as many as timm's takes. timm itself may not be installed beside a GPU."""

    def __init__(self, params, states, lr=1e-3, betas=(0.98, 0.92, 0.99), eps=1e-8, weight_decay=0.01):
        self.params, self.options, self.count = params, (lr, *betas, eps, weight_decay), int(states[0]["step"])
        self.moments = [[state[key] for state in states] for key in rules.ADAN.moments]

    @torch.no_grad()
    def step(self):
        lr, beta1, beta2, beta3, eps, weight_decay = self.options
        means, mean_diffs, mean_squares, scratch = self.moments
        grads, self.count = [param.grad for param in self.params], self.count + 1
        torch._foreach_add_(scratch, grads)  # From −(previous gradient) to the difference.
        torch._foreach_lerp_(means, grads, 1 - beta1)
        torch._foreach_mul_(mean_diffs, beta2)
        torch._foreach_add_(mean_diffs, scratch, alpha=1 - beta2)
        torch._foreach_mul_(scratch, beta2)
        torch._foreach_add_(scratch, grads)
        torch._foreach_mul_(mean_squares, beta3)
        torch._foreach_addcmul_(mean_squares, scratch, scratch, 1 - beta3)
        roots = torch._foreach_sqrt(mean_squares)
        torch._foreach_div_(roots, math.sqrt(1 - beta3**self.count))
        torch._foreach_add_(roots, eps)
        torch._foreach_addcdiv_(self.params, means, roots, -lr / (1 - beta1**self.count))
        torch._foreach_addcdiv_(self.params, mean_diffs, roots, -lr * beta2 / (1 - beta2**self.count))
        torch._foreach_div_(self.params, 1 + lr * weight_decay)
        torch._foreach_copy_(scratch, grads)
        torch._foreach_neg_(scratch)


def after_clipping(optimizer, params):
    return lambda: (torch.nn.utils.clip_grad_norm_(params, 1.0), optimizer.step())


def peers(params, states):
    """Both work on surestep's state tensors, so that all three fit on one GPU and can take turns."""
    adan, adamw = BatchedAdan(params, states), torch.optim.AdamW(params, fused=True)
    for param, state in zip(params, states, strict=True):
        adamw.state[param] = {key: state[key] for key in ("exp_avg", "exp_avg_sq")} | {"step": param.new_ones(())}
    return {"adan": after_clipping(adan, params), "adamw": after_clipping(adamw, params)}


def with_gradients(shapes, dtype, device):
    params = [torch.nn.Parameter(torch.randn(shape, dtype=dtype, device=device)) for shape in shapes]
    for param in params:
        param.grad = torch.randn_like(param)
    return params


def race_queued(contenders):
    """Return seconds per call."""

    def queued(call):
        return lambda: ([call() for _ in range(_CALLS)], torch.cuda.synchronize())

    times = race({name: queued(call) for name, call in contenders.items()})
    return {name: seconds / _CALLS for name, seconds in times.items()}


def measure(shapes, dtype, device):
    params = with_gradients(shapes, dtype, device)
    optimizer = surestep.Adan(params, weight_decay=0.01, max_grad_norm=1.0, fused=True)
    optimizer.step()
    source, target = torch.randn(2, _COPY_BYTES // 4, device=device)
    contenders = {"ours": optimizer.step, "copy": lambda: target.copy_(source)}
    if dtype == torch.float32:  # With 16-bit weights the peers keep 16-bit state, which is another job.
        contenders |= peers(params, [optimizer.state[param] for param in params])
    times = race_queued(contenders)
    if not all(param.isfinite().all() for param in params):
        raise RuntimeError("The weights are no longer finite, so these times mean nothing.")
    return times


def against(value, target, style):
    return f"{style.format(value)} (target {style.format(target)}: {'met' if value >= target else 'MISSED'})"


def row(name, dtype, device):
    size, label = sum(map(math.prod, SHAPES[name])), f"{name}, {str(dtype).removeprefix('torch.')}"
    gc.collect()
    torch.cuda.empty_cache()
    needed, (free, _) = 1.03 * _BYTES_HELD * size + 2 * _COPY_BYTES, torch.cuda.mem_get_info()
    if needed > free:
        return label, f"not measured: needs {needed / 2**30:.0f} GiB, and {free / 2**30:.0f} are free", *[""] * 4
    times = measure(SHAPES[name], dtype, device)
    bandwidth = 2 * _COPY_BYTES / times["copy"]
    return (
        label,
        duration(times["ours"]),
        against(times["adan"] / times["ours"], SPEED_TARGET, "{:.1f}×") if "adan" in times else "",
        f"{times['adamw'] / times['ours']:.2f}×" if "adamw" in times else "",
        f"{bandwidth / 1e9:.0f} GB/s",
        against(_BYTES_MOVED * size / times["ours"] / bandwidth, BANDWIDTH_TARGET, "{:.0%}"),
    )


def rows_against_torch(device):
    """On the smaller model, with torch's clipping before torch's optimizer."""
    shapes = next(iter(SHAPES.values()))
    matrices = [shape for shape in shapes if len(shape) == 2 and shape not in shapes[:2]]
    fused, original = {"fused": True}, {"adjust_lr_fn": "original"}
    for label, name, sizes, dtype, ours, theirs, target in (
        ("AdamW, float32", "AdamW", shapes, torch.float32, fused, fused, 1.2),
        ("AdamW with 8 bits, bfloat16", "AdamW", shapes, torch.bfloat16, fused | {"state_bits": 8}, fused, 1.0),
        ("Muon, the blocks' matrices", "Muon", matrices, torch.float32, original, original, 1.3),
    ):
        params = with_gradients(sizes, dtype, device)
        own, peer = (
            getattr(surestep, name)(params, max_grad_norm=1.0, **ours),
            getattr(torch.optim, name)(params, **theirs),
        )
        times = race_queued({"ours": own.step, "torch": after_clipping(peer, params)})
        yield label, duration(times["ours"]), against(times["torch"] / times["ours"], target, "{:.2f}×")
    # torch has no SOAP. The queued calls are one whole refresh cycle.
    params = with_gradients(matrices, torch.float32, device)
    soap = surestep.SOAP(params, precondition_frequency=_CALLS, max_grad_norm=1.0)
    times = race_queued({"ours": soap.step, "torch": after_clipping(torch.optim.Muon(params), params)})
    yield "SOAP, the blocks' matrices", duration(times["ours"]), f"{times['torch'] / times['ours']:.2f}× (its Muon)"


def main(device="cuda") -> None:
    if not torch.cuda.is_available():
        sys.exit("This benchmark needs a CUDA GPU.")
    torch.manual_seed(0)
    header = ["Parameters", "surestep", "Against batched Adan", "Against fused AdamW", "Copy", "Share of it"]
    rows = (row(name, dtype, device) for name in SHAPES for dtype in (torch.float32, torch.bfloat16))
    print_table(f"Clip + Adan on {torch.cuda.get_device_name()}, torch {torch.__version__}", header, rows)
    print_table("Clip + update", ["Optimizer", "surestep", "Against torch's"], rows_against_torch(device))


if __name__ == "__main__":
    main()
