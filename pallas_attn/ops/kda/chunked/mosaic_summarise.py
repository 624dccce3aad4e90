"""The Mosaic kernel that summarises chunks. `summary.py` has the method.

Grid: a CTA for each SM. Its warpgroups share the constant matrices and nothing else. Each takes
every so many pairs of a chunk and a head, and one's exponentials run beside another's matmuls.

Timeline: a warpgroup loads its rows straight into registers. With a decay for each channel, every
level then finds its own scores and joins the inverse. With one for each head, the heads of a group
share one product of q and k, and the levels only join.

Budget: a decay for each channel takes two warpgroups of 255 registers, and 120 KiB of constants.
With one for each head, three warpgroups have 168 each, or two in float16.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_attn.attention.softmax import LOG2E
from pallas_attn.core.integers import cdiv, divide
from pallas_attn.ops.kda.call import KdaOperands, KdaOptions
from pallas_attn.ops.kda.chunked import summary
from pallas_attn.ops.kda.chunked.mosaic_config import MosaicChunkedConfig
from pallas_attn.ops.kda.chunked.mosaic_rows import ChunkRows, as_matrices, head_columns
from pallas_attn.ops.kda.chunked.plan import CHUNK, ChunkTable
from pallas_attn.ops.kda.chunked.summary import LEVELS, SPAN, Summaries, SummaryFormat
from pallas_attn.ops.kda.rule import inverse_norm
from pallas_attn.parts.mosaic import launch
from pallas_attn.parts.mosaic.approximate import quotient
from pallas_attn.parts.mosaic.exchange import exchange, meet
from pallas_attn.parts.mosaic.matmul import matmul, matmuls
from pallas_attn.parts.mosaic.registers import WGMMA, WIDE, iota, load_per_column, spread
from pallas_attn.parts.mosaic.relabel import relabel
from pallas_attn.parts.mosaic.ring import swizzled
from pallas_attn.parts.mosaic.rows import scatter_rows
from pallas_attn.parts.mosaic.versions import store_small

_HALF = jnp.float16
_SQUARE = (CHUNK, CHUNK)


class _Constants(NamedTuple):
    masks: Any
    sums: Any  # None if the summary is factored.


class _Workspace(NamedTuple):
    """A warpgroup's shared memory. The matrices are float16."""

    keys: Any
    gates: Any  # None if the summary is factored.
    overlaps: Any  # Each key times the earlier ones, its beta and the decays between.
    inverse: Any
    vectors: Any  # Two of 64 float32 numbers.


def summarise(
    options: KdaOptions,
    config: MosaicChunkedConfig,
    operands: KdaOperands,
    chunks: ChunkTable,
    outputs: tuple[Summaries, jax.Array],
) -> tuple[Summaries, jax.Array]:
    """Returns the summaries, and the output with the rows of chunks that do not run filled in."""
    form = config.form
    count = config.num_summarisers
    constants = _Constants(summary.masks(), None if form.factored else summary.sums())
    keys = swizzled((count, CHUNK, form.heads.k_dim), _HALF)
    gates = None if form.factored else keys
    square = swizzled((count, *_SQUARE), _HALF)
    vectors = plgpu.SMEM((count, 2, CHUNK), jnp.float32)
    scratch = (
        jax.tree.map(lambda x: swizzled(x.shape, _HALF), constants),
        plgpu.Barrier(num_arrivals=len(jax.tree.leaves(constants))),
        _Workspace(keys, gates, square, square, vectors),
    )

    def kda_summarise(inputs: Any, outputs: Any, scratch: Any) -> None:
        operands, chunks, constants_gmem = inputs
        constants_smem, loaded, workspaces = scratch
        role = lax.axis_index(launch.ROLE)

        @pl.when(role == 0)
        def _() -> None:
            copy = functools.partial(plgpu.copy_gmem_to_smem, barrier=loaded)
            jax.tree.map(copy, constants_gmem, constants_smem)

        kind = _PerHead if form.factored else _PerChannel
        summariser = kind(options, form, operands, chunks, constants_smem, workspaces, *outputs)
        plgpu.barrier_wait(loaded)
        summariser.run(role * lax.axis_size("cta") + lax.axis_index("cta"))

    return launch.launch_in_place(
        kda_summarise,
        (operands._replace(tokens=as_matrices(operands.tokens)), chunks, constants),
        outputs,
        scratch=scratch,
        grid={"cta": options.target.num_sms},
        num_roles=count,
        target=options.target,
    )


class _Task(NamedTuple):
    chunk: jax.Array
    head: jax.Array  # The first of its value heads.
    rows: ChunkRows
    scratch_rows: ChunkRows


@dataclasses.dataclass(frozen=True)
class _Summariser:
    """What both kinds of decay share.

    Channels of q, k and g are relabelled alike between WIDE and WGMMA. No product over them cares.
    """

    options: KdaOptions
    form: SummaryFormat
    inputs: KdaOperands
    chunks: ChunkTable
    constants_smem: _Constants
    smem: _Workspace
    summaries_gmem: Summaries
    out_gmem: Any

    def summarise(self, task: _Task) -> None:
        raise NotImplementedError

    def run(self, worker: jax.Array) -> None:
        num_workers = lax.axis_size("cta") * lax.axis_size(launch.ROLE)
        num_tasks = self.chunks.count[()] * (self.form.heads.num_v_heads // self._task_heads)

        @pl.loop(0, cdiv(jnp.maximum(num_tasks - worker, 0), num_workers))
        def _(i: jax.Array) -> None:
            task = self._find(worker + i * num_workers)
            runs = self.chunks.runs[task.chunk]
            own = self._with_own_workspace(i)
            lax.cond(runs, lambda: own.summarise(task), lambda: self._fill(task))

    def _with_own_workspace(self, step: jax.Array) -> "_Summariser":
        """Addresses that seem to change with each step are not all kept in registers."""
        zero = step >> 30
        own = jax.tree.map(lambda ref: ref.at[lax.axis_index(launch.ROLE) + zero], self.smem)
        constants = jax.tree.map(lambda ref: ref.at[pl.ds(zero, ref.shape[0])], self.constants_smem)
        return dataclasses.replace(self, smem=own, constants_smem=constants)

    @property
    def _task_heads(self) -> int:
        return self.form.heads.group if self.form.factored else 1

    @property
    def _interpret(self) -> bool:
        return self.options.target.interpret

    def _find(self, number: jax.Array) -> _Task:
        chunk, head = divide(number * self._task_heads, self.form.heads.num_v_heads)
        rows = ChunkRows(self.chunks.first_row[chunk], self.chunks.length[chunk], self._interpret)
        scratch_rows = dataclasses.replace(rows, first=rows.first - self.chunks.origin[()])
        return _Task(chunk, head, rows, scratch_rows)

    def _fill(self, task: _Task) -> None:
        spans = self.form.heads.v_dim // SPAN
        tile = jnp.full((CHUNK, SPAN), self.chunks.filler[task.chunk].astype(self.out_gmem.dtype))

        @pl.loop(0, self._task_heads * spans)
        def _(i: jax.Array) -> None:
            columns = self.out_gmem.at[:, pl.ds((task.head * spans + i) * SPAN, SPAN)]
            task.rows.store(columns, plgpu.layout_cast(tile, WIDE), WIDE)

    def _load_q_and_k(self, task: _Task) -> list[jax.Array]:
        refs = head_columns(self.options, self.inputs.tokens, task.head)[:2]
        return [self._load(task, ref) for ref in refs]

    def _load(self, task: _Task, columns_gmem: Any) -> jax.Array:
        return self._to_wgmma(task.rows.load(columns_gmem, WIDE))

    def _to_wgmma(self, x: jax.Array) -> jax.Array:
        return relabel(x, WIDE, WGMMA, interpret=self._interpret)

    def _to_wide(self, x: jax.Array) -> jax.Array:
        return relabel(x, WGMMA, WIDE, interpret=self._interpret)

    def _log2_decay(self, x: jax.Array, head: jax.Array, layout: Any) -> jax.Array:
        rate = jnp.exp(self.inputs.parameters.A_log[head].astype(jnp.float32))
        divide = functools.partial(quotient, layout=layout, interpret=self._interpret)
        return self.options.activations.log_decay(x, rate, divide) * LOG2E

    def _mask(self, which: Any) -> jax.Array:
        return plgpu.load(self.constants_smem.masks.at[which], layout=WGMMA)

    def _store_keys(self, k: jax.Array) -> Any:
        """Returns them as the right operand of a product over the channels."""
        self.smem.keys[...] = k
        plgpu.commit_smem()
        return self.smem.keys.transpose((1, 0))

    def _join(self, inverse: jax.Array, level: jax.Array) -> jax.Array:
        """Makes the inverses of pairs of runs from those of the runs, by block substitution.

        The caller has stored the overlaps, and no warp still reads the stored inverse.
        """
        self.smem.inverse[...] = inverse
        plgpu.commit_smem()
        across = matmul(inverse, self.smem.overlaps).astype(_HALF) * self._mask(level)
        return inverse - matmul(across, self.smem.inverse).astype(_HALF)

    def _store_tile(
        self, task: _Task, head: jax.Array, tile: int, x: jax.Array, layout: Any
    ) -> None:
        tiles_gmem = self.summaries_gmem.tiles
        task.scratch_rows.store(tiles_gmem.at[head, tile], x.astype(tiles_gmem.dtype), layout)

    def _store_spans(self, task: _Task, head: jax.Array, first: int, x: jax.Array) -> None:
        x = self._to_wide(x.astype(self.summaries_gmem.tiles.dtype))
        for i in range(self.form.spans):
            self._store_tile(task, head, first + i, x[:, i * SPAN : (i + 1) * SPAN], WIDE)

    def _store_inverse(self, task: _Task, head: jax.Array, inverse: jax.Array) -> None:
        """Beta comes in last, since float16 would lose a small one. It is the first vector."""
        inverse = inverse.astype(jnp.float32)
        inverse *= load_per_column(WGMMA, self.smem.vectors.at[0], inverse)
        self._store_tile(task, head, self.form.inverse, inverse, WGMMA)


def _normalise(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns unit rows in float16, and what made them so."""
    x = x.astype(jnp.float32)
    factor = inverse_norm(x)
    return lax.optimization_barrier(_by_row(x, factor).astype(_HALF)), factor


def _by_row(x: jax.Array, factor: jax.Array) -> jax.Array:
    return x * spread(WGMMA, factor.astype(x.dtype), x)


class _PerChannel(_Summariser):
    def summarise(self, task: _Task) -> None:
        raw_q, raw_k = self._load_q_and_k(task)
        b = task.rows.load_column(self.inputs.tokens.b, task.head, WGMMA)
        a = task.rows.load(self._gate_columns(task), WIDE)
        q, _ = _normalise(raw_q)
        k, k_factor = _normalise(raw_k)
        gates = self._activate_gates(task, a)
        beta = self.options.activations.beta(b.astype(jnp.float32))
        meet(interpret=self._interpret)  # Every warp has read the last task's gates and beta.
        self.smem.gates[...] = gates
        store_small(self.smem.vectors.at[0], beta)
        plgpu.commit_smem()

        def add_level(level: jax.Array, so_far: tuple[jax.Array, jax.Array]) -> Any:
            inverse, scores = so_far
            decays = self._decays(level).astype(_HALF)
            columns = self._store_keys(k * decays)
            overlaps, across = matmuls((self.smem.keys, columns), (q * decays, columns))
            self.smem.overlaps[...] = _by_row(overlaps, beta).astype(_HALF)
            scores += across.astype(_HALF) * self._mask(level)
            return self._join(inverse, level), scores

        identity = self._mask(summary.DIAGONAL)
        inverse, scores = lax.fori_loop(0, LEVELS, add_level, (identity, identity * 0))
        own = (q * k).astype(jnp.float32).sum(1)  # Before the levels, this spills.
        scores += _by_row(self._mask(summary.DIAGONAL), own)
        self._store_tile(task, task.head, self.form.scores, scores.astype(jnp.float32), WGMMA)
        self._store_inverse(task, task.head, inverse)

        through = self._decays(summary.THROUGH)
        self._store_last_row(task, through)
        self._store_decayed(task, self.form.q_in, q, through)
        keys, factor = k, None
        if raw_k.dtype == _HALF:  # Rounded twice, they would add a tenth to the state's error.
            _, k_gmem, _ = head_columns(self.options, self.inputs.tokens, task.head)
            keys, factor = self._load(task, k_gmem), k_factor
        self._store_decayed(task, self.form.k_in, keys, through, factor)
        self._store_decayed(task, self.form.k_out, keys, self._decays(summary.AFTER), factor)

    def _gate_columns(self, task: _Task) -> Any:
        size = self.form.heads.k_dim
        return self.inputs.tokens.a.at[:, pl.ds(task.head * size, size)]

    def _activate_gates(self, task: _Task, a: jax.Array) -> jax.Array:
        """Returns the log-decays as `summary.sums` takes them, with 0 past the chunk's end."""
        a = a.astype(jnp.float32)
        bias = load_per_column(WIDE, self.inputs.parameters.dt_bias.at[task.head], a)
        g = self._log2_decay(self._to_wgmma(a + bias.astype(jnp.float32)), task.head, WGMMA)
        units = task.rows.live(WGMMA).astype(jnp.float32) * (1 / summary.GATE_UNIT)
        return _by_row(jnp.maximum(g, summary.STRONGEST_GATE), units).astype(_HALF)

    def _decays(self, which: Any) -> jax.Array:
        return jnp.exp2(matmul(self.constants_smem.sums.at[which], self.smem.gates))

    def _store_decayed(
        self, task: _Task, first: int, x: jax.Array, decays: jax.Array, factor: Any = None
    ) -> None:
        x = lax.optimization_barrier(x)  # Or its float32 form would be kept for its next use.
        x = x.astype(jnp.float32) * decays
        self._store_spans(task, task.head, first, x if factor is None else _by_row(x, factor))

    def _store_last_row(self, task: _Task, decays: jax.Array) -> None:
        index = iota((CHUNK,), 0, WIDE.reduce(1))
        rows = jnp.where(index == CHUNK - 1, index * 0 + task.head, -1)
        factors_gmem = self.summaries_gmem.factors.at[task.chunk]
        scatter_rows(factors_gmem, rows, self._to_wide(decays), WIDE, interpret=self._interpret)


class _PerHead(_Summariser):
    def summarise(self, task: _Task) -> None:
        last_head = task.head + self._task_heads - 1

        def load_gates(head: jax.Array) -> list[jax.Array]:
            return [task.rows.load_column(ref, head, WGMMA) for ref in self.inputs.tokens[3:]]

        raw_q, raw_k = self._load_q_and_k(task)
        first_gates = load_gates(task.head)
        k, k_factor = self._factor(task, self.form.k_in, raw_k)
        columns = self._store_keys(k)
        q, q_factor = self._factor(task, self.form.q_in, raw_q)
        qk = matmul(q, columns)

        def add_head(head: jax.Array, gates: list[jax.Array]) -> list[jax.Array]:
            following = load_gates(jnp.minimum(head + 1, last_head))
            beta = self.options.activations.beta(gates[1].astype(jnp.float32))
            through = self._sum_gates(task, head, gates[0], beta)
            self._store_factors(task, head, through, q_factor, k_factor)
            between = self._decays_between(through)
            self._store_tile(task, head, self.form.scores, qk * between, WGMMA)
            overlaps = _by_row(matmul(self.smem.keys, columns) * between, beta)
            self._store_inverse(task, head, self._invert(overlaps.astype(_HALF)))
            return following

        lax.fori_loop(task.head, last_head + 1, add_head, first_gates)

    def _factor(self, task: _Task, first: int, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Returns unit rows, and what makes the scan's rows so. Unless raw, it stores those."""
        unit, factor = _normalise(x)
        if self.form.raw:
            return unit, factor
        power = lax.bitcast_convert_type(
            lax.bitcast_convert_type(factor, jnp.int32) & summary.EXPONENT_BITS, jnp.float32
        )
        scaled = _by_row(x.astype(jnp.float32), power).astype(x.dtype)

        @pl.loop(task.head, task.head + self._task_heads)
        def _(head: jax.Array) -> None:
            self._store_spans(task, head, first, scaled)

        return unit, factor / power

    def _sum_gates(self, task: _Task, head: jax.Array, a: jax.Array, beta: jax.Array) -> jax.Array:
        """Returns the log-decay through each token. It and beta are left in the vectors."""
        bias = self.inputs.parameters.dt_bias[head].astype(jnp.float32)
        g = self._log2_decay(a.astype(jnp.float32) + bias, head, WGMMA.reduce(1))
        g = jnp.where(task.rows.live(WGMMA), jnp.maximum(g, summary.STRONGEST_HEAD_GATE), 0.0)
        beta_smem, sums_smem = (self.smem.vectors.at[i] for i in range(2))
        exchange((beta_smem, sums_smem), (beta, g), interpret=self._interpret)
        lower = self._mask(summary.LOWER).astype(jnp.float32)
        through = (lower * load_per_column(WGMMA, sums_smem, lower)).sum(1)
        exchange(sums_smem, through, interpret=self._interpret)
        return through

    def _decays_between(self, through: jax.Array) -> jax.Array:
        lower = self._mask(summary.LOWER).astype(jnp.float32)
        earlier = load_per_column(WGMMA, self.smem.vectors.at[1], lower)
        exponents = spread(WGMMA, through, lower) - earlier
        return jnp.exp2(jnp.minimum(exponents, 0.0)) * lower

    def _store_factors(
        self, task: _Task, head: jax.Array, through: jax.Array, q: jax.Array, k: jax.Array
    ) -> None:
        whole = self.smem.vectors[1, CHUNK - 1]
        decays = jnp.exp2(through)
        factors = q * decays, k * decays, k * jnp.exp2(whole - through), decays
        for i, factor in enumerate(factors):
            store_small(
                self.summaries_gmem.factors.at[task.chunk, head, pl.ds(i * CHUNK, CHUNK)], factor
            )

    def _invert(self, overlaps: jax.Array) -> jax.Array:
        self.smem.overlaps[...] = overlaps

        def add_level(level: jax.Array, inverse: jax.Array) -> jax.Array:
            meet(interpret=self._interpret)
            return self._join(inverse, level)

        pairs = self._mask(summary.DIAGONAL) - overlaps * self._mask(0)
        return lax.fori_loop(1, LEVELS, add_level, pairs)
