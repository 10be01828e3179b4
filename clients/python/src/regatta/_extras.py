"""The libraries that only some features need."""

from importlib.util import find_spec


def missing_extra(extra: str, *modules: str) -> str | None:
    """What to tell the user, if one of the extra's modules is not installed."""
    for module in modules:
        if find_spec(module) is None:
            return f'{module} is not installed. Run: pip install "regatta-train[{extra}]"'
    return None
