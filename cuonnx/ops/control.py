"""Control flow (If, Loop and Scan), Identity and optionals.

If traces inline the branch that the host chooses, or both if they are small. Loop and Scan are host
ops, which run their body as a Program of its own: in each iteration, or unrolled for many at once.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeAlias

import numpy as np

from cuonnx.errors import InvalidArgument, InvalidGraph
from cuonnx.ir.dtypes import BOOL, INT64, INTEGERS, ON_GPU, Array
from cuonnx.ir.tensor import Tensor, as_tensor, normal_axis
from cuonnx.ir.values import HostContext, Lazy, TensorType, Value, holds_maps
from cuonnx.ops import unrolling
from cuonnx.ops.registry import HostCall, Ints, Read, Select, Subgraph, op

_Scanner: TypeAlias = Callable[..., list[Value]]


@op()
def Identity(x: Lazy) -> list[Lazy]:
    return [x]


@op(since=15)
def Optional(x: Lazy = None, *, type: object = None) -> list[Lazy]:
    return [x]


@op(since=15)
def OptionalHasElement(x: Lazy = None) -> Tensor:
    return as_tensor(x is not None, BOOL)


@op(since=15)
def OptionalGetElement(x: Lazy) -> list[Lazy]:
    if x is None:
        raise InvalidArgument("the optional is empty")
    return [x]


@op()
def If(
    condition: Tensor, *, then_branch: Subgraph, else_branch: Subgraph, select: Select, read: Read
) -> list[Lazy]:
    if selected := select(condition, then_branch, else_branch):
        return selected
    if len(values := read(condition)) != 1:
        raise InvalidArgument(f"condition must hold one value, not {len(values)}")
    return then_branch() if values[0] else else_branch()


@op()
def Loop(
    trip_count: Tensor | None = None,
    condition: Tensor | None = None,
    *initial: Lazy,
    body: Subgraph,
    host_call: HostCall,
) -> list[Lazy]:
    program, outer = body.detached()
    count = len(initial)
    if len(body.ranks) != 2 + count or body.output_count < 1 + count:
        raise InvalidGraph(f"its body must take {2 + count} inputs, and give at least {1 + count}")
    if trip_count and (trip_count.dtype not in INTEGERS or trip_count.size != 1):
        raise InvalidArgument("the trip count must be one integer")
    if condition and condition.size != 1:
        raise InvalidArgument("the condition must be one value")
    unrolled, _ = body.detached(partial(unrolling.loop, count))
    counter_shape, going_shape = ((1,) * rank for rank in body.ranks[:2])

    def loop(host: HostContext, trips: Value, going: Value, *values: Value) -> list[Value]:
        # Counters and limits are copied to the host once, so that no iteration waits for them.
        given = [host.to_host(x) if _is_counter(x) else x for x in values]
        carried, others = given[:count], given[count:]
        collected = []
        going = np.array(True) if going is None else host.to_host(going)

        def inputs(iteration: int) -> list[Value]:
            counter = np.array(iteration, INT64).reshape(counter_shape)
            return [counter, going.reshape(going_shape), *carried, *others]

        iteration, is_steady = 0, False
        end = math.inf if trips is None else host.to_host(trips).item()
        while iteration < end and going.item():
            if is_steady and iteration + unrolling.ITERATIONS <= end:
                again, last, *results = host.run(unrolled, inputs(iteration))
                going = host.to_host(again)
                made = unrolling.ITERATIONS if going else host.to_host(last).item() + 1 - iteration
                collected.append([x[:made] for x in results[count:]])
            else:
                again, *results = host.run(program, inputs(iteration))
                if getattr(again, "size", 0) != 1:
                    raise InvalidArgument("the condition that its body gives must be one value")
                going, made = host.to_host(again), 1
                collected.append(_as_rows(results[count:]))
                # If data decides, unrolling may waste iterations, but no more than have been made.
                if iteration == (1 if going is again else unrolling.ITERATIONS):
                    is_steady = _may_unroll(host, carried, results)
            iteration, carried = iteration + made, results[:count]
        if not collected:
            return carried + _empty_outputs(host.infer(program, inputs(0), 1 + count))
        return carried + _concatenated(host, collected)

    return host_call(loop, trip_count, condition, *initial, *outer)


@op(since=9)
def Scan(
    *inputs: Tensor,
    body: Subgraph,
    num_scan_inputs: int,
    scan_input_axes: Ints = (),
    scan_input_directions: Ints = (),
    scan_output_axes: Ints = (),
    scan_output_directions: Ints = (),
    host_call: HostCall,
) -> list[Lazy]:
    count = _state_count(inputs, num_scan_inputs, body)
    rows = []
    for n, x in enumerate(inputs[count:]):
        axis = x.axis(scan_input_axes[n] if scan_input_axes else 0)
        x = x.permute([axis, *(other for other in range(x.rank) if other != axis)])
        rows.append(x.flip(0) if scan_input_directions and scan_input_directions[n] else x)
    if any(x.shape[0] != rows[0].shape[0] for x in rows):
        raise InvalidArgument("the scanned inputs differ in length")
    scan, outer = _scanner(body, count, num_scan_inputs)
    results = host_call(scan, [*inputs[:count]], rows, *outer)
    for n, y in enumerate(results[count:]):
        assert isinstance(y, Tensor)  # A scan output is always a stacked tensor.
        y = y.flip(0) if scan_output_directions and scan_output_directions[n] else y
        order = [*range(1, y.rank)]
        order.insert(normal_axis(scan_output_axes[n] if scan_output_axes else 0, y.rank), 0)
        results[count + n] = y.permute(order)
    return results


@op(since=8, name="Scan")
def _batched_scan(
    lengths: Tensor | None = None,
    *inputs: Tensor,
    body: Subgraph,
    num_scan_inputs: int,
    directions: Ints = (),
    host_call: HostCall,
) -> list[Lazy]:
    """Implements Scan of opset 8, whose inputs have a batch axis and optional sequence lengths."""
    count = _state_count(inputs, num_scan_inputs, body)
    scan_one, outer = _scanner(body, count, num_scan_inputs)
    steps = [-1 if backwards else 1 for backwards in directions or [0] * num_scan_inputs]

    def scan(host: HostContext, lengths: Value, arrays: Value, *outer: Value) -> list[Value]:
        batch, longest = arrays[count].shape[:2]
        if not batch:
            items = [*map(_element_like, arrays)]
            rows = [x[:0] for x in items[count:]]
            empty = scan_one(host, items[:count], rows, *outer)[count:]
            shapes = [(y.dtype, (longest, *y.shape[1:])) for y in empty]
            return [*arrays[:count], *_empty_outputs(shapes)]
        collected = []
        for n, length in enumerate([longest] * batch if lengths is None else lengths.tolist()):
            rows = [x[n, :length][::step] for x, step in zip(arrays[count:], steps, strict=True)]
            states = [x[n, ...] for x in arrays[:count]]
            results = scan_one(host, states, rows, *outer)
            for place, y in enumerate(results[count:], count):
                # This dispatches to CuPy if `y` is on the GPU. Empty ones and strings are not.
                results[place] = np.zeros_like(y, shape=(longest, *y.shape[1:]))
                results[place][:length] = y
            collected.append(_as_rows(results))
        return _concatenated(host, collected)

    return host_call(scan, lengths, [*inputs], *outer)


def _state_count(inputs: Sequence[Tensor], scanned: int, body: Subgraph) -> int:
    """Returns the number of a Scan's state inputs, after checking its body's inputs and outputs."""
    if not 1 <= scanned <= len(inputs):
        raise InvalidGraph(f"num_scan_inputs is {scanned}, but there are {len(inputs)} inputs")
    states = len(inputs) - scanned
    if len(body.ranks) != len(inputs) or body.output_count < states:
        raise InvalidGraph(f"its body must take {len(inputs)} inputs, and give at least {states}")
    return states


def _scanner(body: Subgraph, count: int, scanned: int) -> tuple[_Scanner, list[Lazy]]:
    """Returns a function that runs `body` along the first axis of some rows, and the outer values.

    The function gives the last `count` states, and then the scan outputs.
    """
    program, outer = body.detached()
    unrolled, _ = body.detached(partial(unrolling.scan, count, scanned))

    def scan(host: HostContext, states: Value, rows: Value, *outer: Value) -> list[Value]:
        if not (length := len(rows[0])):
            inputs = [*states, *map(_element_like, rows), *outer]
            return [*states, *_empty_outputs(host.infer(program, inputs, count))]
        collected, at, is_steady = [], 0, False
        while at < length:
            if is_steady and (end := at + unrolling.ITERATIONS) <= length:
                results = host.run(unrolled, [*states, *(x[at:end] for x in rows), *outer])
                collected.append(results[count:])
            else:
                results = host.run(program, [*states, *(x[at, ...] for x in rows), *outer])
                collected.append(_as_rows(results[count:]))
                if (end := at + 1) == 1:
                    is_steady = _may_unroll(host, states, results)
            at, states = end, results[:count]
        return [*states, *_concatenated(host, collected)]

    return scan, outer


def _may_unroll(host: HostContext, carried: Sequence[Value], results: Sequence[Value]) -> bool:
    """True if the last iteration shows that many can run as one; see `unrolling`."""
    if not all(hasattr(x, "dtype") and x.dtype in ON_GPU for x in (*carried, *results)):
        return False
    pairs = zip(carried, results, strict=False)
    return all((a.dtype, a.shape) == (b.dtype, b.shape) for a, b in pairs) and host.may_unroll()


def _element_like(array: Array) -> Array:
    """Returns zeros like `array[0]`, which need not exist. The zeros take no memory."""
    return np.broadcast_to(np.zeros((), array.dtype), array.shape[1:])


def _empty_outputs(types: Sequence[TensorType]) -> list[Array]:
    """Returns the scan outputs of zero iterations, given their types in one iteration."""
    return [np.zeros((0, *shape), dtype) for dtype, shape in types]


def _as_rows(outputs: Sequence[Value]) -> list[Array]:
    """Gives each scan output of one iteration a first axis, along which all are concatenated."""
    if any(x is None or isinstance(x, list | dict) for x in outputs):
        raise InvalidGraph("only tensors can be collected from the iterations of its body")
    return [x[None] for x in outputs]


def _concatenated(host: HostContext, iterations: Sequence[Sequence[Array]]) -> list[Array]:
    return [joined(host, "concatenate", arrays, 0) for arrays in zip(*iterations, strict=True)]


def joined(host: HostContext, how: str, arrays: Sequence[Array], axis: int) -> Array:
    """Joins arrays with the NumPy function named `how`, on the GPU if any of them is there."""
    if any(map(holds_maps, arrays)):
        raise InvalidArgument("only tensors can be joined, not maps")
    if any(array.dtype != arrays[0].dtype for array in arrays):
        raise InvalidArgument("the tensors to join differ in type")
    if arrays[0].dtype not in ON_GPU or all(type(array) is np.ndarray for array in arrays):
        return getattr(np, how)(arrays, axis)
    return host.to_device(getattr(host.xp, how)([*map(host.to_device, arrays)], axis))


def _is_counter(value: Value) -> bool:
    return getattr(value, "size", 0) == 1 and value.dtype.kind in "biu"
