"""A job's `data.dataset`, as samples of tokens."""

import collections
import glob
import hashlib
import json
import tempfile
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import datasets

from regatta._loop.errors import Unfit
from regatta.recipes._chats import IGNORED, ChatEncoder
from regatta.recipes._language_model import Pretrained, explaining
from regatta.v1.job_pb2 import JobSpec

# The default length of a sample, unless the model takes fewer tokens.
_SEQUENCE_LENGTH = 2048
# A name with one of these endings is meant as a file, and the hub is not asked for it.
_FILES = (".json", ".jsonl", ".parquet", ".csv", ".tsv", ".txt", ".arrow", ".gz", ".zst")
# Options for reading files: a byte order mark is not part of the text, and a cell such as "None"
# is.
_OPTIONS: dict[str, dict[str, Any]] = {
    ".txt": {"encoding": "utf-8-sig"},
    ".csv": {"keep_default_na": False},
    ".tsv": {"keep_default_na": False},
}
_TOKENS = datasets.List(datasets.Value("int32"))
_FEATURES = datasets.Features(
    input_ids=_TOKENS,
    labels=_TOKENS,
    # Whether the sample's row is held out, and what has been done to it.
    held=datasets.Value("bool"),
    fate=datasets.Value("string"),
    digest=datasets.Value("uint32"),
)
_NOTES = {
    "empty": "rows with nothing to train on are left out: {count}.",
    "cut": "chats are cut to the first {length} tokens, which data.sequence_length sets: {count}.",
    "late": "chats whose assistant speaks only after {length} tokens are left out: {count}.",
}

# From a row to its tokens and their labels.
Encode = Callable[[dict[str, Any]], tuple[list[int], list[int]]]


@dataclass
class Samples:
    """Each sample has `input_ids` and `labels`, and at least one token to predict."""

    train: Any
    test: Any
    # A digest of `train` and `test`.
    version: str
    notes: list[str]
    end_of_turn: int | None


def load_samples(job: JobSpec, model: Pretrained, data_dir: Path | None, shard: int) -> Samples:
    source = job.data.dataset

    def open_rows(field: str, split: str) -> Any:
        path, name, split = (
            text.replace("{shard}", str(shard))
            for text in (getattr(source, field), source.name, split)
        )
        with explaining(f"data.dataset.{field}", path):
            return _open(data_dir or Path(), path, name or None, split)

    tables = [open_rows("path", source.split)]
    if source.test_path or source.test_split:
        field = "test_path" if source.test_path else "path"
        tables.append(open_rows(field, source.test_split or source.split))
    column = source.text or ("messages" if "messages" in tables[0].column_names else "text")
    for table in tables:
        if column not in table.column_names:
            raise Unfit(
                f"data.dataset.text: the data has no column {column!r}. Name the one with its "
                "texts or chats"
            ) from ValueError(f"its columns are {', '.join(table.column_names)}.")

    chats = None
    if not isinstance(tables[0].features[column], datasets.Value):
        chats = ChatEncoder(model.tokenizer, model.stop_tokens)
    length = _length_for(job, model)
    encode = _encoder(column, model, chats)
    tables = [_tokenize(t, column, encode, length, chats is None, job) for t in tables]

    fates = collections.Counter(fate for table in tables for fate in table["fate"][:])
    # The notes leave the site, and a count may be of a single row.
    is_local = job.data.partition.HasField("local")
    notes = [
        note.format(count="some" if is_local else fates[fate], length=length)
        for fate, note in _NOTES.items()
        if fates[fate]
    ]
    train = _part(tables[0], held=False)
    test = _part(tables[0], held=True) if len(tables) == 1 else _part(tables[1], held=False)
    if not len(train):
        raise Unfit(
            "data.dataset: no row is left to train on. A chat needs a turn with the role "
            f'"assistant" within its first {length} tokens, and a text must not be empty.'
        )
    version = str(zlib.crc32(repr([part["digest"][:] for part in (train, test)]).encode()))
    return Samples(train, test, version, notes, chats.end_of_turn if chats else None)


def _open(data_dir: Path, path: str, name: str | None, split: str) -> Any:
    local = data_dir / path
    alone = (local / "state.json").exists()
    if name and (alone or local.is_file() or (local / "dataset_dict.json").exists()):
        raise ValueError("it has no configurations. Remove data.dataset.name.")
    if alone and split != "train":
        raise ValueError(f"it is one table, and has no split {split!r}.")
    if (local / "dataset_dict.json").exists():
        stored = datasets.load_from_disk(local)
        if split not in stored:
            raise ValueError(f"it has no split {split!r}, but {list(stored)}.")
        return stored[split]
    if alone:
        return datasets.load_from_disk(local)
    if local.is_file():
        if local.stat().st_size == 0:
            raise ValueError("it is empty.")
        # `datasets` tells the format by the file's name.
        options = _OPTIONS.get(local.suffix.lower(), {})
        return datasets.load_dataset(
            str(local.parent), data_files=glob.escape(local.name), split=split, **options
        )
    if not local.exists() and (Path(path).suffix.lower() in _FILES or path.count("/") > 1):
        raise FileNotFoundError(f"there is no {local}.")
    return datasets.load_dataset(str(local) if local.exists() else path, name, split=split)


def _length_for(job: JobSpec, model: Pretrained) -> int:
    most = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    if most and job.data.sequence_length > most:
        raise Unfit(f"data.sequence_length: the model takes at most {most} tokens. Lower it.")
    return job.data.sequence_length or min(most or _SEQUENCE_LENGTH, _SEQUENCE_LENGTH)


def _encoder(column: str, model: Pretrained, chats: ChatEncoder | None) -> Encode:
    tokenizer, stops = model.tokenizer, model.stop_tokens
    end = [tokenizer.eos_token_id] if tokenizer.eos_token_id in stops else stops[:1]

    def encode(row: dict[str, Any]) -> tuple[list[int], list[int]]:
        value = row[column]
        if value is None or (isinstance(value, str) and not value.strip()):
            return [], []
        if chats is not None:
            return chats.encode(value, row.get("tools") or None)
        if not isinstance(value, str):
            raise Unfit(f"data.dataset.text: the column {column!r} holds neither text nor chats.")
        ids = tokenizer(value, verbose=False)["input_ids"]
        ids += end * (ids[-1:] != end)
        return ids, ids

    return encode


def _tokenize(
    table: Any, column: str, encode: Encode, length: int, splits_rows: bool, job: JobSpec
) -> Any:
    """With `splits_rows`, a long row becomes several samples. Otherwise it is cut."""
    holdout = job.evaluation.holdout

    def samples_of(rows: dict[str, list[Any]]) -> dict[str, list[Any]]:
        made: dict[str, list[Any]] = {name: [] for name in _FEATURES}
        for values in zip(*rows.values(), strict=True):
            row = dict(zip(rows, values, strict=True))
            ids, labels = encode(row)
            # A row is held out by its content, so that a row and its copies fall on one side, in
            # any order.
            key = hashlib.sha256(json.dumps(row[column], sort_keys=True).encode()).digest()
            held = int.from_bytes(key[:8], "big") < holdout * 2**64
            # A window's first token is the last of the one before, so every token is predicted.
            for at in range(0, max(len(ids) - 1, 1), length - 1) if splits_rows else [0]:
                own = ids[at : at + length], labels[at : at + length]
                fate = "cut" if len(ids) > length and not splits_rows else ""
                if all(label == IGNORED for label in own[1][1:]):
                    fate = "late" if fate else "empty"
                sample = (*own, held, fate, zlib.crc32(repr(own).encode()))
                for name, value in zip(made, sample, strict=True):
                    made[name].append(value)
        return made

    # By default the tokens would be left beside the data or in the cache. The file stays mapped
    # once it is removed.
    with tempfile.TemporaryDirectory() as folder:
        return table.map(
            samples_of,
            batched=True,
            remove_columns=table.column_names,
            features=_FEATURES,
            cache_file_name=f"{folder}/tokens.arrow",
            new_fingerprint="tokens",
        )


def _part(table: Any, held: bool) -> Any:
    rows = enumerate(zip(table["held"][:], table["fate"][:], strict=True))
    return table.select(
        [at for at, (own, fate) in rows if own == held and fate in ("", "cut")], keep_in_memory=True
    )
