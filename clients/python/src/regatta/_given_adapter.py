"""Checks a LoRA adapter in `model.init_from` against the job. An adapter's tensors do not record
their scale, so that is read from the adapter_config.json beside them."""

import json
import math
from pathlib import Path
from typing import Any

from regatta._errors import InvalidJob
from regatta._model_files import ADAPTER_CONFIG
from regatta.v1.model_pb2 import Lora, Model

# PEFT's settings that change what an adapter computes, and that `model.lora` does not have.
_FOREIGN_SETTINGS = (
    "rank_pattern",
    "alpha_pattern",
    "use_dora",
    "use_qalora",
    "layer_replication",
    "alora_invocation_tokens",
    "use_bdlora",
    "arrow_config",
    "kasa_config",
)
# If `init_lora_weights` begins with one of these, the adapter fits only base weights that PEFT has
# changed.
_CHANGING_STARTS = ("pissa", "olora", "corda", "astra", "loftq", "lora_ga")


def check_given_adapter(model: Model, init_from: Path) -> None:
    """Raises InvalidJob if the adapter would compute something different in this job."""
    path = init_from.with_name(ADAPTER_CONFIG)
    if not model.HasField("lora") or not path.exists():
        return
    try:
        _check(model.lora, json.loads(path.read_bytes()))
    except (OSError, ValueError, RecursionError) as error:
        raise InvalidJob(f"model.init_from: {path}: {error}") from None


def _check(lora: Lora, config: Any) -> None:
    keys = ("r", "lora_alpha")
    if not isinstance(config, dict) or not all(type(config.get(k)) in (int, float) for k in keys):
        raise ValueError("it lacks r or lora_alpha, so it is not a LoRA adapter's.")
    foreign = [key for key in _FOREIGN_SETTINGS if config.get(key)]
    if config.get("peft_type") != "LORA":
        foreign.insert(0, "peft_type")
    if str(config.get("init_lora_weights")).lower().startswith(_CHANGING_STARTS):
        foreign.append("init_lora_weights")
    if foreign:
        raise ValueError(
            f"its {foreign[0]} is {json.dumps(config.get(foreign[0]))}, which model.lora cannot "
            "follow. Merge it into its base with PEFT, and name that folder in model.pretrained."
        )
    rank, alpha = config["r"], config["lora_alpha"]
    scaling = "sqrt_rank" if config.get("use_rslora") else "rank"
    # The coordinator has yet to give the job its defaults.
    own_rank = lora.ranks[0] if lora.ranks else 8
    own_scale = _scale(lora.alpha or 16, own_rank, lora.scaling or "sqrt_rank")
    scale = _scale(alpha, rank, scaling)
    if rank != own_rank or not math.isclose(scale, own_scale, rel_tol=1e-6):
        raise ValueError(
            f"the adapter has the rank {rank} and the scale {scale:g}, but the job has {own_rank} "
            f'and {own_scale:g}. In model.lora, set "ranks": [{rank}], "alpha": {alpha}, '
            f'"scaling": "{scaling}".'
        )


def _scale(alpha: float, rank: int, scaling: str) -> float:
    return alpha / (max(rank, 1) if scaling == "rank" else math.sqrt(max(rank, 1)))
