"""The names that the kernels need from parts of JAX and Triton which promise no stability.

A back end declines if one is gone, since its kernels would fail while they are traced or lowered.
A test holds these lists to the source. Optional names are in `parts/mosaic/versions.py`.
"""

import functools
import importlib
import inspect
import operator
from typing import Any, Literal

Part = Literal["mosaic", "interpreter", "triton", "rocm", "partitioning"]

# For each module, its names. The keywords that a function must take follow it, after colons.
NAMES: dict[Part, dict[str, str]] = {
    "mosaic": {
        "jax.experimental.pallas": "ds loop run_scoped:collective_axes run_state when",
        "jax.experimental.pallas.mosaic_gpu": """
            ACC.init async_prefetch wgmma_wait Barrier:num_arrivals:num_barriers
            griddepcontrol_launch_dependents griddepcontrol_wait
            CompilerParams:approx_math:lowering_semantics
            CompilerParams:reduction_scratch_bytes:unsafe_no_auto_barriers
            Layout.TILED Layout.WGMMA
            Layout.WGMMA_TRANSPOSED Layout.WGMMA_UPCAST_4X Layout.WG_SPLAT LoweringSemantics.Lane
            RefType Replicated SMEM ShapeDtypeStruct SwizzleTransform Tiling
            TilingTransform barrier_arrive barrier_wait broadcasted_iota:layout commit_smem
            copy_gmem_to_smem copy_smem_to_gmem wait_smem_to_gmem:wait_read_only
            inline_mgpu:arg_types:return_type
            kernel:compiler_params:grid:grid_names:interpret:kernel_name
            kernel:num_threads:out_type:scratch_types:thread_name
            layout_cast load:layout:optimized set_max_registers:action warp_map wgmma
            wgmma_accumulator_load:wait_n Layout.reduce Layout.to_mgpu
        """,
        "jax.experimental.mosaic.gpu": """
            FragmentedArray:_is_signed:_layout:_registers FragmentedArray.splat:is_signed
            TiledLayout:_check_canonical:vector_dim
            ThreadSubset.WARPGROUP c single_thread thread_idx utils.bitcast utils.bitwidth
            utils.dtype_to_ir_type FragmentedArray.min
            utils.getelementptr utils.is_signed utils.memref_ptr utils.shfl_bfly utils.vector_concat
            utils.vector_slice utils.warpgroup_barrier warpgroup_barrier when
            FragmentedArray.registers TiledLayout.base_tile_shape TiledLayout.canonicalize
            TiledLayout.registers_element_type TiledLayout.registers_shape TiledLayout.vector_length
        """,
        "jaxlib.mlir.ir": "IndexType.get IntegerType.get_signless Type.parse VectorType.get",
        "jaxlib.mlir.dialects.arith": """
            CmpIPredicate.eq CmpIPredicate.sge addf addi andi cmpi extui muli ori remui select
            subi
        """,
        "jaxlib.mlir.dialects.gpu": "barrier",
        "jaxlib.mlir.dialects.llvm": """
            AtomicBinOp.add AtomicOrdering.monotonic addrspacecast atomicrmw:syncscope extractvalue
            inline_asm:has_side_effects inttoptr load:alignment ptrtoint store
        """,
        "jaxlib.mlir.dialects.memref": "store",
        "jaxlib.mlir.dialects.nvvm": "vote_sync",
        "jaxlib.mlir.dialects.vector": "bitcast broadcast extract from_elements shuffle",
        "pallas_attn.parts.mosaic.versions": "RefUnion",  # It has one of two homes.
    },
    "interpreter": {
        "jax._src.pallas.mosaic.interpret.thread_map": "_run_jaxpr",
        "jax.experimental.pallas.mosaic_gpu": "InterpretGPUParams:detect_races",
        "jaxlib.xla_client": "make_cpu_client:asynchronous:num_devices",
    },
    "triton": {
        "jax.experimental.pallas": "run_state",
        "jax_triton": "triton_call",
        "triton": "jit next_power_of_2",
        "triton.language": """
            PropagateNan.ALL broadcast_to pointer_type
            abs arange bfloat16 cast cdiv constexpr cumsum debug_barrier dot:input_precision dtype
            exp2 expand_dims float16 float32 float8e4nv fma full int32 int64 load log max
            max_contiguous maximum:propagate_nan min minimum multiple_of num_programs permute
            program_id range:num_stages reshape rsqrt split static_range store sum tensor
            trans tuple uint16 uint8 where zeros
        """,
    },
    "rocm": {"triton.backends.amd.compiler": "HIPBackend.make_llir"},
    "partitioning": {"jax.experimental.custom_partitioning": "custom_partitioning.def_partition"},
}


@functools.cache
def missing(part: Part) -> str | None:
    """Says which name that `part` needs is gone, or returns None."""
    for module_name, entries in NAMES[part].items():
        try:
            module = importlib.import_module(module_name)
        except (ImportError, AttributeError) as error:
            return f"it needs {module_name}, which does not import ({error})"
        for entry in entries.split():
            if gone := _gone_from(module, *entry.split(":")):
                return f"it needs {module_name}.{gone}, which the installed version lacks"
    return None


def _gone_from(module: Any, name: str, *keywords: str) -> str | None:
    try:
        found = operator.attrgetter(name)(module)
    except AttributeError:
        return name
    if not has_signature(found):
        return None
    return next((f"{name}({keyword}=)" for keyword in keywords if not _takes(found, keyword)), None)


def has_signature(found: Any) -> bool:
    """Says whether `inspect` can tell what `found` takes. It misreads a callable enum member."""
    return inspect.isfunction(getattr(found, "__init__", None) if inspect.isclass(found) else found)


def _takes(function: Any, keyword: str) -> bool:
    try:
        inspect.signature(function).bind_partial(**{keyword: None})
    except TypeError:
        return False
    return True
