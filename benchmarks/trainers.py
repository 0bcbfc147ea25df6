"""Other people's models and checkpointing, unedited, under a shim and on their own default.

torchtitan 0.2.2, lingua and nanochat must be importable. A shim holds for a whole process, so each contender has one.
"""

from __future__ import annotations

import functools
import multiprocessing
import statistics
import sys
import time
import types
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .results import Row

Loss = Callable[[], Tensor]
Trainer = tuple[nn.Module, Loss]

_VOCABULARY, _END_OF_TEXT, _LAYERS = 8192, 0, 4
_ROUNDS, _STEPS = 15, 2
"""The turns are short, since a launch-bound step follows every change in the CPU's speed."""
_GRADIENT_SAMPLES = 1 << 12


def _tokens(batch: int, length: int, documents: int = 0) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    tokens = torch.randint(1, _VOCABULARY, (batch, length), generator=generator, device="cpu")
    tokens[:, torch.randperm(length, generator=generator, device="cpu")[:documents]] = _END_OF_TEXT
    return tokens.to(torch.get_default_device())


def torchtitan(attention: str, length: int = 8192, width: int = 2048) -> Trainer:
    from torchtitan.config.job_config import ActivationCheckpoint
    from torchtitan.distributed.activation_checkpoint import apply_ac
    from torchtitan.models.llama3 import Transformer, TransformerModelArgs
    from torchtitan.models.llama3.infra.parallelize import _op_sac_save_list

    mask_type = "causal" if attention == "sdpa" else "block_causal"
    sizes = {"dim": width, "n_layers": _LAYERS, "n_heads": 16, "vocab_size": _VOCABULARY, "max_seq_len": length}
    model = Transformer(TransformerModelArgs(**sizes, n_kv_heads=4, attn_type=attention, attn_mask_type=mask_type))
    with torch.no_grad():
        model.init_weights()
    for parameter in model.parameters():  # the buffer of rotations is complex, and must stay so
        parameter.data = parameter.data.bfloat16()
    apply_ac(
        model, ActivationCheckpoint(mode="selective", selective_ac_option="op"), op_sac_save_list=_op_sac_save_list
    )
    tokens, tokenizer = _tokens(1, length, documents=7), types.SimpleNamespace(eos_id=_END_OF_TEXT)

    def loss() -> Tensor:
        masks = None if attention == "sdpa" else model.get_attention_masks(tokens, tokenizer)
        return F.cross_entropy(model(tokens, attention_masks=masks)[0].float(), tokens[0].roll(-1))

    return model, loss


def lingua(attention: str, length: int = 4096, width: int = 2048) -> Trainer:
    from apps.main.transformer import LMTransformer, LMTransformerArgs
    from lingua.distributed import get_default_policy
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
    from torch.utils.checkpoint import create_selective_checkpoint_contexts

    arguments = LMTransformerArgs(dim=width, n_layers=_LAYERS, n_heads=16, vocab_size=_VOCABULARY, max_seqlen=length)
    model = LMTransformer(arguments)
    model.init_weights()
    contexts = functools.partial(create_selective_checkpoint_contexts, get_default_policy())
    wrapped, tokens = checkpoint_wrapper(model.bfloat16(), context_fn=contexts), _tokens(2, length)
    return model, lambda: wrapped(tokens, tokens.roll(-1, 1), attn_impl=attention)


def nanochat(length: int = 2048, width: int = 1280) -> Trainer:
    from nanochat.gpt import GPT, GPTConfig

    heads = width // 128
    model = GPT(GPTConfig(length, _VOCABULARY, _LAYERS, heads, heads, width))
    model.init_weights()
    for block in model.transformer.h:  # these start as zeros, which would hide attention from the loss
        nn.init.normal_(block.attn.c_proj.weight, std=0.02)
    compiled, tokens = torch.compile(model, dynamic=False), _tokens(8, length)
    return model, lambda: compiled(tokens, tokens.roll(-1, 1))


def _offer_flash3_as_hub_kernel() -> None:
    """nanochat's default downloads FlashAttention-3. xFormers' build of it stands in."""
    import xformers.ops as xops

    def flash_attn_func(q: Tensor, k: Tensor, v: Tensor, causal: bool, window_size: tuple[int, int]) -> Tensor:
        left = window_size[0]
        masks = xops.fmha.attn_bias
        is_full = left < 0 or left >= q.shape[1]
        mask = masks.LowerTriangularMask() if is_full else masks.LocalAttentionFromBottomRightMask(left, 0)
        return xops.memory_efficient_attention(q, k, v, mask, op=(xops.fmha.flash3.FwOp, xops.fmha.flash3.BwOp))

    kernel = types.SimpleNamespace(flash_attn_interface=types.SimpleNamespace(flash_attn_func=flash_attn_func))
    sys.modules["kernels"] = types.SimpleNamespace(get_kernel=lambda _: kernel, has_kernel=lambda _: True)  # type: ignore[assignment]


class Case(NamedTuple):
    build: Callable[[], Trainer]
    shim: str
    prepare_default: Callable[[], None] | None = None


CASES = {
    "torchtitan's Llama, causal": Case(functools.partial(torchtitan, "sdpa"), "sdpa"),
    "torchtitan's Llama, documents on flex": Case(functools.partial(torchtitan, "flex"), "flex"),
    "torchtitan's Llama, varlen": Case(functools.partial(torchtitan, "varlen"), "sdpa"),
    "lingua on xFormers": Case(functools.partial(lingua, "fmha"), "xformers"),
    "lingua on PyTorch's attention": Case(functools.partial(lingua, "sdpa"), "sdpa"),
    "nanochat, compiled": Case(nanochat, "kernels", _offer_flash3_as_hub_kernel),
}


def _contend(title: str, is_ours: bool, parent: Connection) -> None:
    """Sends the first step's seconds, loss and gradients. Then it times some steps whenever it is asked."""
    from fusedops import compat

    case = CASES[title]
    if is_ours:
        compat.install(case.shim)
    elif case.prepare_default:
        case.prepare_default()
    torch.manual_seed(0)
    with torch.device("cuda"):
        model, loss = case.build()
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)

    def step() -> tuple[float, Tensor]:
        optimizer.zero_grad()
        torch.cuda.synchronize()
        started = time.perf_counter()
        (value := loss()).backward()
        optimizer.step()
        torch.cuda.synchronize()
        return time.perf_counter() - started, value

    seconds, value = step()
    grads = [p.grad.flatten() for p in model.parameters() if p.grad is not None]
    samples = torch.cat([grad[:: max(len(grad) // _GRADIENT_SAMPLES, 1)].float() for grad in grads]).tolist()
    step()
    torch.cuda.empty_cache()
    parent.send((seconds, value.item(), samples))
    while parent.recv():
        step()
        parent.send([step()[0] * 1e6 for _ in range(_STEPS)])
        torch.cuda.empty_cache()


def start(title: str) -> dict[str, Connection]:
    context, pipes = multiprocessing.get_context("spawn"), {}
    for name in ("auto", "default"):
        pipes[name], theirs = context.Pipe()
        context.Process(target=_contend, args=(title, name == "auto", theirs)).start()
        theirs.close()
    return pipes


def measure(title: str, pipes: dict[str, Connection], first_steps: list[Any]) -> Row:
    (our_seconds, our_loss, ours), (their_seconds, their_loss, theirs) = first_steps
    distance = (torch.tensor(ours) - torch.tensor(theirs)).norm() / torch.tensor(theirs).norm()
    if not (abs(our_loss - their_loss) < 0.01 and distance < 0.05):
        raise AssertionError(f"{title}: losses {our_loss} and {their_loss}, gradients {distance:.3f} apart")
    times: dict[str, list[float]] = {name: [] for name in pipes}
    for _ in range(_ROUNDS):
        for name, pipe in pipes.items():
            pipe.send(True)
            times[name] += pipe.recv()
    for pipe in pipes.values():
        pipe.send(False)
    facts = f"first step {our_seconds:.0f} s against {their_seconds:.0f}, gradients {distance:.1%} apart"
    return Row("step", f"{title}: {facts}", {name: statistics.median(taken) for name, taken in times.items()})


def rows() -> Iterator[Row]:
    """All contenders compile at once, and none is timed until all have finished."""
    pipes = {title: start(title) for title in CASES}
    first_steps = {title: [pipe.recv() for pipe in own.values()] for title, own in pipes.items()}
    for title in CASES:
        yield measure(title, pipes[title], first_steps[title])
