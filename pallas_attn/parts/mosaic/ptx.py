"""Inline PTX, for the instructions that Pallas does not offer."""

from typing import Any

from jax.experimental.mosaic import gpu as mgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import llvm


def run(text: str, *operands: Any) -> None:
    """Runs instructions in their place among the other accesses to memory.

    `$0`, `$1` and so on are the operands: 32-bit integers, predicates or pointers.
    """
    void = ir.Type.parse("!llvm.void")
    constraints = ",".join([*map(_constraint, operands), "~{memory}"])
    llvm.inline_asm(void, operands, f"{{ {text} }}", constraints, has_side_effects=True)


def _constraint(operand: Any) -> str:
    return {"i1": "b", "i32": "r"}.get(str(operand.type), "l")


def shared_address(memref: Any) -> Any:
    """Returns where a buffer starts in shared memory, as a scalar array."""
    return unsigned(llvm.ptrtoint(ir.IntegerType.get_signless(32), mgpu.utils.memref_ptr(memref)))


def thread() -> Any:
    """Returns this thread's number in its CTA, likewise."""
    return unsigned(mgpu.thread_idx())


def unsigned(value: Any) -> Any:
    """Returns an integer as a scalar array, which has Python's operators."""
    return mgpu.FragmentedArray.splat(value, (), is_signed=False)


def scalar(array: Any) -> Any:
    """The inverse of `unsigned`."""
    return array.registers.item()
