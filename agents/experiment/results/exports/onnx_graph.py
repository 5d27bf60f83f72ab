"""Building an ONNX graph from a function of one example, for a batch of any size.

A value is either a constant, which has no batch axis, or a `Tensor`, which has a first axis over
the batch that its `shape` leaves out.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from onnx import helper, numpy_helper

OPSET, IR_VERSION = 20, 9


class Tensor(NamedTuple):
    """A value that depends on the inputs."""

    name: str
    shape: tuple[int, ...]
    dtype: Any


def storage(dtype: Any) -> np.dtype:
    """Returns the type that holds a dtype's values. Runtimes have few operators for narrow ones."""
    dtype = np.dtype(dtype)
    if jnp.issubdtype(dtype, jnp.floating):
        return np.dtype(np.float64 if dtype.itemsize == 8 else np.float32)
    if dtype.kind in "iu":
        return np.dtype(np.int32 if np.can_cast(dtype, np.int32) else np.int64)
    return dtype


def code(dtype: Any) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


class Graph:
    """The nodes and constants of a model. Every value is held in its dtype's `storage`."""

    def __init__(self, first_input: str) -> None:
        self.nodes: list[Any] = []
        self.constants: list[Any] = []
        self._numbers, self._known = itertools.count(), dict[Any, str]()
        self._batch = self.node("Shape", first_input, end=1)

    def node(self, operator: str, *inputs: Any, **attributes: Any) -> str:
        """Adds a node, and returns its output's name. An input that is no name is a constant."""
        names = [x if isinstance(x, str) else self.constant(np.asarray(x)) for x in inputs]
        output = f"{operator}_{next(self._numbers)}"
        self.nodes.append(helper.make_node(operator, names, [output], **attributes))
        return output

    def constant(self, array: np.ndarray) -> str:
        key = array.shape, array.dtype.str, array.tobytes()
        if key not in self._known:
            self._known[key] = f"constant_{next(self._numbers)}"
            self.constants.append(numpy_helper.from_array(array, self._known[key]))
        return self._known[key]

    def cast(self, name: str, dtype: Any) -> str:
        return self.node("Cast", name, to=code(dtype))

    def reshape(self, name: str, shape: Sequence[int]) -> str:
        """Reshapes each example. To ONNX, a size of 0 means the input's own."""
        return self.node("Reshape", name, np.array([0, *shape], np.int64))

    def operand(self, value: Any, rank: int) -> str:
        """Returns a value with a first axis and `rank` more, for an operator that broadcasts."""
        if isinstance(value, Tensor):
            missing = rank - len(value.shape)
            return self.reshape(value.name, (1,) * missing + value.shape) if missing else value.name
        array = np.asarray(value).astype(storage(value.dtype))
        return self.constant(array.reshape((1,) * (1 + rank - array.ndim) + array.shape))

    def batched(self, value: Any) -> str:
        """Returns a value with a whole batch axis, repeating it if it is a constant."""
        if isinstance(value, Tensor):
            return value.name
        shape = self.node("Concat", self._batch, np.array(value.shape, np.int64), axis=0)
        return self.node("Expand", self.operand(value, value.ndim), shape)

    def where(self, condition: str, if_true: str, if_false: str, dtype: Any) -> str:
        if dtype != np.bool_:
            return self.node("Where", condition, if_true, if_false)
        otherwise = self.node("And", self.node("Not", condition), if_false)
        return self.node("Or", self.node("And", condition, if_true), otherwise)

    def take(self, value: Any, places: Any, shape: Sequence[int]) -> str:
        """Returns elements of each example's flattened value, at int64 places of some shape.

        The places are a constant, or a name if they differ between the examples.
        """
        if not isinstance(value, Tensor):
            flat = np.asarray(value).astype(storage(value.dtype)).ravel()
            return self.node("Gather", flat, places, axis=0)
        flat_name = self.reshape(value.name, [math.prod(value.shape)])
        if not isinstance(places, str):
            return self.node("Gather", flat_name, places, axis=1)
        places = self.reshape(places, [math.prod(shape)])
        return self.reshape(self.node("GatherElements", flat_name, places, axis=1), shape)
