"""One dispatcher for all operator families: chooses among backends, and keeps the reasons against the others."""

from __future__ import annotations

import os
import sys
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import torch

from . import settings, torch_private

Runner = Callable[..., Any]


class KernelUnavailable(RuntimeError):
    """A kernel could not be compiled, loaded or started, and has changed nothing. Another backend may still serve."""


def borrowed(function: Runner) -> Runner:
    """Lets the next backend serve if another library's kernel raises, as one does that a build of PyTorch left out.

    `function` must not write to its arguments. Running out of memory is no fault of the kernel's, and stays an error.
    """

    def guarded(*arguments: Any) -> Any:
        try:
            return function(*arguments)
        except (KernelUnavailable, torch.OutOfMemoryError):
            raise
        except (RuntimeError, AttributeError, ImportError, OSError) as error:
            raise KernelUnavailable(f"{type(error).__name__}: {error}") from error

    return guarded


class Override(NamedTuple):
    """What the user has said about backends."""

    forced: tuple[str, ...] = ()
    source: str = ""
    disabled: tuple[str, ...] = ()

    def allows(self, name: str) -> bool:
        return (not self.forced or name in self.forced) and name not in self.disabled


class Family:
    """Operators that share their backends and their overrides."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.backends = settings.BACKEND_NAMES[name]
        self._variables = (f"FUSEDOPS_{name.upper()}_BACKEND", "FUSEDOPS_BACKEND", "FUSEDOPS_DISABLE")
        # For the keys of plans: its value changes whenever those variables do.
        self.environment = torch_private.raw_environment_reader(self._variables)

    def override(self, scoped: str) -> Override:
        """The strongest that names one of the family's backends. `scoped` is from `settings.scoped_names`."""
        if forced := self._own(scoped.split(",")):
            return Override(forced, "fusedops.backend")
        own, general, disable = self._variables
        disabled = settings.parse_names(os.environ.get(disable, ""), disable)
        for variable, allowed in ((own, self.backends), (general, settings.KNOWN)):
            if forced := self._own(settings.parse_names(os.environ.get(variable, ""), variable, allowed)):
                return Override(forced, variable, disabled)
        return Override(disabled=disabled)

    def _own(self, names: Iterable[str]) -> tuple[str, ...]:
        return tuple(name for name in names if name in self.backends)


class Selection:
    """The backends considered for one call, most preferred first. Each is asked only when its answer matters."""

    def __init__(
        self,
        subject: Callable[[], str],
        preference: Iterable[str],
        override: Override,
        objections: Callable[[str], list[str]],
    ) -> None:
        self.subject = subject
        self.forced_by = override.source
        self._names = override.forced or tuple(preference)
        self._ask = objections
        self._objections = {name: ["disabled by FUSEDOPS_DISABLE"] for name in override.disabled}

    def objections(self, name: str) -> list[str]:
        if name not in self._objections:
            self._objections[name] = self._ask(name)
        return self._objections[name]

    @property
    def chosen(self) -> str | None:
        return next((name for name in self._names if not self.objections(name)), None)

    def require(self) -> str:
        if (chosen := self.chosen) is not None:
            return chosen
        if self.forced_by:
            raise ValueError(f"No backend chosen by {self.forced_by} can serve {self.subject()}\n{self.report()}")
        raise NotImplementedError(f"No operator found for {self.subject()}\n{self.report()}")

    def report(self) -> str:
        def verdict(name: str) -> str:
            return "; ".join(self.objections(name)) or ("chosen" if name == self.chosen else "able, but not preferred")

        return "\n".join(f"  {name}: {verdict(name)}" for name in self._names)

    def give_up(self, name: str, error: KernelUnavailable) -> None:
        """Rules out a backend whose kernel failed. Each backend is warned of once."""
        self._objections[name] = [str(error)]
        if self.chosen is not None and name not in _warned:
            _warned.add(name)
            warnings.warn(f"fusedops: {self.chosen} serves instead of {name}: {error}", RuntimeWarning, stacklevel=2)


_warned: set[str] = set()


class Fallback:
    """A call's function, from the first able backend whose kernels work. Call `run`.

    Some kernels are compiled only at their first launch, so the next backend stands by until one call has returned.
    `plan` gets a backend's name and the arguments of the call at hand. It must not capture any tensor, because caches
    keep this object for a long time.
    """

    def __init__(
        self,
        selection: Selection,
        plan: Runner,
        *arguments: Any,
        on_failure: Callable[[str, KernelUnavailable], None] = lambda name, error: None,
    ) -> None:
        self._selection = selection
        self._plan = plan
        self._on_failure = on_failure
        self._planned = self._plan_next(arguments)
        self.run: Runner = self._run_first

    @property
    def backend(self) -> str:
        return self._planned[0]

    def _give_up(self, name: str, error: KernelUnavailable) -> None:
        self._on_failure(name, error)
        self._selection.give_up(name, error)

    def _plan_next(self, arguments: tuple[Any, ...]) -> tuple[str, Runner]:
        while True:
            name = self._selection.require()
            try:
                function = self._plan(name, *arguments)
            except KernelUnavailable as error:
                self._give_up(name, error)
                continue
            if settings.logging_enabled():
                print(f"fusedops: {name} runs {self._selection.subject()}", file=sys.stderr)
            return name, function

    def _run_first(self, *arguments: Any) -> Any:
        while True:
            name, function = self._planned
            try:
                results = function(*arguments)
            except KernelUnavailable as error:
                self._give_up(name, error)
                self._planned = self._plan_next(arguments)
                continue
            self.run = function
            return results


class Explanation:
    """Print it for each backend's verdict.

    Each part of the call is an attribute: the name of the backend that would run it, or None if it would raise.
    """

    def __init__(self, subject: str, parts: Mapping[str, Selection]) -> None:
        self._subject = subject
        self._parts = parts

    def __getattr__(self, part: str) -> str | None:
        if part.startswith("_") or part not in self._parts:
            raise AttributeError(f"this explanation has no part {part!r}")
        return self._parts[part].chosen

    def __repr__(self) -> str:
        lines = [self._subject]
        for part, selection in self._parts.items():
            forced = f" (limited by {selection.forced_by})" if selection.forced_by else ""
            lines += [f"{part}: {selection.chosen or 'no backend'}{forced}", selection.report()]
        return "\n".join(lines)
