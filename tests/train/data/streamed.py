"""Streams of the plotted job's rows, and the steps that they must make."""

import functools
import itertools
from dataclasses import dataclass, field

import ftrt
from tests.train.data.plotted import BATCH_SIZE, Rows, Script

LANES = 6
LENGTHS = [12, 7, 0, 12, 11, 4]
"""Some lanes end early, two with a short batch, and one is empty."""


def indices_of(lane, lengths=LENGTHS):
    return range(100 * lane, 100 * lane + lengths[lane])


def _generate(rows, lengths, lane, lanes):
    for index in indices_of(lane, lengths):
        yield rows[index]


def generator(rows=None, lengths=LENGTHS):
    return functools.partial(_generate, rows or Rows(), lengths)


class Resumable:
    def __init__(self, samples, read=lambda sample: sample):
        self.samples, self.read, self.at = samples, read, 0

    def __iter__(self):
        while self.at < len(self.samples):
            self.at += 1
            yield self.read(self.samples[self.at - 1])

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


class _Growing(Resumable):
    """Its state outgrows the room that the last step's left for it."""

    def state_dict(self):
        return super().state_dict() | {"log": "." * 100 * self.at}


def _resume(rows, lane, lanes):
    return _Growing(indices_of(lane), rows.__getitem__)


def resumable(rows=None):
    return functools.partial(_resume, rows or Rows())


def steps_of(lanes, batch_size=BATCH_SIZE):
    """Each step has the next batch of every lane."""
    starts = range(0, max(map(len, lanes)), batch_size)
    return [list(itertools.chain(*(lane[at : at + batch_size] for lane in lanes))) for at in starts]


ORDER = steps_of([indices_of(lane) for lane in range(LANES)])


@dataclass
class Streamed(Script):
    make_stream: object = field(default_factory=generator)

    def make_loader(self):
        options = {"num_workers": 0} | self.loader
        return ftrt.StreamLoader(self.manager, self.make_stream, BATCH_SIZE, LANES, **options)
