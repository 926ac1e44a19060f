"""The replicas share an evaluation's batches, and all get the same metrics."""

import json
import logging
import math
import secrets
import shutil
from collections.abc import Callable
from operator import itemgetter
from pathlib import Path
from typing import Any

import torch
import transformers
from accelerate.utils import send_to_device
from torch.utils.data import IterableDataset
from transformers.trainer_pt_utils import EvalLoopContainer
from transformers.trainer_utils import EvalLoopOutput, EvalPrediction, denumpify_detensorize

import ftrt
from ftrt.integrations.transformers import counts
from ftrt.integrations.transformers.base import InJob, replaced
from ftrt.integrations.transformers.data import loading_options, whole_batch_sampler

logger = logging.getLogger("ftrt")


class _Batches:
    """A dataset whose items are whole batches, each with its number."""

    def __init__(self, dataloader: Any) -> None:
        self._dataset, self._collate = dataloader.dataset, dataloader.collate_fn
        self.indices = list(whole_batch_sampler(dataloader))

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, number: int) -> tuple[int, Any]:
        indices = self.indices[number]
        if many := getattr(self._dataset, "__getitems__", None):
            return number, self._collate(many(indices))
        return number, self._collate([self._dataset[index] for index in indices])


class Evaluating(InJob):
    def evaluation_loop(
        self,
        dataloader: Any,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> Any:
        args, manager, stock = self.args, self._job, super().evaluation_loop

        def whole() -> Any:
            return stock(
                dataloader, description, prediction_loss_only, ignore_keys, metric_key_prefix
            )

        loss_only = prediction_loss_only
        loss_only = args.prediction_loss_only if loss_only is None else loss_only
        wants_predictions = description != "Evaluation" or not (loss_only or self.compute_metrics)
        casts = not self.is_in_train and (args.bf16_full_eval or args.fp16_full_eval)
        if manager is None or wants_predictions or casts:
            return whole()

        self.model.eval()
        self.optimizer.eval()  # a schedule-free one moves the weights, so all replicas call it
        self.callback_handler.eval_dataloader = dataloader
        result = None
        is_stock = stock.__func__ is transformers.Trainer.evaluation_loop
        if is_stock and not isinstance(dataloader.dataset, IterableDataset):
            result = self._evaluate_together(manager, dataloader, loss_only, ignore_keys)
        if result is None:
            result = self._in_one_replica(manager, lambda: self._evaluate_alone(whole))
        counts.give_metrics(self, "eval", result["sums"])
        prefix = f"{metric_key_prefix}_"
        metrics = {prefix + name.removeprefix(prefix): v for name, v in result["metrics"].items()}
        return EvalLoopOutput(None, None, metrics, result["samples"])

    def _evaluate_alone(self, whole: Callable[[], Any]) -> dict[str, Any]:
        with counts.collecting_metrics(self, "eval", gathered=True) as sums:
            output = whole()
        return {"metrics": output.metrics, "samples": output.num_samples, "sums": sums}

    def _evaluate_together(
        self, manager: "ftrt.Manager", dataloader: Any, loss_only: bool, ignore_keys: Any
    ) -> dict[str, Any] | None:
        """None if the replicas turn out not to share a folder for the predictions."""
        args, batches, folder = self.args, _Batches(dataloader), None
        if not loss_only:  # too large for sums, so they go through files
            name = self._in_one_replica(manager, _new_folder_name)
            folder = Path(args.output_dir, name)

        all_count_alike = self.gather_function == self.accelerator.gather  # as in Seq2SeqTrainer

        def score(batch: tuple[int, Any]) -> dict[str, Any]:
            number, inputs = batch[0], self._prepare_inputs(batch[1])
            samples = len(batches.indices[number])
            with counts.collecting_metrics(self, "eval") as sums:
                loss, logits, labels = self.prediction_step(
                    self.model_wrapped, {**inputs}, loss_only, ignore_keys=ignore_keys
                )
            if folder is not None:
                self._store(folder / str(number), inputs, loss, logits, labels, samples)
            self.control = self.callback_handler.on_prediction_step(args, self.state, self.control)
            if loss is not None:
                counted = loss.isfinite() | (not args.logging_nan_inf_filter)
                weight = args.eval_batch_size if all_count_alike else samples
                sums["loss"] = loss.double().where(counted, 0) * weight
                sums["scored"] = counted * weight
            return sums | {"samples": samples}

        options = loading_options(dataloader) | {"collate_fn": itemgetter(0)}
        with self._batch_alone(), replaced(self, _works_for_all=True):
            sums = ftrt.evaluate(manager, batches, 1, score, **options)
        metrics = {}
        if folder is not None:
            metrics = self._in_one_replica(manager, lambda: self._metrics_of(folder, len(batches)))
            shutil.rmtree(folder, ignore_errors=True)
            if metrics is None:
                logger.warning(
                    "the replicas do not share %s, so one repeats the whole evaluation",
                    args.output_dir,
                )
                return None
        if "loss" in sums:
            metrics["loss"] = sums["loss"] / sums["scored"] if sums["scored"] else math.nan
        return {"metrics": metrics, "samples": sums["samples"], "sums": sums}

    def _store(
        self, path: Path, inputs: Any, loss: Any, logits: Any, labels: Any, samples: int
    ) -> None:
        args = self.args
        if logits is not None and self.preprocess_logits_for_metrics is not None:
            logits = self.preprocess_logits_for_metrics(logits, labels)
        parts = {"predictions": logits, "label_ids": labels}
        if "loss" in args.include_for_metrics and loss is not None:
            parts["losses"] = loss.repeat(samples)
        if "inputs" in args.include_for_metrics:
            main = getattr(self.model, "main_input_name", "input_ids")
            parts["inputs"] = {**inputs} if args.batch_eval_metrics else inputs[main]
        path.parent.mkdir(parents=True, exist_ok=True)
        unfinished = path.with_suffix(f".{secrets.token_hex(8)}")  # a batch can be dealt twice
        torch.save(parts, unfinished)
        unfinished.replace(path)

    def _metrics_of(self, folder: Path, batches: int) -> dict[str, Any] | None:
        if not self.is_world_process_zero():
            return None
        if not {path.name for path in folder.glob("*")} >= set(map(str, range(batches))):
            return None
        args, metrics = self.args, {}
        joined: dict[str, Any] = {}
        for number in range(batches):
            parts = torch.load(folder / str(number), map_location="cpu", weights_only=True)
            if parts["predictions"] is None or parts["label_ids"] is None:
                return {}
            if args.batch_eval_metrics:
                prediction = EvalPrediction(**send_to_device(parts, args.device))
                metrics = self.compute_metrics(prediction, compute_result=number == batches - 1)
                continue
            for name, part in parts.items():
                joined.setdefault(name, EvalLoopContainer(args.eval_do_concat_batches)).add(part)
        if not args.batch_eval_metrics:
            arrays = {name: container.get_arrays() for name, container in joined.items()}
            metrics = self.compute_metrics(EvalPrediction(**arrays))
        return dict(denumpify_detensorize(metrics or {}))

    def _in_one_replica(self, manager: "ftrt.Manager", work: Callable[[], Any]) -> Any:
        """All its ranks run `work`, and every replica gets what that gave in rank 0."""

        def as_name(batch: Any) -> dict[str, int]:
            # An evaluation of one batch: its sums are numbers, but their names can be any text.
            with replaced(self, _works_for_all=True):
                return {json.dumps(work(), default=lambda array: array.tolist()): 1}

        (text,) = ftrt.evaluate(manager, [0], 1, as_name)
        return json.loads(text)


def _new_folder_name() -> str:
    return f"_ftrt-predictions-{secrets.token_hex(8)}"
