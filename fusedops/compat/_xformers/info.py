"""`python -m fusedops.info`, under xFormers' names."""

from __future__ import annotations

from fusedops.info import main as print_info

from .ops.common import OPERATORS_REGISTRY

__all__ = ["get_features_status", "print_info"]


def get_features_status() -> dict[str, str]:
    return {
        f"{op.OPERATOR_CATEGORY}.{op.NAME}": "available" if op.is_available() else "unavailable"
        for op in OPERATORS_REGISTRY
    }


if __name__ == "__main__":
    print_info()
