"""Adan's two kernels. They follow the reference backend's order of operations.

Many programs update one tensor, so none of them may advance its step count: `start` does, in a launch of its own.
"""

import triton
import triton.language as tl

from surestep.kernels.triton_gpu.launch import Kernel
from surestep.kernels.triton_gpu.memory import locate, read, rounded, scalar, write
from surestep.kernels.triton_gpu.norm import read_verdict

# Per parameter: the mean's rate, the difference's rate, the root's correction, the decay, and the step count.
NUMBERS = tl.constexpr(5)


@triton.jit
def _bias_correction(count: tl.tensor, log_beta: tl.tensor) -> tl.tensor:
    """Return 1 − βᵗ, to full precision for β near 1 too (Kahan's expm1: the interpreter has no libdevice)."""
    exponent = count * tl.full((), log_beta, tl.float64)
    power = tl.exp(exponent)
    near_one = tl.where(power == 1, -exponent, (1 - power) * exponent / tl.log(power))
    return tl.where(exponent > -1, near_one, 1 - power)


@Kernel
def start(
    state: tl.int64,
    columns: tl.int64,
    tensors: tl.int64,
    verdict: tl.int64,
    out: tl.int64,
    lr: tl.float64,
    lr_address: tl.int64,
    lr_width: tl.int64,
    beta2: tl.float64,
    log_beta1: tl.float64,
    log_beta2: tl.float64,
    log_beta3: tl.float64,
    weight_decay: tl.float64,
    no_prox: tl.int64,
    BLOCK: tl.constexpr,
) -> None:
    """Unless the verdict says skip, count the step and write each parameter's `NUMBERS`."""
    _, _, go = read_verdict(verdict, tl.float64)
    if go:
        tensor = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
        inside = tensor < tensors
        addresses = tl.load(state.to(tl.int64).to(tl.pointer_type(tl.int64)) + tensor * columns, mask=inside, other=0)
        counters = addresses.to(tl.pointer_type(tl.int64))
        steps = tl.load(counters, mask=inside, other=0) + 1
        tl.debug_barrier()
        tl.store(counters, steps, mask=inside)

        count, decay = steps.to(tl.float64), tl.full((), weight_decay, tl.float64)
        rate = scalar(lr, lr_address, lr_width)
        rate = tl.where(no_prox != 0, rate, rate / (1 + rate * decay))
        row = out.to(tl.int64).to(tl.pointer_type(tl.float64)) + tensor * NUMBERS
        tl.store(row, rate / _bias_correction(count, log_beta1), mask=inside)
        tl.store(row + 1, rate * tl.full((), beta2, tl.float64) / _bias_correction(count, log_beta2), mask=inside)
        tl.store(row + 2, 1 / tl.sqrt(_bias_correction(count, log_beta3)), mask=inside)
        tl.store(row + 3, rate * decay, mask=inside)
        tl.store(row + 4, count, mask=inside)


@triton.jit
def _update_block(
    addresses: tl.tuple,
    numbers: tl.tuple,
    at: tl.tensor,
    inside: tl.tensor,
    STORED: tl.constexpr,
    COMPUTED: tl.constexpr,
    WHOLE: tl.constexpr,
) -> None:
    weights, grads, means, mean_diffs, mean_squares, neg_grads, masters = addresses
    betas, rests, eps, limit, first, second, mean_rate, diff_rate, root_correction, decay, is_first = numbers
    stored = read(grads, at, inside, STORED, WHOLE)
    weight = read(weights, at, inside, STORED, WHOLE)
    mean = read(means, at, inside, COMPUTED, WHOLE)
    mean_diff = read(mean_diffs, at, inside, COMPUTED, WHOLE)
    mean_square = read(mean_squares, at, inside, COMPUTED, WHOLE)
    neg_previous = read(neg_grads, at, inside, COMPUTED, WHOLE)
    if STORED != COMPUTED:  # A weight that was changed from outside wins over its master.
        master = read(masters, at, inside, COMPUTED, WHOLE)
        weight = tl.where(rounded(master, STORED) == weight, master, weight)

    grad = stored * first * second
    grad = tl.where(grad > limit, limit, tl.where(grad < -limit, -limit, grad))
    grad += stored - stored  # Keeps an infinity from hiding.
    diff = tl.where(is_first, 0.0, grad + neg_previous)
    ahead = grad + betas[1] * diff
    mean = betas[0] * mean + rests[0] * grad
    mean_diff = betas[1] * mean_diff + rests[1] * diff
    mean_square = betas[2] * mean_square + rests[2] * (ahead * ahead)
    momentum = mean_rate * mean + diff_rate * mean_diff
    if tl.float64 == COMPUTED:
        change = momentum / (tl.sqrt(mean_square) * root_correction + eps)
    else:  # In float32, `/` and `tl.sqrt` are approximations.
        change = tl.div_rn(momentum, tl.sqrt_rn(mean_square) * root_correction + eps)
    weight -= tl.where(decay != 0, change + decay * weight, change)

    # The compiler may give an element's load and its store to different threads, and nothing else orders those of
    # `neg_grads`: its new value does not depend on its old one.
    tl.debug_barrier()
    write(means, at, inside, mean, COMPUTED, WHOLE)
    write(mean_diffs, at, inside, mean_diff, COMPUTED, WHOLE)
    write(mean_squares, at, inside, mean_square, COMPUTED, WHOLE)
    write(neg_grads, at, inside, grad * -1.0, COMPUTED, WHOLE)  # Triton's `-x` can be 0 − x, which has no −0.
    write(weights, at, inside, weight, STORED, WHOLE)
    if STORED != COMPUTED:
        write(masters, at, inside, weight, COMPUTED, WHOLE)


@Kernel
def update(
    spans: tl.int64,
    owners: tl.int64,
    weights: tl.int64,
    grads: tl.int64,
    state: tl.int64,
    verdict: tl.int64,
    per_step: tl.int64,
    beta1: tl.float64,
    beta2: tl.float64,
    beta3: tl.float64,
    eps: tl.float64,
    limit: tl.float64,
    STORED: tl.constexpr,
    COMPUTED: tl.constexpr,
    CHUNK: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Unless the verdict says skip, update one chunk per program."""
    first, second, go = read_verdict(verdict, COMPUTED)
    if go:
        tensor, offset, length = locate(spans.to(tl.int64), owners.to(tl.int64), tl.program_id(0), CHUNK)
        weights_at = tl.load(weights.to(tl.int64).to(tl.pointer_type(tl.int64)) + tensor)
        grads_at = tl.load(grads.to(tl.int64).to(tl.pointer_type(tl.int64)) + tensor)
        own = state.to(tl.int64).to(tl.pointer_type(tl.int64)) + tensor * (5 if STORED == COMPUTED else 6)
        means, mean_diffs = tl.load(own + 1), tl.load(own + 2)
        mean_squares, neg_grads = tl.load(own + 3), tl.load(own + 4)
        masters = weights_at if STORED == COMPUTED else tl.load(own + 5)
        addresses = (weights_at, grads_at, means, mean_diffs, mean_squares, neg_grads, masters)
        aligned = (weights_at | grads_at | means | mean_diffs | mean_squares | neg_grads | masters) % 16 == 0

        wide = (tl.full((), beta1, tl.float64), tl.full((), beta2, tl.float64), tl.full((), beta3, tl.float64))
        row = per_step.to(tl.int64).to(tl.pointer_type(tl.float64)) + tensor * NUMBERS
        numbers = (
            (wide[0].to(COMPUTED), wide[1].to(COMPUTED), wide[2].to(COMPUTED)),
            ((1 - wide[0]).to(COMPUTED), (1 - wide[1]).to(COMPUTED), (1 - wide[2]).to(COMPUTED)),
            tl.full((), eps, tl.float64).to(COMPUTED),
            tl.full((), limit, tl.float64).to(COMPUTED),
            first,
            second,
            tl.load(row).to(COMPUTED),
            tl.load(row + 1).to(COMPUTED),
            tl.load(row + 2).to(COMPUTED),
            tl.load(row + 3).to(COMPUTED),
            tl.load(row + 4) == 1,
        )

        done, whole = length * 0, tl.where(aligned, length - length % BLOCK, 0)
        while done < whole:
            _update_block(addresses, numbers, offset + done + tl.arange(0, BLOCK), None, STORED, COMPUTED, True)
            done += BLOCK
        # Masked elements each need their own addresses. Full blocks of them would cost the main loop its registers.
        while done < length:
            rest = done + tl.arange(0, BLOCK // 4)
            _update_block(addresses, numbers, offset + rest, rest < length, STORED, COMPUTED, False)
            done += BLOCK // 4
