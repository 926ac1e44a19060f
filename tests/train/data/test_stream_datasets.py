"""Hugging Face's streams from local files, and the token packing of docs/streams.md."""

import functools
import json
import re
from pathlib import Path

import pyarrow.parquet
import pytest
import torch

from tests.support.processes import ChildFailed
from tests.train.data.plotted import Rows, assert_plain, dropped, outcomes
from tests.train.data.streamed import LANES, Streamed, steps_of
from tests.train.data.test_streams import running

FILES, LENGTH = 2 * LANES, 4


def documents_of(file):
    return [[100 * file + 10 * row + at for at in range(1 + (file + row) % 7)] for row in range(8)]


def lane_of(lane):
    return documents_of(2 * lane) + documents_of(2 * lane + 1)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shards")
    for file in range(FILES):
        rows = [{"input_ids": document} for document in documents_of(file)]
        (folder / f"{file:02}.json").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
        table = pyarrow.Table.from_pylist(rows)
        pyarrow.parquet.write_table(table, folder / f"{file:02}.parquet", row_group_size=3)
    return folder


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hf"))


@functools.cache
def load(folder, kind):
    import datasets

    files = sorted(map(str, folder.glob(f"*.{kind}")))
    return datasets.load_dataset(kind, data_files=files, streaming=True)["train"]


def documents(folder, kind, lane, lanes):
    return load(folder, kind).shard(lanes, lane)


def packed(*arguments):
    page = (Path(__file__).parents[3] / "docs/streams.md").read_text()
    exec(re.search(r"class Packed.*?(?=```)", page, re.DOTALL)[0], names := {"torch": torch})
    return names["Packed"](documents(*arguments), LENGTH)


def packed_by_hand(lane):
    tokens = [token for document in lane_of(lane) for token in document]
    return [tokens[at : at + LENGTH] for at in range(0, len(tokens) - LENGTH + 1, LENGTH)]


def index_of(tokens):
    return sum(place * int(token) for place, token in enumerate(tokens, 1))


def as_rows(samples):
    tokens = (sample["input_ids"] if isinstance(sample, dict) else sample for sample in samples)
    return torch.utils.data.default_collate([Rows()[index_of(row)] for row in tokens])


@pytest.mark.parametrize(
    ("stream", "kind", "by_hand"),
    [(documents, "parquet", lane_of), (packed, "json", packed_by_hand)],
)
def test_through_a_kill_and_a_resume_from_disk(plotted, folder, tmp_path, stream, kind, by_hand):
    options = {
        "make_stream": functools.partial(stream, folder, kind),
        "loader": {"num_workers": 1, "collate_fn": as_rows},
        "checkpoints": str(tmp_path / "saved"),
    }
    job = plotted()
    plots = {(2, 1): "die"}, {(5, "after"): "drain"}
    _, survivor = job.start(*(Streamed(plot, **options) for plot in plots))
    with pytest.raises(ChildFailed, match="SystemExit"):
        survivor[0].result()
    assert job.events("mend")
    (result,) = outcomes(*plotted().start(Streamed(**options)))
    assert result.tries[0].step == 6 and not dropped(result)
    lanes = [list(map(index_of, by_hand(lane))) for lane in range(LANES)]
    assert_plain([result], order=steps_of(lanes))


def takeovers(folder):
    def mapped(lane, lanes):
        kept = documents(folder, "parquet", lane, lanes).filter(
            lambda row: row["input_ids"][0] % 20
        )
        return kept.map(lambda rows: {"first": [ids[0] for ids in rows["input_ids"]]}, batched=True)

    with running(mapped, 3, LANES, shuffle_window=5) as run:
        firsts = [row["first"] for step in run.steps_with_takeovers() for row in step]
    wanted = [d[0] for lane in range(LANES) for d in lane_of(lane) if d[0] % 20]
    assert firsts != sorted(firsts) == wanted

    def shuffled(lane, lanes):
        return documents(folder, "json", lane, lanes).shuffle(seed=0, buffer_size=6)

    with running(shuffled, 2, LANES) as run, pytest.raises(ValueError, match="use shuffle_window"):
        run.steps()


def test_maps_and_filters_can_be_taken_over_but_not_its_shuffle(processes, folder):
    processes.start(takeovers, folder).result()
