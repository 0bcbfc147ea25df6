"""The demo learns, and the code in the docs runs."""

import os
import re
import subprocess
import sys

import pytest

from benchmarks import report
from tests.support import ROOT


def test_demo_learns_as_pytorch_does():
    command = [sys.executable, "examples/train_gpt.py", "--device", "cpu", "--steps", "15"]
    printed = subprocess.check_output(command, cwd=ROOT, text=True, env=os.environ | {"PYTHONPATH": str(ROOT)})
    ours, theirs = ([float(x) for x in line.split()[1:3]] for line in printed.splitlines()[-2:])
    assert "torch forward, torch backward" in printed
    assert ours == pytest.approx(theirs, abs=0.01) and ours[1] < ours[0] - 1


def test_stochastic_depth_matches_plain_pytorch():
    command = [sys.executable, "examples/stochastic_depth.py"]
    printed = subprocess.check_output(command, cwd=ROOT, text=True, env=os.environ | {"PYTHONPATH": str(ROOT)})
    ours, theirs = (float(line.split()[2]) for line in printed.splitlines())
    assert ours == pytest.approx(theirs, rel=1e-3)


def test_a_relative_bias_is_learned_and_agrees_with_pytorch():
    command = [sys.executable, "examples/video_attention.py"]
    printed = subprocess.check_output(command, cwd=ROOT, text=True, env=os.environ | {"PYTHONPATH": str(ROOT)})
    first, last, ours, theirs = map(float, re.findall(r"loss (\S+)", printed))
    assert ours < last < first / 2 and ours == pytest.approx(theirs, rel=1e-3)


def test_sparse_mlp_learns(tmp_path):
    command = [
        sys.executable,
        "examples/sparse_mlp.py",
        "--device",
        "cpu",
        "--steps",
        "40",
        "--plot",
        tmp_path / "a.svg",
    ]
    printed = subprocess.check_output(command, cwd=ROOT, text=True, env=os.environ | {"PYTHONPATH": str(ROOT)})
    losses = [
        [float(x) for x in re.search(r"loss (\S+) -> (\S+)", line).groups()] for line in printed.splitlines()[-3:]
    ]
    assert all(last < first - 1 for first, last in losses)
    assert "2:4 weights" in (tmp_path / "a.svg").read_text()


def test_an_indexer_warms_up_and_the_model_trains_sparsely(tmp_path):
    command = [sys.executable, "examples/train_sparse_attention.py", "--device", "cpu", "--plot", tmp_path / "a.svg"]
    printed = subprocess.check_output(command, cwd=ROOT, text=True, env=os.environ | {"PYTHONPATH": str(ROOT)})
    losses = [list(map(float, re.findall(r"\d\.\d+", line))) for line in printed.splitlines()[:4]]
    _, warming_up, dense, sparse = losses
    assert warming_up[3] < warming_up[2] / 2
    assert sparse[1] < sparse[0] and sparse[1] < dense[1] + 0.1
    assert "milliseconds a step" in (tmp_path / "a.svg").read_text()


def test_a_pretrained_model_is_pruned_tuned_and_served():
    options = ["--model", "distilbert/distilgpt2", "--device", "cpu", "--steps", "2", "--batch", "2", "--length", "64"]
    command = [sys.executable, "examples/prune_language_model.py", *options, "--batches", "2", "--new-tokens", "2"]
    command.append("--control")
    printed = subprocess.check_output(command, cwd=ROOT, text=True, env=os.environ | {"PYTHONPATH": str(ROOT)})
    rows = re.findall(r"^(\S.*?) +perplexity +(\S+) +(\S+) MB", printed, re.MULTILINE)
    perplexity = {stage: float(number) for stage, number, _ in rows}
    megabytes = {stage: float(number) for stage, _, number in rows}
    assert perplexity["dense"] < perplexity["pruned"] < perplexity["by input norms"] < perplexity["by magnitude"]
    assert perplexity["fine-tuned"] < perplexity["pruned"]
    assert perplexity["loaded"] == perplexity["frozen"] == pytest.approx(perplexity["fine-tuned"], rel=1e-3)
    assert megabytes["frozen"] < 0.8 * megabytes["dense"]


@pytest.mark.parametrize(
    "page",
    [
        "README.md",
        "docs/attention.md",
        "docs/backends.md",
        "docs/flash_attn.md",
        "docs/flex.md",
        "docs/indexing.md",
        "docs/sparse_attention.md",
        "docs/sparsity.md",
        "docs/inference.md",
        "docs/integrations.md",
    ],
)
def test_code_in_the_docs(page):
    blocks, names = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL), {}
    assert blocks
    for block in blocks:
        exec(block, names)


def test_generation_from_pages_equals_a_plain_loop():
    command = [sys.executable, "examples/generate.py", "--steps", "30"]
    printed = subprocess.check_output(command, cwd=ROOT, text=True, env=os.environ | {"PYTHONPATH": str(ROOT)})
    assert "all 300 tokens equal" in printed


def test_the_tables_in_the_docs_are_the_saved_results():
    for page in report.PAGES:
        assert report.render(page.read_text()) == page.read_text()


def test_the_long_context_loss_does_not_depend_on_the_ranks():
    def losses(ranks):
        launcher = ["-m", "torch.distributed.run", "--nproc-per-node", str(ranks), "--rdzv-backend", "c10d"]
        launcher += ["--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1"]
        example = ["examples/train_long_context.py", "--device", "cpu", "--tokens", "1024", "--steps", "4"]
        environment = os.environ | {"PYTHONPATH": str(ROOT), "GLOO_SOCKET_IFNAME": "lo"}
        printed = subprocess.check_output([sys.executable, *launcher, *example], cwd=ROOT, text=True, env=environment)
        return [float(loss) for loss in re.findall(r"loss (\S+)", printed)]

    alone = losses(1)
    assert losses(2) == pytest.approx(alone, abs=2e-3) and alone[3] < alone[0]
