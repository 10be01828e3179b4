"""A job's pretrained model: its files, its tokenizer, and the part of it that is trained."""

import copy
import dataclasses
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import peft
import torch
import transformers
from huggingface_hub import errors
from torch import nn

from regatta._attachments import COMPANIONS
from regatta._loop.errors import Unfit
from regatta._loop.run import Run
from regatta._loop.settings import as_python
from regatta._model_files import ADAPTER_CONFIG, CONFIG
from regatta.v1.job_pb2 import JobSpec

# The other ways to start an adapter change its base, which the results would then lack.
_PLAIN_STARTS = (True, False, "gaussian", "orthogonal")


@contextmanager
def explaining(field: str, name: str) -> Iterator[None]:
    """Turns what transformers and `datasets` say of a name that leads nowhere into one line."""
    try:
        yield
    except Exception as error:
        causes: list[BaseException] = [error]
        while (cause := causes[-1].__cause__ or causes[-1].__context__) and cause not in causes:
            causes.append(cause)
        if any(isinstance(c, errors.GatedRepoError) or "is a gated" in str(c) for c in causes):
            raise Unfit(
                f"{field}: {name} is gated. Accept its terms on the hub, and give each worker a "
                "token that may read it, in HF_TOKEN."
            ) from None
        absent = (errors.RepositoryNotFoundError, errors.HFValidationError)
        if any(isinstance(cause, absent) for cause in causes):
            raise Unfit(
                f"{field}: {name} is neither in the worker's data folder nor on the hub. Correct "
                "it, or if it is private, give each worker a token in HF_TOKEN."
            ) from None
        # Any other fault, such as the network's, is worth another try.
        cause = next((c for c in causes[:2] if isinstance(c, ValueError | FileNotFoundError)), None)
        if (
            isinstance(error, Unfit)
            or cause is None
            or isinstance(cause, errors.LocalEntryNotFoundError)
        ):
            raise
        raise Unfit(f"{field}: {name} cannot be opened") from cause


class Adapter(nn.Module):
    """The trained tensors of a PEFT model, under the names that its files give them. The job sees
    nothing else of the model, so nothing else is sent or stored."""

    def __init__(self, model: nn.Module, names: dict[str, str]) -> None:
        """`names` maps each tensor's name in PEFT's files to its name in the model."""
        super().__init__()
        self._set_mode = model.train
        for stored, own in names.items():
            *path, last = stored.split(".")
            holder: nn.Module = self
            for part in path:
                if part not in holder._modules:
                    holder.add_module(part, nn.Module())
                holder = holder.get_submodule(part)
            holder.register_parameter(last, model.get_parameter(own))

    def train(self, mode: bool = True) -> "Adapter":
        self._set_mode(mode)
        return super().train(mode)


class Pretrained:
    """The weights are read last, so that a mistake in the job or its data is found at once."""

    def __init__(self, job: JobSpec, data_dir: Path | None) -> None:
        self._job, self._given = job, job.model.huggingface
        folder = (data_dir or Path()) / self._given.name
        self._folder = folder if folder.is_dir() else None
        if self._folder and self._given.HasField("revision"):
            raise Unfit("model.huggingface.revision: a folder has no revisions. Remove it.")
        self._source = str(self._folder or self._given.name)
        self._revision = self._given.revision or None
        self._lora = self._lora_config() if self._given.HasField("lora") else None
        self.config = self._open(transformers.AutoConfig)
        if type(self.config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
            raise Unfit(
                f"model.huggingface.name: {self._given.name} is a {self.config.model_type}, which "
                "is no causal language model."
            )
        # A branch may move on between two downloads.
        self._revision = self.config._commit_hash or self._revision
        self.tokenizer = self._open(transformers.AutoTokenizer)
        try:
            self.generation = self._open(transformers.GenerationConfig)
        except OSError:
            self.generation = transformers.GenerationConfig.from_model_config(self.config)

    def _open(self, kind: Any, **options: Any) -> Any:
        if kind is not transformers.GenerationConfig:
            options["trust_remote_code"] = False
        with explaining("model.huggingface.name", self._given.name):
            return kind.from_pretrained(self._source, revision=self._revision, **options)

    def _lora_config(self) -> Any:
        settings = as_python(self._given.lora)
        if strays := settings.keys() - {f.name for f in dataclasses.fields(peft.LoraConfig)}:
            raise Unfit(f"model.huggingface.lora: PEFT's LoraConfig has no field {min(strays)!r}.")
        if settings.get("init_lora_weights", True) not in _PLAIN_STARTS:
            raise Unfit(
                "model.huggingface.lora: that init_lora_weights changes the base, and only the "
                'adapter is stored. Use true, "gaussian" or "orthogonal".'
            )
        with explaining("model.huggingface.lora", "it"):
            return peft.LoraConfig(**{"task_type": "CAUSAL_LM"} | settings)

    @property
    def stop_tokens(self) -> list[int]:
        """The tokens at which `generate` ends, or else the tokenizer's end-of-sequence token."""
        stops = self.generation.eos_token_id
        stops = self.tokenizer.eos_token_id if stops is None else stops
        return [] if stops is None else [stops] if isinstance(stops, int) else list(stops)

    def load(self, run: Run, frozen_type: torch.dtype) -> tuple[nn.Module, nn.Module]:
        """The model on the run's device, and what to attach of it."""
        dtype = frozen_type if self._lora else torch.float32
        model = self._open(transformers.AutoModelForCausalLM, dtype=dtype)
        if self._job.model.activation_checkpointing:
            model.gradient_checkpointing_enable({"use_reentrant": False})
        names = {}
        if self._lora:
            with explaining("model.huggingface.lora", "it"):
                model = peft.get_peft_model(model, self._lora)
            names = _stored_names(model)
        # FSDP2 moves only the shards.
        model = run.fully_shard(model if run._session.welcome.sharded else model.to(run.device))
        model = model.to(run.device).train()
        return model, Adapter(model, names) if self._lora else model

    def digest(self) -> int:
        """A digest of the frozen base, by which workers check that they have the same one. Zero
        without LoRA."""
        if self._lora is None:
            return 0
        digest = zlib.crc32(str(self._revision).encode())
        for pattern in ("*.safetensors", "*.bin") if self._folder else ():
            for path in sorted(Path(self._source).glob(pattern)):
                with path.open("rb") as file:
                    while chunk := file.read(1 << 24):
                        digest = zlib.crc32(chunk, digest)
        return digest

    def files(self, model: Any, end_of_turn: int | None) -> dict[str, bytes]:
        """What the results need beside the trained tensors."""
        generation = copy.deepcopy(self.generation)
        ends = dict.fromkeys([*self.stop_tokens, end_of_turn])
        generation.eos_token_id = [token for token in ends if token is not None] or None
        with tempfile.TemporaryDirectory() as folder:
            # GenerationConfig's `save_pretrained` refuses the doubtful settings that many models
            # come with.
            generation.to_json_file(Path(folder) / "generation_config.json")
            self.tokenizer.save_pretrained(folder)
            if self._lora:
                config = copy.copy(model.active_peft_config)
                config.base_model_name_or_path, config.revision = self._given.name, self._revision
                config.inference_mode = True
                config.save_pretrained(folder)
            else:
                model.config.save_pretrained(folder)
            paths = [Path(folder) / name for name in (*COMPANIONS, CONFIG, ADAPTER_CONFIG)]
            return {path.name: path.read_bytes() for path in paths if path.exists()}


def _stored_names(model: Any) -> dict[str, str]:
    trained = {p.data_ptr(): name for name, p in model.named_parameters() if p.requires_grad}
    stored = peft.get_peft_model_state_dict(model, save_embedding_layers=False)
    names = {name: trained[t.data_ptr()] for name, t in stored.items() if t.data_ptr() in trained}
    if lost := set(trained.values()) - set(names.values()):
        raise Unfit(
            f"model.huggingface.lora: these settings train {min(lost)}, which PEFT does not store "
            "as it is. Use plainer ones, or a script of your own."
        )
    return names
