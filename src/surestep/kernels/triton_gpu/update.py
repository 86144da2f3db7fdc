"""The two kernels around a rule: clipping, exact weights, coded moments, step counts and the skip.

Many programs update one tensor, so none of them may advance its step count: `start` does, in a launch of its own.
"""

import triton
import triton.language as tl

from surestep.kernels import interface
from surestep.kernels.triton_gpu.coding import decode, encode, random_bits, refined, write_refinement
from surestep.kernels.triton_gpu.launch import Kernel
from surestep.kernels.triton_gpu.memory import locate, read, scalar, write
from surestep.kernels.triton_gpu.norm import read_verdict

# Per parameter: lr, the step count, and three bias corrections.
NUMBERS = tl.constexpr(5)
CODE_BLOCK = tl.constexpr(interface.CODE_BLOCK)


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
    log_beta1: tl.float64,
    log_beta2: tl.float64,
    log_beta3: tl.float64,
    counts: tl.int64,
    BLOCK: tl.constexpr,
) -> None:
    """Unless the verdict says skip, count the step and write each parameter's `NUMBERS`."""
    _, _, go = read_verdict(verdict, tl.float64)
    if go:
        tensor = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
        inside = tensor < tensors
        addresses = tl.load(state.to(tl.int64).to(tl.pointer_type(tl.int64)) + tensor * columns, mask=inside, other=0)
        counters = addresses.to(tl.pointer_type(tl.int64))
        steps = tl.load(counters, mask=inside, other=0) + counts
        tl.debug_barrier()
        tl.store(counters, steps, mask=inside)

        count = steps.to(tl.float64)
        row = out.to(tl.int64).to(tl.pointer_type(tl.float64)) + tensor * NUMBERS
        tl.store(row, scalar(lr, lr_address, lr_width), mask=inside)
        tl.store(row + 1, count, mask=inside)
        tl.store(row + 2, _bias_correction(count, log_beta1), mask=inside)
        tl.store(row + 3, _bias_correction(count, log_beta2), mask=inside)
        tl.store(row + 4, _bias_correction(count, log_beta3), mask=inside)


@triton.jit
def _update_tile(
    addresses: tl.tuple,
    factors: tl.tuple,
    step: tl.tuple,
    start: tl.tensor,
    stop: tl.tensor,
    STORED: tl.constexpr,
    COMPUTED: tl.constexpr,
    RULE: tl.constexpr,
    MOMENTS: tl.constexpr,
    CODED: tl.constexpr,
    REFINEMENT: tl.constexpr,
    MOVES: tl.constexpr,
    SIZE: tl.constexpr,
    WHOLE: tl.constexpr,
) -> None:
    """`addresses` has the weight's and the gradient's, and then the state's but for the step count."""
    if CODED:
        edges = start + tl.arange(0, SIZE // CODE_BLOCK)[:, None] * CODE_BLOCK
        at = edges + tl.arange(0, CODE_BLOCK)[None, :]
        rows = edges < stop
        grids = addresses[2 + MOMENTS].to(tl.pointer_type(tl.int16)) + edges // CODE_BLOCK * 3
        inside = at < stop
        noise = random_bits(at, step[5])
        signed = read(addresses[2], at, inside, tl.int8, WHOLE)
        moments = decode(signed, read(addresses[3], at, inside, tl.uint8, WHOLE), grids, rows)
    else:
        at = start + tl.arange(0, SIZE)
        inside = at < stop
        noise = at
        moments = ()
    for index in tl.static_range(2 * CODED, MOMENTS):
        moments = moments + (read(addresses[2 + index], at, inside, COMPUTED, WHOLE),)  # noqa: RUF005
    refinements = addresses[1 + MOMENTS + CODED + (REFINEMENT > 0)]
    weight = refined(read(addresses[0], at, inside, STORED, WHOLE), refinements, at, inside, STORED, REFINEMENT, WHOLE)
    stored = read(addresses[1], at, inside, STORED, WHOLE)
    first, second, limit = factors
    grad = stored * first * second
    grad = tl.where(grad > limit, limit, tl.where(grad < -limit, -limit, grad))
    weight, moments = RULE(weight, grad + (stored - stored), moments, step)  # The sum keeps an infinity from hiding.

    # The compiler may give an element's load and its store to different threads, and nothing else orders those of a
    # moment whose new value does not depend on its old one.
    tl.debug_barrier()
    if CODED:
        signed_codes, codes = encode(moments[0], moments[1], noise, grids, rows)
        write(addresses[2], at, inside, signed_codes, tl.int8, WHOLE)
        write(addresses[3], at, inside, codes, tl.uint8, WHOLE)
    for index in tl.static_range(2 * CODED, MOMENTS):
        write(addresses[2 + index], at, inside, moments[index], COMPUTED, WHOLE)
    if MOVES:
        weight = write_refinement(weight, noise, refinements, at, inside, REFINEMENT, WHOLE)
        write(addresses[0], at, inside, weight, STORED, WHOLE)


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
    weight_decay: tl.float64,
    flag: tl.float64,
    limit: tl.float64,
    STORED: tl.constexpr,
    COMPUTED: tl.constexpr,
    RULE: tl.constexpr,
    MOMENTS: tl.constexpr,
    CODED: tl.constexpr,
    REFINEMENT: tl.constexpr,
    MOVES: tl.constexpr,
    CHUNK: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Unless the verdict says skip, update one chunk per program."""
    first, second, go = read_verdict(verdict, COMPUTED)
    if go:
        tensor, offset, length = locate(spans.to(tl.int64), owners.to(tl.int64), tl.program_id(0), CHUNK)
        addresses = (_entry(weights, tensor), _entry(grads, tensor))
        any_bits = addresses[0] | addresses[1]
        WIDTH: tl.constexpr = 1 + MOMENTS + CODED + (REFINEMENT > 0)
        for column in tl.static_range(1, WIDTH):
            address = _entry(state, tensor * WIDTH + column)
            addresses = addresses + (address,)  # type: ignore[assignment]  # noqa: RUF005
            any_bits = any_bits | address

        row = per_step.to(tl.int64).to(tl.pointer_type(tl.float64)) + tensor * NUMBERS
        betas = (_wide(beta1), _wide(beta2), _wide(beta3))
        corrections = (tl.load(row + 2), tl.load(row + 3), tl.load(row + 4))
        step = (tl.load(row), betas, _wide(eps), _wide(weight_decay), _wide(flag), tl.load(row + 1), corrections)
        factors = (first, second, _wide(limit).to(COMPUTED))
        stop = offset + length

        done = length * 0
        whole = tl.where(any_bits % 16 == 0, length - length % BLOCK, 0)
        # fmt: off
        while done < whole:
            _update_tile(addresses, factors, step, offset + done, stop,
                         STORED, COMPUTED, RULE, MOMENTS, CODED, REFINEMENT, MOVES, BLOCK, True)
            done += BLOCK
        # Masked elements each need their own addresses. Full blocks of them would cost the main loop its registers.
        while done < length:
            _update_tile(addresses, factors, step, offset + done, stop,
                         STORED, COMPUTED, RULE, MOMENTS, CODED, REFINEMENT, MOVES, BLOCK // 4, False)
            done += BLOCK // 4
        # fmt: on


@triton.jit
def _entry(table: tl.tensor, index: tl.tensor) -> tl.tensor:
    return tl.load(table.to(tl.int64).to(tl.pointer_type(tl.int64)) + index)


@triton.jit
def _wide(number: tl.tensor) -> tl.tensor:
    return tl.full((), number, tl.float64)
