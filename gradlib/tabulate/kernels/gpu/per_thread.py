"""CUDA-style, per-thread programming inside a Pallas Mosaic GPU kernel. The only file that touches MLIR or PTX.

Under Lane semantics a JAX scalar is one register in each thread, and Pallas does not check that threads agree. Once
`thread_index` hands out a scalar that differs between them, ordinary scalar code runs per thread, branches and loops
included. That is more than Pallas promises. Each load, store and shuffle is one PTX instruction.

An element is named by its `item` along the array's first axis and a flat `index` within that item. Both are int32, but
they are joined in 64 bits, so an array may exceed 2**31 elements. Nothing checks their bounds.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.mosaic.gpu import utils
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm

from gradlib._core.versions import mosaic_kernel, mosaic_ref_type

_SCALAR = plgpu.Layout.WG_SPLAT(())
_AXES = "slow", "middle", "fast"
_PTX_TYPE = {"float32": "f32", "float64": "f64", "int32": "s32"}
_CONSTRAINT = {"float32": "f", "float64": "d", "int32": "r"}

select, minimum, maximum, constant = jnp.where, jnp.minimum, jnp.maximum, jnp.asarray


def launch(
    body: Callable[..., None], inputs: Any, outputs: Any, *, grid: tuple[int, ...], warpgroups: int, shared: Any = ()
) -> list[jax.Array]:
    """Runs `body(*inputs, outputs, *shared)` on a 3-D grid of blocks of `128 * warpgroups` threads."""
    leaves, structure = jax.tree.flatten(inputs)

    def kernel(*refs: Any) -> None:
        end = len(leaves) + len(outputs)
        body(*jax.tree.unflatten(structure, refs[: len(leaves)]), refs[len(leaves) : end], *refs[end:])

    kernel.__name__ = body.__name__
    params = plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Lane, reduction_scratch_bytes=0)
    scratch = [plgpu.SMEM(s.shape, s.dtype) for s in shared]
    mesh: Any = {"grid": grid, "grid_names": _AXES, "num_threads": warpgroups, "thread_name": "warpgroup"}
    return list(mosaic_kernel(plgpu, kernel, outputs, scratch, compiler_params=params, **mesh)(*leaves))


def block_index() -> list[Any]:
    return [lax.axis_index(name) for name in _AXES]


def thread_index() -> Any:
    return _ptx("mov.u32 $0, %tid.x;", ["int32"])[0]


def loop(count: Any, body: Callable[[Any, Any], Any], carry: Any = None) -> Any:
    """`count` must be the same in all lanes of a warp."""
    if isinstance(count, int) and count == 1:
        return body(jnp.int32(0), carry)
    return lax.fori_loop(jnp.int32(0), jnp.int32(count), body, carry)


def update_if(condition: Any, compute: Callable[[], Any], old: Any) -> Any:
    return lax.cond(condition, compute, lambda: old)


def load(ref: Any, item: Any, index: Any = 0, count: int = 1, *, skip: int = 0, space: str = "global.nc") -> list[Any]:
    """`count` adjacent elements at `index + skip`, aligned to their total size. The static `skip` costs nothing."""
    suffix, registers = _vector(ref, count)
    return _ptx(f"ld.{space}{suffix} {registers}, [${count}];", [ref.dtype] * count, address=(ref, item, index, skip))


def store(
    ref: Any, item: Any, index: Any, values: Sequence[Any], *, skip: int = 0, space: str = "global", where: Any = True
) -> None:
    suffix, registers = _vector(ref, n := len(values))
    code = f"{{ .reg .pred p; setp.ne.s32 p, ${n}, 0; @p st.{space}{suffix} [${n + 1}], {registers}; }}"
    _ptx(code, [], *values, jnp.where(where, jnp.int32(1), jnp.int32(0)), address=(ref, item, index, skip))


def shuffle(value: Any, lane: Any) -> Any:
    """`value` as `lane` holds it. The whole warp must take part."""
    return _shuffle("idx", value, lane)


def shuffle_xor(value: Any, mask: int) -> Any:
    return _shuffle("bfly", value, mask)


def ballot(flag: Any) -> Any:
    """An int32 whose bit `l` is the `flag` of lane `l`."""
    code = "{ .reg .pred p; setp.ne.s32 p, $1, 0; vote.sync.ballot.b32 $0, p, -1; }"
    return _ptx(code, ["int32"], jnp.where(flag, jnp.int32(1), jnp.int32(0)))[0]


def lanes_before() -> Any:
    """A word with a bit set for each lane of the warp that comes before this one."""
    return _ptx("mov.u32 $0, %lanemask_lt;", ["int32"])[0]


def popcount(word: Any) -> Any:
    return _ptx("popc.b32 $0, $1;", ["int32"], word)[0]


def sqrt(x: Any) -> Any:
    return _ptx(f"sqrt.rn.{_PTX_TYPE[x.dtype.name]} $0, $1;", [x.dtype], x)[0]


def reciprocal(x: Any) -> Any:
    return _ptx(f"rcp.rn.{_PTX_TYPE[x.dtype.name]} $0, $1;", [x.dtype], x)[0]


def sync_warp() -> None:
    _ptx("bar.warp.sync -1;", [])


def _shuffle(mode: str, value: Any, lane: Any) -> Any:
    move = f"shfl.sync.{mode}.b32 {{}}, {{}}, $2, 31, -1;".format
    code = move("$0", "$1")
    if value.dtype.itemsize == 8:
        code = "{ .reg .b32 a, b; mov.b64 {a, b}, $1; " + move("a", "a") + move("b", "b") + " mov.b64 $0, {a, b}; }"
    return _ptx(code, [value.dtype], value, jnp.int32(lane))[0]


def _vector(ref: Any, count: int) -> tuple[str, str]:
    kind, registers = _PTX_TYPE[ref.dtype.name], ", ".join(f"${i}" for i in range(count))
    return (f".{kind}", registers) if count == 1 else (f".v{count}.{kind}", "{" + registers + "}")


def _pointer(ref: Any, item: Any, index: Any, skip: int) -> tuple[Any, str]:
    """The address as an operand of inline PTX, and its constraint."""
    is_shared = utils.is_smem_ref(ref)
    kind = ir.IntegerType.get_signless(32 if is_shared else 64)
    items = arith.muli(item if is_shared else arith.extsi(kind, item), utils.c(math.prod(ref.type.shape[1:]), kind))
    pointer = utils.memref_ptr(ref)
    for step in items, index, skip:
        pointer = utils.getelementptr(pointer, [step], ref.type.element_type)
    return (llvm.ptrtoint(kind, pointer), "r") if is_shared else (pointer, "l")


def _ptx(code: str, result_dtypes: Sequence[Any], *values: Any, address: Any = None) -> list[Any]:
    """Inlines `code`, whose operands are the results, `values` and the pointer `address = (ref, item, index, skip)`."""
    dtypes = [jnp.dtype(d) for d in result_dtypes]
    arguments, arg_types = list(values), [_SCALAR] * len(values)
    if address:
        arguments += [address[0], jnp.int32(address[1]), jnp.int32(address[2])]
        arg_types += [mosaic_ref_type(plgpu, write=not dtypes), _SCALAR, _SCALAR]

    @plgpu.inline_mgpu(arg_types=arg_types, return_type=[plgpu.ShapeDtypeStruct((), d, _SCALAR) for d in dtypes])
    def emit(_: Any, *args: Any) -> list[Any]:
        operands = [a.registers.item() for a in args[: len(values)]]
        constraints = ["=" + _CONSTRAINT[d.name] for d in dtypes] + [_CONSTRAINT[v.dtype.name] for v in values]
        if address:
            ref, item, index = args[-3:]
            pointer, constraint = _pointer(ref, item.registers.item(), index.registers.item(), address[3])
            operands.append(pointer)
            constraints.append(constraint)
        types = [utils.dtype_to_ir_type(d) for d in dtypes]
        packed = llvm.StructType.get_literal(types) if len(types) > 1 else (types or [ir.Type.parse("!llvm.void")])[0]
        result: Any = llvm.inline_asm(packed, operands, code, ",".join(constraints), has_side_effects=True)
        results = [result] if len(types) == 1 else [llvm.extractvalue(t, result, [i]) for i, t in enumerate(types)]
        return [mgpu.FragmentedArray.splat(r, (), is_signed=utils.is_signed(d)) for r, d in zip(results, dtypes)]

    return emit(*arguments)
