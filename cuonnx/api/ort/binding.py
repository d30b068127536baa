"""IOBinding: feeds and outputs in memory that the caller chooses, such as torch's."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from cuonnx.api.io import arrays
from cuonnx.api.io.arrays import DeviceId
from cuonnx.api.io.feeds import check_names
from cuonnx.api.ort.in_place import InPlace
from cuonnx.api.ort.options import RunOptions
from cuonnx.api.ort.ortvalue import OrtValue, describe
from cuonnx.errors import InvalidArgument
from cuonnx.ir.dtypes import ON_GPU, Array
from cuonnx.ir.values import Value

if TYPE_CHECKING:
    from cuonnx.api.session import InferenceSession


class BindingError(InvalidArgument, RuntimeError):
    """A binding does not suit its session. onnxruntime raises RuntimeError for this."""


class _Output(NamedTuple):
    device: DeviceId
    value: OrtValue
    is_callers: bool  # If not, `value` is the last run's result, and is reused only if it fits.


class IOBinding:
    """The bound inputs and outputs of `run_with_iobinding`.

    Memory that is bound by its address must stay valid for as long as it is bound.
    """

    def __init__(self, session: InferenceSession) -> None:
        self._session = session
        self._inputs: dict[str, Any] = {}
        self._outputs: dict[str, _Output] = {}
        self._in_place: InPlace | None = None  # until something else is bound

    def bind_cpu_input(self, name: str, arr_on_cpu: Array) -> None:
        """Binds an input to an array, which each run reads again."""
        _check_name("input", name, self._session._session_state.input_names)
        self._inputs[name], self._in_place = arr_on_cpu, None

    def bind_input(
        self,
        name: str,
        device_type: str,
        device_id: int,
        element_type: Any,
        shape: Sequence[int],
        buffer_ptr: int,
    ) -> None:
        """Binds an input to the contiguous memory at the address `buffer_ptr`."""
        device = arrays.parse_device(device_type, device_id)
        self.bind_ortvalue_input(name, _borrowed(buffer_ptr, shape, element_type, device))

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        """Binds an input to an OrtValue, on any device."""
        self.bind_cpu_input(name, ortvalue)

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        """Binds an output. Without `buffer_ptr`, a run allocates it on the device, in any shape."""
        device = arrays.parse_device(device_type, device_id)
        if buffer_ptr is None:
            self._bind(name, _Output(device, OrtValue(None), is_callers=False))
        else:
            self.bind_ortvalue_output(name, _borrowed(buffer_ptr, shape, element_type, device))

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        """Binds an output to an OrtValue, which must have the result's type and shape."""
        if not isinstance(ortvalue, OrtValue):
            raise BindingError(f"an OrtValue is needed, not {type(ortvalue).__name__}")
        if (device := arrays.device_of(array := ortvalue._tensor)) is None and not array.flags["W"]:
            raise BindingError(f"output {name!r} cannot be bound to a read-only array")
        self._bind(name, _Output(device, ortvalue, is_callers=True))

    def get_outputs(self) -> list[OrtValue]:
        """Returns the outputs in the order in which they were first bound."""
        return [output.value for output in self._outputs.values()]

    def copy_outputs_to_cpu(self) -> list[Value]:
        """Returns copies of the outputs as NumPy arrays."""
        return [output._mapped(_copy_on_host) for output in self.get_outputs()]

    def clear_binding_inputs(self) -> None:
        """Unbinds all inputs."""
        self._inputs, self._in_place = {}, None

    def clear_binding_outputs(self) -> None:
        """Unbinds all outputs."""
        self._outputs, self._in_place = {}, None

    def synchronize_inputs(self) -> None:
        """Waits for all streams of the session's GPU and of the GPUs that hold bound inputs."""
        state = self._session._session_state
        state.wait_for_gpu()
        bound = (x for x in self._inputs.values() if isinstance(x, OrtValue) and x.is_tensor())
        for device in {arrays.device_of(x._tensor) for x in bound}:
            if device is not None and device != state.gpu:
                arrays.wait_for_all_streams(device)

    def synchronize_outputs(self) -> None:
        """Does nothing, because a run returns only when its outputs are complete."""

    def _bind(self, name: str, output: _Output) -> None:
        _check_name("output", name, self._session._session_state.output_names)
        self._outputs[name], self._in_place = output, None

    def _run(self, options: RunOptions | None) -> None:
        """Runs the call. An output may alias an input, as buffers are written only at the end.

        The exception is a KV cache that is bound to its own past, whose new rows go straight in.
        """
        if not self._outputs:
            raise BindingError("no output is bound")
        session, outputs = self._session, self._outputs
        on_host = all(output.device is None for output in outputs.values())
        in_place = self._updated_in_place()
        feeds = in_place.feeds if in_place.updated else self._inputs  # Bare arrays have a FastPath.
        results = session._run_in_state([*outputs], feeds, options, on_host, in_place.states)
        copies, made, updated = [], {}, in_place.updated
        for name, result in zip(outputs, results, strict=True):
            if name in updated and result is updated[name]:
                continue
            device, value, is_callers = outputs[name]
            if (owner := in_place.output_holding(result)) == name:
                continue
            if owner:  # The graph gives one tensor under two names.
                result = arrays.copied(result, arrays.device_of(result))
            if value.is_tensor() and _fits(result, value._tensor):
                copies.append((value._tensor, result))
            elif is_callers:
                found = describe(result) if OrtValue(result).is_tensor() else "no tensor"
                expected = describe(value._tensor)
                raise BindingError(f"output {name!r} is {found}, but is bound to {expected}")
            else:
                made[name] = _Output(device, OrtValue(_moved(result, device)), is_callers=False)
        session._session_state.copy(copies)
        outputs.update(made)

    def _updated_in_place(self) -> InPlace:
        state = self._session._session_state
        if not (self._in_place and self._in_place.state is state):
            inputs = {n: x._value if type(x) is OrtValue else x for n, x in self._inputs.items()}
            outputs = {n: x.value._value for n, x in self._outputs.items() if x.is_callers}
            self._in_place = InPlace(state, inputs, outputs)
        return self._in_place


def _check_name(kind: str, name: str, known: Collection[str]) -> None:
    try:
        check_names(kind, [name], known)
    except InvalidArgument as error:
        raise BindingError(*error.args) from None


def _borrowed(address: int, shape: Any, element_type: Any, device: DeviceId) -> OrtValue:
    return OrtValue(arrays.borrow(address, *arrays.layout(shape, element_type), device))


def _fits(result: Value, target: Array) -> bool:
    return bool(getattr(result, "shape", None) == target.shape and result.dtype == target.dtype)


def _moved(value: Value, device: DeviceId) -> Value:
    return OrtValue(value)._mapped(lambda x: arrays.moved(x, device) if x.dtype in ON_GPU else x)


def _copy_on_host(array: Array) -> Array:
    return array.copy() if arrays.device_of(array) is None else arrays.to_host(array)
