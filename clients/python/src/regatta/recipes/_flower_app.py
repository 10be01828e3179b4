"""The Flower app in the current folder."""

import importlib
import os
import sys
from collections.abc import Mapping
from functools import reduce
from pathlib import Path
from typing import Any

import tomli
from flwr.clientapp import ClientApp
from flwr.supercore.logger import update_console_handler
from flwr.supercore.task_identity import TaskIdentity

from regatta._loop.errors import Unfit

_PROJECT = "pyproject.toml"


class App:
    """Attributes:
    client: Its ClientApp.
    server: Its ServerApp, if it has one.
    run_config: Its own settings with the job's, by their dotted names.
    """

    def __init__(self, overrides: Mapping[str, Any]) -> None:
        try:
            project = tomli.loads(Path(_PROJECT).read_text(encoding="utf-8-sig"))
        except ValueError as error:
            raise Unfit(f"model.flower.app: its {_PROJECT} cannot be read: {error}") from None
        app = project.get("tool", {}).get("flwr", {}).get("app", {})
        self.run_config = _overridden(_flat(app.get("config", {})), _flat(overrides))
        components = app.get("components", {})
        if not components.get("clientapp"):
            raise Unfit(
                f"model.flower.app: the app has no client. Name it in its {_PROJECT}, as "
                'clientapp = "package.client_app:app" under [tool.flwr.app.components].'
            )
        # Flower's runtime sets these before an app may make a message.
        TaskIdentity.run_id = TaskIdentity.node_id = TaskIdentity.task_id = 1
        update_console_handler(colored=False)
        sys.path.insert(0, os.getcwd())
        self.client = _load(components["clientapp"])
        if not isinstance(self.client, ClientApp):
            raise Unfit(f"model.flower.app: {components['clientapp']} is no ClientApp.")
        if not self.has_client_fn and not self.handles("train"):
            raise Unfit(
                "model.flower.app: its ClientApp cannot train. Give it a client_fn, or a function "
                "under @app.train()."
            )
        self.server = _load(components["serverapp"]) if components.get("serverapp") else None

    @property
    def has_client_fn(self) -> bool:
        """Whether it is in the NumPyClient's style, and not in the Message API's."""
        return self.client._call is not None

    def handles(self, kind: str) -> bool:
        return f"{kind}.default" in self.client._registered_funcs


def _load(reference: str) -> Any:
    module, _, names = reference.partition(":")
    loaded = importlib.import_module(module)
    try:
        return reduce(getattr, names.split("."), loaded)
    except AttributeError:
        raise Unfit(
            f"model.flower.app: its {_PROJECT} names {reference!r}, and there is no such object."
        ) from None


def _flat(settings: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in settings.items():
        nested = isinstance(value, Mapping)
        flat |= _flat(value, f"{prefix}{name}.") if nested else {prefix + name: value}
    return flat


def _overridden(own: dict[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    for name, value in overrides.items():
        if name not in own:
            raise Unfit(
                f"model.flower.config: the app has no setting {name!r}. It has "
                f"{', '.join(own) or 'none'}."
            )
        if not isinstance(value, bool | int | float | str):
            raise Unfit(f"model.flower.config: {name!r} must be a number, text, true or false.")
        # A job does not tell 1.0 from 1.
        own[name] = float(value) if type(own[name]) is float and type(value) is int else value
    return own
