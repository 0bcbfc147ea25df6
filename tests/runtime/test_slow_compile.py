"""A slow compile is explained once."""

from fusedops._runtime import compiler


def test_only_the_first_slow_compile_is_reported(monkeypatch, capsys):
    monkeypatch.setattr(compiler, "_said", False)
    for kernel, seconds in (("quick", 1.9), ("slow", 2.5), ("slower", 9.0)):
        compiler.note_if_slow(kernel, seconds)
    (line,) = capsys.readouterr().err.splitlines()
    assert "compiling slow took 2.5 s" in line
