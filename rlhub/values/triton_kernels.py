"""The CUDA path's kernels: y[t] = head[t] + (decay * y[t + 1] if step t goes on), over all rows laid end to end.

Each program owns one span of the steps. `scan_spans` works out the heads and scans each span as if nothing lay
beyond it. `join_spans` then adds what comes from beyond, to those steps only that it reaches. No program reads what
another writes in the same launch, so nothing rests on the order in which they run.

Sums are carried in float64, as on the CPU. Masks select and never multiply, so a NaN stays on its own side of a
boundary. With `FORWARDS`, the same recursion runs forwards in time, which gives its gradient.
"""

# mypy: disable-error-code="untyped-decorator"

import triton
import triton.language as tl

_GROUP = tl.constexpr(4)
"""Steps that one thread loads with one instruction, and scans by itself."""


@triton.jit
def _weighted(weight: tl.tensor, amount: tl.tensor) -> tl.tensor:
    # A weight that has underflowed is still positive, and must not turn an infinity into NaN.
    return tl.where(tl.abs(amount) == float("inf"), amount, weight * amount)


@triton.jit
def _compose(
    far_sum: tl.tensor,
    far_weight: tl.tensor,
    far_stops: tl.tensor,
    sum_: tl.tensor,
    weight: tl.tensor,
    stops: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Two neighbouring runs of steps as one. The far run is the one that the recursion comes from."""
    return tl.where(stops != 0, sum_, sum_ + _weighted(weight, far_sum)), far_weight * weight, far_stops | stops


@triton.jit
def _tile_start(scanned: tl.tensor, span: tl.tensor, FORWARDS: tl.constexpr, TILE: tl.constexpr) -> tl.tensor:
    """Where the tile after `scanned` steps of this span lies. Programs are numbered in the recursion's order."""
    before = tl.program_id(0).to(tl.int64) * span + scanned
    return tl.multiple_of(before if FORWARDS else tl.num_programs(0).to(tl.int64) * span - TILE - before, TILE)


@triton.jit
def _in_order(values: tl.tensor, FORWARDS: tl.constexpr, TILE: tl.constexpr) -> tl.tensor:
    """From the order in which a tile is loaded to the recursion's, or back."""
    return values if FORWARDS else tl.reshape(tl.flip(tl.reshape(values, (TILE // _GROUP, _GROUP)), 1), (TILE,))


@triton.jit(do_not_specialize=["steps", "span"])
def scan_spans(
    out: tl.tensor,
    summaries: tl.tensor | None,
    reward: tl.tensor,
    value: tl.tensor | None,
    next_value: tl.tensor | None,
    terminated: tl.tensor | None,
    done: tl.tensor,
    size: tl.int64,
    steps: tl.int64,
    span: tl.int64,
    gamma: tl.float64,
    lmbda: tl.float64,
    FORWARDS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """GAE if there is a `value`, TD(lambda) if there is only a `next_value`, and else the discounted sum.

    A span's summary is the last sum in it, and how many of its steps come before its first stop.
    """
    gamma, lmbda = tl.full((TILE,), gamma, tl.float64), tl.full((TILE,), lmbda, tl.float64)
    decay = gamma * lmbda
    lane = tl.arange(0, TILE)
    # Backwards in time, the groups are taken in reverse, and each is turned round in its thread's registers.
    place = lane if FORWARDS else (TILE // _GROUP - 1 - lane // _GROUP) * _GROUP + lane % _GROUP
    place = tl.max_contiguous(tl.multiple_of(place, _GROUP), _GROUP)
    place_in_row = place % tl.minimum(steps, TILE).to(tl.int32)  # Spares a 64-bit division for each step.
    carry, reach = tl.zeros((), tl.float64), span.to(tl.int64)
    scanned = tl.zeros((), tl.int64)
    while scanned < span:  # Triton's interpreter cannot run a for loop with a bound that is not a constant.
        start = _tile_start(scanned, span, FORWARDS, TILE)
        at = start + place
        inside = at < size
        # A step's flags cut the link to its successor, whichever way the recursion crosses it.
        link, has_link = (at - 1, inside & (at > 0)) if FORWARDS else (at, inside)
        row_edge = steps - 1 - (start + steps - (1 if FORWARDS else 0)) % steps
        stops = (place_in_row == tl.minimum(row_edge, TILE).to(tl.int32)) | (decay == 0)
        stops |= tl.load(done + link, has_link, 1) != 0
        head = tl.load(reward + at, inside, 0).to(tl.float64)
        if next_value is not None:
            ends = tl.load(terminated + at, inside, 1) != 0
            stops |= ends
            bootstrap = tl.where(ends | (gamma == 0), 0, gamma * tl.load(next_value + at, inside, 0).to(tl.float64))
            if value is not None:
                head = head + bootstrap - tl.load(value + at, inside, 0).to(tl.float64)
            else:
                head += tl.where(stops, bootstrap, tl.where(lmbda == 1, 0, (1 - lmbda) * bootstrap))
        head, stops = _in_order(head, FORWARDS, TILE), _in_order(stops.to(tl.int32), FORWARDS, TILE)
        head = tl.where((lane == 0) & (stops == 0), head + decay * carry, head)
        sums, _, _ = tl.associative_scan((head, decay, stops), 0, _compose)
        tl.store(out + at, _in_order(sums.to(out.dtype.element_ty), FORWARDS, TILE), inside)
        carry = tl.sum(tl.where(lane == TILE - 1, sums, 0))
        if reach == span:
            first_stop = tl.min(tl.where(stops != 0, lane, TILE))
            reach = tl.where(first_stop < TILE, scanned + first_stop, reach)
        scanned += TILE
    if summaries is not None:
        tl.store(summaries + 2 * tl.program_id(0), carry)
        tl.store(summaries + 2 * tl.program_id(0) + 1, reach.to(tl.float64))


@triton.jit(do_not_specialize=["span"])
def join_spans(
    out: tl.tensor,
    summaries: tl.tensor,
    span: tl.int64,
    log2_decay: tl.float64,
    FORWARDS: tl.constexpr,
    TILE: tl.constexpr,
    MOST_SPANS: tl.constexpr,
) -> None:
    """Add to each span what the recursion brings into it. There are few spans, so each reads all the summaries."""
    log2_decay = tl.full((), log2_decay, tl.float64)
    own = tl.program_id(0)
    reach = tl.load(summaries + 2 * own + 1).to(tl.int64)
    if reach > 0:
        between = tl.arange(0, MOST_SPANS)
        other = own - 1 - between
        has_stop = tl.load(summaries + 2 * other + 1, other >= 0, 0).to(tl.int64) < span
        is_heard = (between <= tl.min(tl.where(has_stop, between, MOST_SPANS))) & (other >= 0)
        weights = tl.exp2((between.to(tl.int64) * span).to(tl.float64) * log2_decay)
        carry = tl.sum(_weighted(weights, tl.load(summaries + 2 * other, is_heard, 0)))

        lane = tl.arange(0, TILE)
        place = lane if FORWARDS else TILE - 1 - lane
        weights = tl.exp2((lane + 1).to(tl.float64) * log2_decay)
        scanned = tl.zeros((), tl.int64)
        while scanned < reach:
            at = _tile_start(scanned, span, FORWARDS, TILE) + place
            # The steps beyond the end count as stops, so they are never reached.
            reached = lane < reach - scanned
            sums = tl.load(out + at, reached, 0).to(tl.float64) + _weighted(weights, carry)
            tl.store(out + at, sums.to(out.dtype.element_ty), reached)
            carry = _weighted(tl.exp2(TILE * log2_decay), carry)
            scanned += TILE
