"""The data loaders with which failures do not change the result."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from torch.utils.data import DataLoader

from ftrt import _args
from ftrt.errors import ConfigError
from ftrt.train.core.interface import MAX_BATCHES, runtime_of
from ftrt.train.data.history import OnBadBatch
from ftrt.train.data.indexed import IndexedSource
from ftrt.train.data.loop import Loader
from ftrt.train.data.plan import Order, Plan
from ftrt.train.data.reader import Reader, check_dataset, check_options
from ftrt.train.data.sampled import SampledOrder
from ftrt.train.data.seeds import Seeds
from ftrt.train.data.streams.cursor import MAX_LANES
from ftrt.train.data.streams.lane import MakeStream, Recipe
from ftrt.train.data.streams.source import StreamSource

if TYPE_CHECKING:
    from ftrt.train.manager import Manager


class ElasticLoader(Loader):
    """Each step trains on the next `batches_per_step` batches of one order, whoever is alive.

    Iterating gives one `Share` for each attempt at a step, through all `epochs`; `len()` counts
    their steps. A `sampler` gives the order in place of `shuffle`, and a `batch_sampler` also in
    place of `batch_size`. `seed_batches` seeds the global generators of torch, NumPy and Python
    from each batch's place in the order. With `mend`, a share grows by the batches of a replica
    that has died. `on_bad_batch` says what to do about a batch that fails wherever it is computed.
    The other options are those of PyTorch's `DataLoader`, but `persistent_workers` is the default.
    Turn it off if the script changes the dataset between epochs, so that each is read anew.
    """

    _name, _one_loop_covers = "ElasticLoader", "all of its epochs="

    def __init__(
        self,
        manager: "Manager",
        dataset: Any,
        batch_size: int | None,
        batches_per_step: int,
        epochs: int = 1,
        shuffle: bool = True,
        seed: int = 0,
        *,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[Iterable[Any]] | None = None,
        drop_last: bool = False,
        seed_batches: bool = True,
        mend: bool = True,
        on_bad_batch: OnBadBatch = "raise",
        **dataloader_options: Any,
    ) -> None:
        runtime = runtime_of(manager, self._name)
        if isinstance(dataset, DataLoader):
            raise ConfigError("ElasticLoader takes a DataLoader's place: give it that .dataset")
        check_dataset(self._name, dataset, "Train on a stream with ftrt.StreamLoader")
        check_options(self._name, dataloader_options)
        size = None if batch_sampler is not None else _args.whole("batch_size", batch_size, 1)
        self.dataset = dataset
        self.batch_size: Any = size
        per_step = _args.whole("batches_per_step", batches_per_step, 1, MAX_BATCHES)
        self._epochs = _args.whole("epochs", epochs, 1)
        seeds = Seeds(_args.whole("seed", seed), bool(seed_batches))
        self._order: Order
        if size is not None and sampler is None:
            plan = Plan(len(dataset), size, per_step, bool(shuffle), seeds.seed, bool(drop_last))
            if not plan.kept:
                dropped = f", and drop_last drops a batch of under {size}" * bool(plan.samples)
                raise ConfigError(
                    f"nothing to train on: the dataset has {plan.samples} samples{dropped}"
                )
            self._order = plan
        else:
            self._order = SampledOrder(
                len(dataset), sampler, batch_sampler, size, per_step, seeds, bool(drop_last)
            )
        # Workers last through an epoch either way, however often its batches are dealt anew.
        changes = not dataloader_options.pop("persistent_workers", True)
        reader = Reader(dataset, dataloader_options, runtime.telemetry)
        source = IndexedSource(reader, self._order, self._epochs, seeds, changes)
        super().__init__(runtime, source, mend, on_bad_batch)

    def __len__(self) -> int:
        return self._order.steps_per_epoch * self._epochs

    @property
    def epoch(self) -> int:
        """That of the latest share, counted from 0."""
        return self._order.locate(self._start, self._epochs)[0]


class StreamLoader(Loader):
    """Each sample of a stream is trained on once, whoever is alive.

    The stream has `batches_per_step` lanes, and `make_stream(lane, lanes)` gives the samples of
    one, the same ones each time. A step takes one batch from each lane that has not ended, until
    all have or `steps` are done. `shuffle_window` shuffles so many of a lane's samples at a time.
    The shares and the other options are those of `ElasticLoader`, but one worker is the default.
    """

    _name, _one_loop_covers = "StreamLoader", "the whole stream, or its steps="

    def __init__(
        self,
        manager: "Manager",
        make_stream: MakeStream,
        batch_size: int,
        batches_per_step: int,
        steps: int | None = None,
        shuffle_window: int = 0,
        seed: int = 0,
        *,
        drop_last: bool = False,
        seed_batches: bool = True,
        mend: bool = True,
        on_bad_batch: OnBadBatch = "raise",
        **dataloader_options: Any,
    ) -> None:
        runtime = runtime_of(manager, self._name)
        if not callable(make_stream):
            raise ConfigError(
                "StreamLoader takes a function make_stream(lane, lanes) that gives one lane's "
                f"samples, not a {type(make_stream).__name__}"
            )
        if "epochs" in dataloader_options:
            raise ConfigError("StreamLoader takes no epochs: have make_stream repeat its lane")
        if dataloader_options.pop("shuffle", False):
            raise ConfigError("StreamLoader takes no shuffle: use shuffle_window")
        check_options(self._name, dataloader_options)
        self.batch_size = _args.whole("batch_size", batch_size, 1)
        self._steps = None if steps is None else _args.whole("steps", steps, 1)
        recipe = Recipe(
            make_stream,
            _args.whole("batches_per_step", batches_per_step, 1, MAX_LANES),
            self.batch_size,
            _args.whole("shuffle_window", shuffle_window, 0),
            Seeds(_args.whole("seed", seed), bool(seed_batches)),
            bool(drop_last),
        )
        source = StreamSource(recipe, self._steps, dataloader_options)
        super().__init__(runtime, source, mend, on_bad_batch)

    def __len__(self) -> int:
        if self._steps is None:
            raise TypeError("a StreamLoader has a length only if it is given steps=")
        return self._steps

    def __bool__(self) -> bool:
        return True
