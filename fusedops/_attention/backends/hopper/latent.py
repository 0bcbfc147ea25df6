"""Plans and launches `csrc/fmha/latent/`."""

from __future__ import annotations

import ctypes as C
import functools

import torch

from ...._runtime import launch, params, torch_private
from ...._runtime.compiler import Constants, Variant
from ...._runtime.device import HOPPER
from ...._runtime.params import FLOAT, INT, TENSOR_MAP, fields
from ...call import Call, Forward, Kernel, Outputs
from ...latent import JOINED, ROTARY_DIM, VALUE_DIM
from ...problem import Problem
from . import jobs, modifiers, tuning
from .estimates import Tiling, memory_clocks
from .modifiers import Flags
from .operands import ELEMENTS, Strided, map_layout

_ROWS, _KEYS, _THREADS = 64, 64, 512
_KEY_BYTES = 2 * (VALUE_DIM + ROTARY_DIM)
_POINTERS = ("q.data", "values.data", "rotary.data", "table.pages", *jobs.Schedule.POINTERS, *jobs.Results.POINTERS)


class _Params(C.Structure):
    _fields_ = fields(
        value_runs=TENSOR_MAP,
        rotary_runs=TENSOR_MAP,
        q=Strided,
        values=Strided,
        rotary=Strided,
        results=jobs.Results,
        schedule=jobs.Schedule,
        table=jobs.PageTable,
        sequences=INT,
        first_scratch=INT,
        scale_log2=FLOAT,
    )


def job_shape(invariant: bool = False, planning: jobs.Planning = jobs.Planning.ON_DEVICE) -> jobs.JobShape:
    return jobs.JobShape(_ROWS, _KEYS, invariant, planning, groups_per_row=2)


@functools.cache
def variant(dtype: torch.dtype, paged: bool, shape: jobs.JobShape, flags: Flags = modifiers.PLAIN) -> Variant:
    constants: Constants = (
        ("ELEMENT", ELEMENTS[dtype]),
        ("PAGED", paged),
        ("SHARED_BYTES", HOPPER.shared_bytes),
        *jobs.result_constants(dtype, VALUE_DIM, flags),
        *shape.constants(),
        *flags.constants(),
    )
    return Variant("fmha/latent/kernel.cu", "fusedops_fmha_latent", constants, (params.header(_Params),))


def _fit(start: launch.Launch, problem: Problem) -> None:
    arguments, (q, k, v) = start.arguments, problem.operands
    arguments.q.set(q.strides)
    arguments.values.set(v.strides)
    arguments.rotary.set(k.strides)
    arguments.results.fit(problem)
    arguments.table.fit(problem)
    arguments.schedule.fit(problem, _ROWS)
    arguments.sequences = problem.sequences
    keys = (problem.batch, problem.kv_len, problem.kv_heads)
    values = map_layout((*keys, VALUE_DIM), v.strides, False, jobs.RUN_KEYS, 64)
    rotary = map_layout((*keys, ROTARY_DIM), k.strides, False, jobs.RUN_KEYS, 64)
    start.set_maps({"value_runs": values, "rotary_runs": rotary})


def plan(problem: Problem, listed: jobs.Listed | None = None) -> Kernel[Forward]:
    device, flags = problem.device.ordinal, Flags.of(problem, backward=False)
    costs = jobs.Costs(
        block_tile=tuning.LATENT_TILE_CLOCKS,
        least_tile=tuning.LATENT_TILE_CLOCKS,
        narrow_tile=tuning.LATENT_NARROW_TILE_CLOCKS,
        memory_tile=memory_clocks(problem.device, _KEYS * _KEY_BYTES),
        job=tuning.LATENT_JOB_CLOCKS,
        partial_row=VALUE_DIM * tuning.CLOCKS_PER_PARTIAL_FLOAT,
        merge=tuning.MERGE_CLOCKS,
    )
    shape = job_shape(problem.deterministic, jobs.planning_for(problem, listed))
    kernel = launch.load(variant(problem.dtype, problem.table_width > 0, shape, flags), device)
    planned = jobs.Jobs(problem, kernel, problem.band, shape, Tiling(1, _KEYS), flags, costs)
    planned.schedule.shares_keys = listed is not None and listed.shares_keys
    start = launch.Launch(
        kernel,
        _Params(
            schedule=planned.schedule,
            table=jobs.PageTable.of(problem),
            first_scratch=planned.first_scratch,
            scale_log2=modifiers.scale_log2(problem),
        ),
        blocks=planned.blocks,
        threads=_THREADS,
        pointers=_POINTERS,
        sources={"value_runs": "values", "rotary_runs": "rotary"},
        dependent=True,
        fit=_fit,
    )
    rotary_offset = 2 * VALUE_DIM if problem.latent == JOINED else 0

    def run(problem: Problem, call: Call, out: torch.Tensor | None = None) -> Outputs:
        outputs, _workspace, addresses = planned.allocate(problem, call, out)
        addresses["q"], addresses["values"] = call.q.data_ptr(), call.v.data_ptr()
        addresses["rotary"] = call.k.data_ptr() + rotary_offset
        if flags.sinks:
            alive = modifiers.tensors(call.modifiers, None)
            addresses |= launch.addresses_of(alive)
        planned.launch_around(start, torch_private.current_stream(device), addresses, problem)
        return outputs

    return Kernel.resizable(lambda member: functools.partial(run, member), problem)
