import os

import psutil
from torch.utils.data import DataLoader, get_worker_info

from ftrt._torch import data
from tests.support.waiting import wait_until


def end_and_start_again():
    loader = DataLoader(
        [0], collate_fn=lambda _: os.getpid(), num_workers=1, persistent_workers=True
    )
    (worker,) = loader
    assert list(loader) == [worker]
    data.end_workers(loader)
    wait_until(lambda: not psutil.pid_exists(worker))
    (successor,) = loader
    assert successor != worker


def test_persistent_workers_end_and_new_ones_start(processes):
    processes.start(end_and_start_again).result()


def hide_and_show(_):
    with data.as_if_no_worker():
        hidden = get_worker_info()
    return hidden, get_worker_info().id


def test_a_worker_can_pass_for_none(processes):
    loader = DataLoader([0], collate_fn=hide_and_show, num_workers=1)
    assert processes.start(list, loader).result() == [(None, 0)]
