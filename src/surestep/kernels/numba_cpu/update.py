"""The loops around a rule: clipping, exact weights, coded moments, step counts and the skip."""

import functools
import math
from typing import Any

import numba
import numpy as np
import torch

from surestep.kernels.interface import CODE_BLOCK, FIRST_FACTOR, SECOND_FACTOR, SKIP
from surestep.kernels.numba_cpu import coding, rules
from surestep.kernels.numba_cpu.compiling import compiled, inlined
from surestep.kernels.numba_cpu.loops import Array, share
from surestep.kernels.numba_cpu.memory import (
    TAGS,
    bits_of,
    block_scratch,
    computed,
    float64_at,
    float_of,
    int64_at,
    load_each,
    narrow,
    pointers_at,
    store_each,
    stored_at,
    widen,
)
from surestep.kernels.rules import Rule, slots

# An update's `settings`: the options with lr first, then the largest gradient.
Settings = tuple[float, float, float, float, float, float, float, float]


@inlined
def _clipped(stored: float, first: float, second: float, limit: float) -> float:
    grad = stored * first * second
    grad = limit if grad > limit else grad
    return (-limit if grad < -limit else grad) + (stored - stored)  # The sum keeps an infinity from hiding.


@compiled()
def _step(settings: Settings, lr_address: int, count: int) -> rules.Step:
    lr, beta1, beta2, beta3, eps, weight_decay, flag, _ = settings
    first = -math.expm1(count * math.log(beta1))
    second = -math.expm1(count * math.log(beta2))
    third = -math.expm1(count * math.log(beta3))
    lr = float64_at(lr_address, 0)[0] if lr_address else lr
    return rules.Step(lr, beta1, beta2, beta3, eps, weight_decay, flag != 0, count, first, second, third)


@inlined
def _at_count(step: rules.Step, settings: Settings, lr_address: int, count: int) -> rules.Step:
    return step if step.t == count else _step(settings, lr_address, count)


@functools.cache
def loops_for(rule: Rule, dtype: torch.dtype) -> tuple[Any, Any]:
    """Return the serial and the threaded loop. All that they capture is constant, so unused branches are dropped."""
    name = f"{rule.name}_{str(dtype).removeprefix('torch.')}"
    function = getattr(rules, rule.name)
    stored = TAGS[dtype]
    computing = TAGS[torch.promote_types(dtype, torch.float32)]
    width = len(slots(rule, dtype))
    counts = int(rule.counts_steps)
    moves = bool(rule.refinement)
    is_coded = rule.is_coded
    refinement = rule.refinement_for(dtype)
    plain = (0,) * (len(rule.moments) - 2 * is_coded)
    has_master = refinement == torch.float32
    has_low_bits = refinement in (torch.int16, torch.int8)
    refining = TAGS[refinement or torch.float32]
    dropped = 8 * (refinement == torch.int8)
    int8 = TAGS[torch.int8]
    uint8 = TAGS[torch.uint8]
    int16 = TAGS[torch.int16]

    @inlined
    def read_weight(weights: Any, refinements: Any, i: int) -> float:
        if has_master:
            return coding.with_master(stored, widen(stored, weights[i]), refinements[i])
        if has_low_bits:
            return coding.with_low_bits(widen(stored, weights[i]), refinements[i], dropped)
        return widen(stored, weights[i])

    @inlined
    def write_weight(weights: Any, refinements: Any, i: int, weight: float, noise: Any) -> None:
        if has_low_bits:
            weights[i], refinements[i] = coding.split(weight, dropped, noise)
        elif moves:
            weights[i] = narrow(stored, weight)
        if has_master:
            refinements[i] = weight

    @inlined
    def plain_chunk(weights: Any, grads: Any, own: Array, offset: int, size: int, factors: Any, step: Any) -> None:
        moments = pointers_at(computing, own[1:], offset, plain)
        refinements = stored_at(refining, own[-1], offset)
        for i in range(size):
            grad = _clipped(widen(stored, grads[i]), *factors)
            weight, new = function(read_weight(weights, refinements, i), grad, load_each(moments, i), step)
            store_each(moments, i, new)
            write_weight(weights, refinements, i, weight, 0)

    @inlined
    def coded_chunk(weights: Any, grads: Any, own: Array, offset: int, size: int, factors: Any, step: Any) -> None:
        moments = pointers_at(computing, own[3:], offset, plain)
        refinements = stored_at(refining, own[-1], offset)
        signed = block_scratch()
        positive = block_scratch()
        exact = block_scratch()
        clipped = block_scratch()
        noises = block_scratch()
        for start in range(0, size, CODE_BLOCK):
            at = offset + start
            length = min(CODE_BLOCK, size - start)
            signed_codes = stored_at(int8, own[1], at)
            codes = stored_at(uint8, own[2], at)
            grid = stored_at(int16, own[3 + len(plain)], at // CODE_BLOCK * 3)
            exponent = grid[0]
            base = grid[1]
            shift = grid[2]
            # In one loop, each element would wait on a chain of operations too long for the processor to overlap.
            for j in range(length):
                first, second = coding.decoded(signed_codes[j], codes[j], exponent, base, shift)
                signed[j] = bits_of(first)
                positive[j] = bits_of(second)
                clipped[j] = bits_of(_clipped(widen(stored, grads[start + j]), *factors))
                exact[j] = bits_of(read_weight(weights, refinements, start + j))
            for j in range(length):
                old = (float_of(signed[j]), float_of(positive[j])) + load_each(moments, start + j)  # noqa: RUF005
                weight, new = function(float_of(exact[j]), float_of(clipped[j]), old, step)
                store_each(moments, start + j, new[2:])
                exact[j] = bits_of(weight)
                signed[j], positive[j] = coding.storable(new[0], new[1])
            seed = coding.seed_at(at, step.t)
            for j in range(length):
                noise, seed = coding.random_bits(seed)
                noises[j] = noise
                write_weight(weights, refinements, start + j, float_of(exact[j]), noise)
            coding.encode(signed, positive, noises, length, signed_codes, codes, grid)

    update_chunk = coded_chunk if is_coded else plain_chunk

    @compiled(name)
    def update_share(
        chunks: Array, params: Array, grads: Array, state: Array, settings: Settings, lr: int, verdict: int, run: Any
    ) -> None:
        first = float64_at(verdict, 0)[FIRST_FACTOR] if verdict else 1.0
        second = float64_at(verdict, 0)[SECOND_FACTOR] if verdict else 1.0
        factors = computed(stored, first), computed(stored, second), computed(stored, settings[-1])
        step = _step(settings, lr, int64_at(state[0], 0)[0] + counts)
        # What the norm read last is still in the cache. This also leaves the first layers there for the next forward.
        for chunk in range(run[1] - 1, run[0] - 1, -1):
            tensor = chunks[chunk, 0]
            offset = chunks[chunk, 1]
            own = state[tensor * width : (tensor + 1) * width]
            step = _at_count(step, settings, lr, int64_at(own[0], 0)[0] + counts)
            weights = stored_at(stored, params[tensor], offset)
            gradients = stored_at(stored, grads[tensor], offset)
            update_chunk(weights, gradients, own, offset, chunks[chunk, 2], factors, step)

    @compiled(name)
    def serial(
        chunks: Array, params: Array, grads: Array, state: Array, settings: Settings, lr: int, verdict: int
    ) -> None:
        if not _says_skip(verdict):
            update_share(chunks, params, grads, state, settings, lr, verdict, (0, len(chunks)))
            _count(state, width, counts)

    @compiled(name, parallel=True)
    def threaded(
        chunks: Array,
        params: Array,
        grads: Array,
        state: Array,
        settings: Settings,
        lr: int,
        verdict: int,
        workers: int,
    ) -> None:
        if not _says_skip(verdict):
            for worker in numba.prange(workers):
                run = share(chunks, np.int64(worker), workers)
                update_share(chunks, params, grads, state, settings, lr, verdict, run)
            _count(state, width, counts)

    return serial, threaded


@inlined
def _says_skip(verdict: int) -> bool:
    return verdict != 0 and float64_at(verdict, 0)[SKIP] != 0


@inlined
def _count(state: Array, width: int, steps: int) -> None:
    for at in range(0, len(state), width):
        int64_at(state[at], 0)[0] += steps
