"""Loads the batches that the host has planned."""

import collections
import itertools
import random
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, IterableDataset, TensorDataset, default_collate

from regatta._loop.digest import digest_of
from regatta._loop.errors import Unfit
from regatta._loop.generators import keeping_generators, seed_generators
from regatta._loop.session import indices_of

_JOBS_OWN = ("shuffle", "sampler", "batch_sampler", "batch_size", "drop_last", "in_order")
# The samples that are digested together, whatever the loader's processes.
_DIGEST_CHUNK = 256


class Key(NamedTuple):
    """Names one batch for a DataLoader to load. `indices` are packed, four bytes for each
    sample."""

    # None for the test data.
    shard: int | None
    indices: bytes
    seed: int
    digest: bool = False


def is_function(dataset: object) -> bool:
    """Whether this is a function from a shard's number to a dataset, rather than a dataset."""
    return (
        callable(dataset)
        and not hasattr(dataset, "__getitem__")
        and not hasattr(dataset, "__iter__")
    )


def length_of(dataset: Any, most: int = 0, tick: Callable[[], object] = lambda: None) -> int:
    """An IterableDataset without a length is counted, up to `most` if that is not zero."""
    if isinstance(dataset, IterableDataset) and not isinstance(dataset, Sized):
        count = 0
        for _ in itertools.islice(dataset, most or None):
            count += 1
            tick()
        return count
    indexed = hasattr(dataset, "__getitem__") or isinstance(dataset, IterableDataset)
    if not indexed or not isinstance(dataset, Sized):
        raise Unfit(
            f"a {type(dataset).__name__} cannot be dealt out by index. Give a dataset with "
            "__len__ and __getitem__, such as a DataLoader's `dataset`."
        )
    return len(dataset)


class Reader:
    """A dataset of whole batches. Each of a loader's processes has a copy."""

    def __init__(self, train: Any, test: Any, collate: Callable[..., Any], seed: int) -> None:
        self._train, self._test, self.collate, self._seed = train, test, collate, seed
        self._made: tuple[int, Any] | None = None

    def dataset(self, shard: int | None) -> Any:
        if shard is None:
            return self._test
        if not is_function(self._train):
            return self._train
        if self._made is None or self._made[0] != shard:
            self._made = None
            seed_generators((self._seed + shard) % 2**64)
            self._made = shard, self._train(shard)
        return self._made[1]

    def __getitem__(self, key: Key) -> Any:
        dataset, indices = self.dataset(key.shard), indices_of(key.indices)
        if type(dataset) is TensorDataset and (key.digest or self.collate is default_collate):
            rows = torch.tensor(indices, device="cpu")
            batch = [tensor[rows] for tensor in dataset.tensors]
            return digest_of(batch, 0) if key.digest else batch
        # Not the step's own seed, or augmentation and dropout would draw the same numbers.
        seed_generators((key.seed + 1) % 2**64)
        if getattr(dataset, "__getitems__", None):
            samples = dataset.__getitems__(indices)
        else:
            samples = [dataset[index] for index in indices]
        return digest_of(samples, 0) if key.digest else self.collate(samples)


def _as_it_is(batch: Any) -> Any:
    return batch


class Feed:
    """Loads batches by their keys, through a DataLoader if the options need one. The loader's
    processes live until the feed is closed."""

    def __init__(self, train: Any, test: Any, seed: int, options: Mapping[str, Any]) -> None:
        if taken := [name for name in _JOBS_OWN if name in options]:
            raise Unfit(
                f"run.batches takes no {taken[0]}, as the job decides which samples make a batch. "
                "Remove it. The batch_size goes into the job, or into regatta.init."
                + " To drop a short batch, call run.skip() and continue."
                * ("drop_last" in taken)
            )
        options = dict(options)
        self.reader = Reader(train, test, options.pop("collate_fn", None) or default_collate, seed)
        self._seed = seed
        self._keys: list[Key] = []
        self._options: dict[str, Any] = {"generator": torch.Generator(), **options}
        self._options |= {"batch_size": None, "collate_fn": _as_it_is}
        parallel = bool(options.get("num_workers"))
        lasting: dict[str, Any] = self._options | {"persistent_workers": parallel}
        loader: Any = DataLoader(
            self.reader,  # type: ignore[arg-type]
            sampler=self._keys,
            **lasting,
        )
        self._loader = loader if parallel or options.get("pin_memory") else None
        self._streams: dict[int | None, _Stream] = {}
        # What the loader is working ahead on, for `load_ahead`.
        self._ahead: collections.deque[Key] = collections.deque()
        self._coming: Iterator[Any] = iter(())

    def load(self, keys: list[Key]) -> Iterator[Any]:
        """Loader processes work ahead through `keys`."""
        if self._loader is None or not keys:
            return map(self.reader.__getitem__, keys)
        self._ahead.clear()
        self._keys[:] = keys
        return iter(self._loader)

    def load_ahead(self, key: Key, forecast: Callable[[], list[Key]]) -> Any:
        """Loads one batch. Loader processes go on to the batches that are likely to follow it."""
        if self._loader is None:
            return self.reader[key]
        if not self._ahead or self._ahead[0] != key:
            keys = [key, *forecast()]
            self._coming = self.load(keys)
            self._ahead.extend(keys)
        self._ahead.popleft()
        return next(self._coming)

    def close(self) -> None:
        self._loader, self._coming, self._streams = None, iter(()), {}

    def is_stream(self, shard: int | None) -> bool:
        return isinstance(self.reader.dataset(shard), IterableDataset)

    def read_stream(self, shard: int | None, epoch: int, position: int, count: int) -> Any:
        """The batch at that position of an IterableDataset."""
        if shard not in self._streams:
            # Persistent processes would keep their random generators' state, which a worker that
            # starts late could not match.
            options: dict[str, Any] = self._options | {"persistent_workers": False}
            loader = DataLoader(self.reader.dataset(shard), **options)
            self._streams[shard] = _Stream(loader, f"{self._seed}/{shard}")
        return self.reader.collate(self._streams[shard].read(epoch, position, count))

    def digest(self, shard: int | None, indices: bytes, tick: Callable[[], object]) -> int:
        """Reads each of those samples once."""
        parts: Iterable[Any]
        if self.is_stream(shard):
            seed_generators(self._seed)
            parts = itertools.islice(self.reader.dataset(shard), len(indices) // 4)
        else:
            chunks = range(0, len(indices), 4 * _DIGEST_CHUNK)
            parts = self.load(
                [Key(shard, indices[at : at + 4 * _DIGEST_CHUNK], at, True) for at in chunks]
            )
        digest = 0
        for part in parts:
            digest = digest_of(part, digest)
            tick()
        return digest


class _Stream:
    """An IterableDataset, read in its own order. Each sample is drawn under a seed of its own, so
    that it is the same whether the ones before it were trained on or passed over."""

    def __init__(self, loader: "DataLoader[Any]", key: str) -> None:
        self._loader, self._key = loader, key
        self._iterator: Iterator[Any] | None = None
        self._epoch = self._next = 0

    def read(self, epoch: int, position: int, count: int) -> Sequence[Any]:
        seed = random.Random(f"{self._key}/{epoch}").getrandbits(62)
        with keeping_generators(torch.device("cpu")):
            if self._iterator is None or epoch != self._epoch or position < self._next:
                seed_generators(seed)
                # Loader processes get their seeds from this generator.
                self._loader.generator = torch.Generator().manual_seed(seed)
                self._iterator, self._epoch, self._next = iter(self._loader), epoch, 0
            taken = []
            for at in range(self._next, position + count):
                seed_generators(seed + 1 + at)
                sample = list(itertools.islice(self._iterator, 1))
                if not sample:
                    raise Unfit(
                        "the IterableDataset has fewer samples than it had, or than its length."
                    )
                taken += sample if at >= position else []
            self._next = position + count
            return taken
