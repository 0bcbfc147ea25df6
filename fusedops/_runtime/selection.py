"""Chooses among backends, and keeps the reasons against the others."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import TypeVar

from . import settings

T = TypeVar("T")


class KernelUnavailable(RuntimeError):
    """A kernel could not be compiled or loaded. Another backend may still serve the call."""


_warned: set[str] = set()


@dataclass
class Selection:
    """The backends considered for one direction of one call, most preferred first."""

    subject: str
    objections: dict[str, list[str]]
    forced_by: str = ""

    @classmethod
    def among(
        cls,
        subject: str,
        preference: Iterable[str],
        override: settings.Override,
        objections: Callable[[str], list[str]],
    ) -> Selection:
        found = {
            name: ["disabled by FUSEDOPS_DISABLE"] if name in override.disabled else objections(name)
            for name in override.forced or preference
        }
        return cls(subject, found, override.source)

    @property
    def able(self) -> list[str]:
        return [name for name, reasons in self.objections.items() if not reasons]

    @property
    def chosen(self) -> str | None:
        return next(iter(self.able), None)

    def require(self) -> str:
        if self.chosen is not None:
            return self.chosen
        if self.forced_by:
            raise ValueError(f"No backend chosen by {self.forced_by} can serve {self.subject}\n{self.report()}")
        raise NotImplementedError(f"No operator found for {self.subject}\n{self.report()}")

    def report(self) -> str:
        def verdict(name: str, reasons: list[str]) -> str:
            return "; ".join(reasons) or ("chosen" if name == self.chosen else "able, but not preferred")

        return "\n".join(f"  {name}: {verdict(name, reasons)}" for name, reasons in self.objections.items())

    def build(self, plan: Callable[[str], T]) -> T:
        """Plans with the first able backend whose kernels can be had."""
        while True:
            name = self.require()
            try:
                built = plan(name)
            except KernelUnavailable as error:
                self.objections[name] = [str(error)]
                if self.chosen is not None and name not in _warned:
                    _warned.add(name)
                    warnings.warn(
                        f"fusedops: {self.chosen} serves instead of {name}: {error}", RuntimeWarning, stacklevel=2
                    )
                continue
            if settings.logging_enabled():
                print(f"fusedops: {name} runs {self.subject}", file=sys.stderr)
            return built


def summary(subject: str, selections: Mapping[str, Selection]) -> str:
    lines = [subject]
    for part, selection in selections.items():
        forced = f" (limited by {selection.forced_by})" if selection.forced_by else ""
        lines += [f"{part}: {selection.chosen or 'no backend'}{forced}", selection.report()]
    return "\n".join(lines)
