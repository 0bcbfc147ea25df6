import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from fusedops import precompile
from fusedops._runtime import compiler, cubin_cache
from fusedops._runtime.dispatch import KernelUnavailable

VARIANT = compiler.Variant("any.cu", "any", (("SIZE", 1),))


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("FUSEDOPS_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def compiled(monkeypatch):
    seen = []
    monkeypatch.setattr(compiler, "_toolchain_digest", lambda: b"one toolchain")
    monkeypatch.setattr(
        compiler, "compile_variant", lambda variant: (seen.append(variant) or variant.text().encode(), "")
    )
    return seen


def test_an_entry_is_reused_until_its_inputs_change(compiled, monkeypatch):
    other = VARIANT._replace(constants=(("SIZE", 2),))
    assert [compiler.cached_cubin(each) for each in (VARIANT, other, VARIANT)] == [
        each.text().encode() for each in (VARIANT, other, VARIANT)
    ]
    monkeypatch.setattr(compiler, "_toolchain_digest", lambda: b"another")
    compiler.cached_cubin(VARIANT)
    assert compiled == [VARIANT, other, VARIANT]


@pytest.mark.parametrize("damage", [lambda entry: b"", lambda entry: entry[:-1], lambda entry: entry[:-1] + b"?"])
def test_a_damaged_entry_is_rebuilt(compiled, folder, damage):
    cubin = compiler.cached_cubin(VARIANT)
    (entry,) = folder.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert compiler.cached_cubin(VARIANT) == compiler.cached_cubin(VARIANT) == cubin and len(compiled) == 2


def test_an_unwritable_folder_only_costs_time(compiled, folder):
    folder.write_text("a file where the folder should be")
    assert compiler.cached_cubin(VARIANT) == VARIANT.text().encode()
    with pytest.raises(SystemExit, match="FUSEDOPS_CACHE_DIR"):
        precompile.main(["--head-sizes", "64"])


def test_readers_never_see_half_an_entry(folder):
    cubin = os.urandom(1 << 20)
    with ThreadPoolExecutor(8) as pool:
        assert set(pool.map(lambda _: cubin_cache.write("key", cubin) or cubin_cache.read("key"), range(32))) == {cubin}
    assert len(list(folder.iterdir())) == 1


def test_the_size_bound_drops_the_least_used_and_only_our_files(folder, monkeypatch):
    monkeypatch.setattr(cubin_cache, "MAX_BYTES", 3500)
    for key in "abc":
        cubin_cache.write(key, bytes(1000))
    for name in ("theirs.txt", "killed.fusedops-partial"):
        (folder / name).write_bytes(bytes(9000))
    for age, path in enumerate(sorted(folder.iterdir())):
        os.utime(path, (age, age))
    cubin_cache.read("a")
    cubin_cache.write("d", bytes(1000))
    assert sorted(path.stem for path in folder.iterdir()) == ["a", "c", "d", "theirs"]


def test_precompile_fills_the_cache(compiled, folder, capsys):
    for _ in range(2):
        precompile.main(["--head-sizes", "60", "192/128", "512", "576/512", "--dtypes", "bf16"])
    assert len(list(folder.iterdir())) == len(compiled) > 10
    assert f"{len(compiled)} kernels are ready" in capsys.readouterr().out
    with pytest.raises(SystemExit):
        precompile.main(["--head-sizes", "600"])
    assert "'600' is not a head size" in capsys.readouterr().err


def test_a_compile_error_carries_its_cause():
    with pytest.raises(KernelUnavailable, match=r"any\.cu|NVRTC could not be loaded"):
        compiler.cached_cubin(VARIANT)
