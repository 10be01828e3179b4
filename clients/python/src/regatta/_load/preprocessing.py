"""Prepares samples as a job's training did, and reads a model's outputs."""

import math
import re
import unicodedata
import warnings
from collections.abc import Iterable, Mapping, Sequence, Sized
from functools import partial
from numbers import Real
from typing import Any

import torch
from torch import nn

from regatta.v1.job_pb2 import JobSpec

Column = Mapping[str, Any]

_MISSING = {"", "na", "n/a", "#n/a", "nan", "null", "?", "<na>", "nat"}
_MISSING_NUMBER = {"none", "-", "."}
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?", re.IGNORECASE)


class Preprocessing:
    def __init__(self, job: JobSpec, description: Mapping[str, Any]) -> None:
        """`description` is the content of preprocess.json."""
        self._job, self._description = job, description
        self._table = description.get("table")

    def add_to(self, module: nn.Module) -> None:
        # A TorchScript module takes new attributes in no other way.
        vars(module).update(preprocess=self.inputs_of, predict=partial(self.predict, module))

    def inputs_of(self, samples: Any) -> torch.Tensor:
        """Takes a table as a DataFrame, a dict of columns or a list of dicts. Other samples are an
        array or a tensor, as they were stored."""
        described, own_shape = self._description, self._job.model.torchscript.input_shape
        inputs = self._encode(samples) if self._table else torch.as_tensor(samples)
        shape = described["input_shape"]
        if described.get("channels_last"):
            inputs = inputs.movedim(-1, 1)
        if list(inputs.shape[1:]) != shape and [1, *inputs.shape[1:]] != shape:
            raise ValueError(
                f"the model takes a batch of samples of the shape {shape}, and this has the shape "
                f"{list(inputs.shape)}."
            )
        inputs = inputs.reshape(-1, *shape)
        scaling = described["divide_by"], described["mean"], described["std"]
        # A TorchScript module gets integers as they are, for its embeddings.
        if scaling != (1, [0], [1]) or not self._job.model.HasField("torchscript"):
            mean, std = (torch.tensor(v).view(-1, *[1] * (len(shape) - 1)) for v in scaling[1:])
            inputs = (inputs.float() / scaling[0] - mean) / std
        inputs = inputs.float() if inputs.is_floating_point() else inputs.long()
        return inputs.reshape(-1, *own_shape) if own_shape else inputs

    def predict(self, module: nn.Module, samples: Any) -> list[Any]:
        """Each sample's class, or its numbers in their own units."""
        device = next(module.parameters()).device
        with torch.no_grad():
            outputs = module(self.inputs_of(samples).to(device)).flatten(1).cpu()
        if unsound := (~outputs.isfinite().all(1)).nonzero().flatten().tolist():
            raise ValueError(
                f"the model gives NaN or infinity for sample {unsound[0]}. Look for huge values."
            )
        if self._description.get("targets"):
            target = (self._table or {}).get("target", {})
            values = outputs.sigmoid() if self._job.loss == "bce" else outputs
            return list(
                (values.double() * _spread(target) + target.get("mean", 0)).squeeze(1).tolist()
            )
        labels = (outputs[:, 0] > 0).long() if outputs.shape[1] == 1 else outputs.argmax(1)
        names = self._description.get("class_names")
        return [names[label] if names else label for label in labels.tolist()]

    def _encode(self, table: Any) -> torch.Tensor:
        if isinstance(table, Sequence) and all(isinstance(row, Mapping) for row in table):
            keys = dict.fromkeys(key for row in table for key in row)
            table = {key: [row.get(key) for row in table] for key in keys}
        columns: list[Any] = (
            [table[key] for key in list(table.keys())] if hasattr(table, "keys") else [None]
        )
        if not all(isinstance(cells, Sized) and not isinstance(cells, str) for cells in columns):
            raise TypeError(
                "give the table as a DataFrame, a dict of columns or a list of dicts. "
                "`worker predict` reads files."
            )
        if len({len(cells) for cells in columns}) > 1:
            raise ValueError("the table's columns differ in length.")
        assert self._table is not None
        parts = []
        for column in self._table["columns"]:
            cells = _replaced(table[_key_of(column["name"], table.keys())], column)
            if column.get("categories"):
                parts.append(_one_hot(cells, column))
            else:
                comma = self._table.get("decimal_comma") or self._job.data.csv.decimal == "comma"
                numbers = [_standardised(cell, column, comma) for cell in cells]
                parts.append(torch.tensor(numbers).view(-1, 1))
        return torch.cat(parts, 1)


def _spread(column: Column) -> float:
    return math.sqrt(column.get("variance", 0)) or 1


def _text(cell: object) -> str:
    """The cell as text. A reader such as pandas may have turned the category 1 into 1.0."""
    text = unicodedata.normalize("NFC", "" if cell is None else str(cell)).strip()
    return re.sub(r"^(-?[1-9]\d*|0)\.0{1,2}$", r"\1", text)


def _key_of(name: str, keys: Iterable[Any]) -> Any:
    """A column is found in any letter case, or without a header by its number from 1."""
    keys = list(keys)
    exact = [key for key in keys if isinstance(key, str) and key.strip() == name]
    folded = [key for key in keys if isinstance(key, str) and _text(key).casefold() == name]
    by_place = keys[int(name) - 1 : int(name)] if name.isdecimal() else []
    for found in (exact, folded, by_place):
        if len(found) == 1:
            return found[0]
    raise ValueError(f"the table needs one column {name!r}. It has {keys}.")


def _replaced(cells: Iterable[Any], column: Column) -> list[Any]:
    texts = {entry["cell"]: entry["text"] for entry in column.get("replace", [])}
    return [texts.get(_text(cell), cell) for cell in cells]


def _standardised(cell: Any, column: Column, decimal_comma: bool) -> float:
    text = _text(cell)
    if text.lower() in _MISSING | _MISSING_NUMBER:
        return 0.0
    if not isinstance(cell, Real):
        cell = text.replace(column.get("unit") or " ", "").strip()
        # With a decimal comma, a point might separate thousands, so a cell with one is refused.
        doubtful = decimal_comma and "." in cell
        cell = cell.replace(",", ".") if decimal_comma else cell
        if doubtful or not _NUMBER.fullmatch(cell):
            raise ValueError(f"{text!r} in the column {column['name']!r} is no plain number.")
    return float((float(cell) - column.get("mean", 0)) / _spread(column))


def _one_hot(cells: Sequence[Any], column: Column) -> torch.Tensor:
    words = column["categories"]
    places = {_text(word): place for place, word in enumerate(words)}
    # pandas reads "true" and "TRUE" as a bool.
    caseless = {word.lower(): place for word, place in places.items()}
    inputs = torch.zeros(len(cells), len(words))
    for row, cell in enumerate(cells):
        text = _text(cell)
        place = caseless.get(text.lower()) if isinstance(cell, bool) else places.get(text)
        if place is not None:
            inputs[row, place] = 1
        elif text.lower() in _MISSING:
            continue
        elif text.lower() in caseless:
            known = words[caseless[text.lower()]]
            raise ValueError(
                f"{text!r} in the column {column['name']!r} differs from the model's category "
                f"{known!r} only in letter case. Write it as the model has it."
            )
        else:
            warnings.warn(
                f"the model has not seen {text!r} in the column {column['name']!r}. Such cells "
                "count as missing.",
                stacklevel=1,
            )
    return inputs
