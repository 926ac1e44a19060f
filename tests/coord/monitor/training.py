"""A job with a loader, whose replicas a test can slow down, hang or make fail."""

import time

import torch

import ftrt
from tests.support.jobs import Job
from tests.support.processes import tell

BATCH_SIZE, BATCHES_PER_STEP, BATCH_S = 5, 6, 0.01


def _trouble(stop_file, index):
    return stop_file.with_name(f"trouble-{index}")


def replica(index, address, stop_file, checkpoints=None, batches=BATCHES_PER_STEP):
    """It tells each committed step with its means."""

    def trouble():
        path = _trouble(stop_file, index)
        return path.read_text() if path.exists() else ""

    failed_at = None
    torch.manual_seed(0)
    data = torch.randn(BATCH_SIZE * batches * 10, 4)
    module = torch.nn.Linear(4, 4)
    sgd = torch.optim.SGD(module.parameters(), 0.002)
    options = {"lighthouse_addr": address, "replica_id": f"r{index}"}
    with ftrt.Manager(state={"model": module, "optim": sgd}, **options) as manager:
        model, optimizer = (
            ftrt.DistributedDataParallel(manager, module),
            ftrt.Optimizer(manager, sgd),
        )
        saver = checkpoints and ftrt.Checkpointer(manager, checkpoints, every=10**9)
        for share in ftrt.ElasticLoader(manager, data, BATCH_SIZE, batches, epochs=10**6):
            optimizer.zero_grad()
            for x in share:
                loss = (model(x) - x).square().mean()
                share.record(loss=loss, **{"<b>step</b>": manager.current_step()})
                time.sleep(BATCH_S * {"slow": 5, "slower": 25}.get(trouble(), 1))
                while trouble() == "hang":
                    time.sleep(0.01)
                if trouble() == "fail" and failed_at != manager.current_step():
                    failed_at = manager.current_step()
                    manager.report_error(RuntimeError("a flaky device"))
                loss.backward()
            if optimizer.step():
                tell((manager.current_step(), share.means, manager.num_participants()))
                if saver and manager.current_step() == 5:
                    saver.save()


class LoaderJob(Job):
    def start(self, index, **options):
        return super().start(index, replica, **options)

    def trouble(self, index, what):
        _trouble(self.stop_file, index).write_text(what)

    @staticmethod
    def await_commit(child, contributors, times=1, timeout=30):
        while times:
            times -= child.hear(timeout)[2] == len(contributors)
