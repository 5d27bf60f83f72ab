"""Counts what a program that XLA has optimised for a GPU would do, from its text.

Each instruction outside a fusion is a kernel, unless it only names data. A kernel moves the bytes
of its operands and results, except that a slice reads, and an update in place writes, only a part.
A loop of unknown length counts as one turn, and a branch as its side with the most kernels.
"""

import collections
import math
import re
from typing import NamedTuple

_NO_KERNEL = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "opt-barrier"}
_SLICES = {"slice", "dynamic-slice", "gather"}
# Which operand of each holds the new values.
_UPDATES = {"dynamic-update-slice": 1, "scatter": -1}

_COMPUTATION = re.compile(r"^(?:ENTRY )?%(\S+) \([^\n]*\{\n(.*?)^\}", re.MULTILINE | re.DOTALL)
_INSTRUCTION = re.compile(
    r"^ +(?:ROOT )?%(\S+) = (.+?) ([a-z][\w-]*)\(([^()]*)\)(.*)", re.MULTILINE
)
_NAME = re.compile(r"%([^\s,}]+)")


class Instruction(NamedTuple):
    opcode: str
    result_bytes: list[int]
    operands: list[str]
    attributes: str

    def computations(self, attribute: str) -> list[str]:
        found = re.findall(rf"{attribute}\w*=(\{{[^}}]*\}}|\S+)", self.attributes)
        return _NAME.findall(" ".join(found))


Computation = dict[str, Instruction]


class Cost(NamedTuple):
    """What one kernel, or one of the host's waits for a predicate, adds to the totals."""

    place: str  # JAX's name for the operation, or a library's for its kernel.
    kernels: int = 0
    bytes: float = 0
    waits: int = 0


def _array_bytes(types: str) -> list[int]:
    arrays = re.findall(r"\b[a-z]+?(\d*)\[([\d,]*)\]", types)
    shapes = (map(int, filter(None, sizes.split(","))) for _, sizes in arrays)
    return [math.prod(s) * int(bits or 8) // 8 for (bits, _), s in zip(arrays, shapes, strict=True)]


def parse(text: str) -> dict[str, Computation]:
    """Returns a module's computations by name. The last is its entry."""
    return {
        name: {
            result: Instruction(opcode, _array_bytes(types), _NAME.findall(operands), attributes)
            for result, types, opcode, operands, attributes in _INSTRUCTION.findall(body)
        }
        for name, body in _COMPUTATION.findall(text)
    }


def _fusion_bytes(fused: Computation) -> float:
    size = {name: sum(instruction.result_bytes) for name, instruction in fused.items()}
    *_, root = fused
    needed, total = collections.defaultdict(float, {root: 1.0}), float(size[root])
    for name, (opcode, _, operands, _) in reversed(fused.items()):
        if opcode == "parameter":
            total += needed[name] * size[name]
        elif opcode in _UPDATES:
            total -= size[name] - size[operands[_UPDATES[opcode]]]
            operands = operands[1:]
        elif opcode in _SLICES:
            whole, *operands = operands
            needed[whole] = min(1, needed[whole] + needed[name] * size[name] / (size[whole] or 1))
        for operand in operands:
            needed[operand] = max(needed[operand], needed[name])
    return total


def _place(instruction: Instruction) -> str:
    found = re.search(r'op_name="([^"]*)"', instruction.attributes)
    scopes = found[1].split("/") if found else []
    kept = [scope for scope in scopes if scope not in ("while", "body", "closed_call")]
    return "/".join([*kept[-3:], instruction.opcode])


def costs(module: dict[str, Computation], name: str) -> list[Cost]:
    """Lists what a computation does, with each loop's turns multiplied out."""
    found, computation = [], module[name]
    for instruction in computation.values():
        opcode, results, operands, attributes = instruction
        if opcode == "while":
            known = re.search(r'"known_trip_count":\{"n":"(\d+)"', attributes)
            found += costs(module, *instruction.computations("body")) * int(
                known[1] if known else 1
            )
            found += [] if known else [Cost(_place(instruction), waits=2)]
        elif opcode == "conditional":
            sides = (costs(module, side) for side in instruction.computations("_computation"))
            found += [*max(sides, key=len), Cost(_place(instruction), waits=1)]
        elif opcode == "call":
            found += costs(module, *instruction.computations("to_apply"))
        elif opcode.startswith("fusion") and not opcode.endswith("-done"):
            (fused,) = instruction.computations("calls")
            found.append(Cost(_place(instruction), 1, _fusion_bytes(module[fused])))
        elif opcode not in _NO_KERNEL and not opcode.endswith("-done"):
            # The last result of cuBLAS and cuDNN is scratch space.
            written = results[:-1] if re.search('target="__cu(blas|dnn)', attributes) else results
            read = (sum(computation[operand].result_bytes) for operand in operands)
            found.append(Cost(_place(instruction), 1, sum(read) + sum(written)))
    return found
