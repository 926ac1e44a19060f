"""Training scripts. Under a launcher they use ftrt's Trainer, and otherwise the stock one."""

import json
import os
import signal
import time
from pathlib import Path

import datasets
import peft
import tokenizers
import torch
import transformers
from transformers import (
    BertConfig,
    BertForSequenceClassification,
    EarlyStoppingCallback,
    LlamaConfig,
    LlamaForCausalLM,
    PreTrainedTokenizerFast,
    TrainerCallback,
    TrainingArguments,
)
from transformers.trainer_callback import ExportableState
from trl import SFTConfig, SFTTrainer

from ftrt.integrations.transformers import Trainer, TrainerMixin
from tests.support.waiting import wait_until

WORDS = 30
DEFAULTS = {
    "output_dir": "out",
    "use_cpu": True,
    "disable_tqdm": True,
    "train_sampling_strategy": "sequential",
    "per_device_train_batch_size": 2,
    "per_device_eval_batch_size": 3,
    "gradient_accumulation_steps": 4,
    "num_train_epochs": 2,
    "learning_rate": 0.01,
    "adam_epsilon": 1e-4,  # or rounding decides the update of a weight with no real gradient
    "warmup_steps": 2,
    "weight_decay": 0.1,
    "max_grad_norm": 0.5,
    "logging_steps": 2,
    "save_strategy": "no",
}


def in_job():
    return "FTRT_JOB" in os.environ


def replica():
    return int(os.environ.get("REPLICA_GROUP_ID", 0))


def restarted():
    return os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") != "0"


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def note(name, **facts):
    with open(f"{name}.jsonl", "a") as file:
        file.write(json.dumps(facts | {"replica": replica()}) + "\n")


class Faults(TrainerCallback):
    """`kills` maps a replica to the event and the step at which it dies, once."""

    def __init__(self, trainer, kills):
        self.trainer, self.kills = trainer, kills if in_job() else {}
        for event in ("on_substep_end", "on_step_begin", "on_prediction_step", "on_save"):
            setattr(self, event, lambda args, state, *_, e=event, **__: self.reach(e, state))

    def reach(self, event, state):
        if self.kills.get(replica()) == (event, state.global_step) and not restarted():
            die()

    def on_train_begin(self, *_, **__):
        if restarted():
            Path(f"back-{replica()}").touch()

    def on_step_end(self, args, state, control, **_):
        """The steps take no time, so a job would be over before its dead had returned."""
        due = [index for index, (_, step) in self.kills.items() if state.global_step >= step + 2]
        if due and self.trainer.manager.num_participants() < int(os.environ["FTRT_REPLICAS"]):
            wait_until(lambda: all(Path(f"back-{index}").exists() for index in due))
            time.sleep(0.1)


class Counter(TrainerCallback, ExportableState):
    """A callback of the script's own, with state."""

    def __init__(self):
        self.counts = dict.fromkeys(("epochs begun", "steps begun", "steps", "epochs"), 0)

    def on_epoch_begin(self, *_, **__):
        self.counts["epochs begun"] += 1

    def on_step_begin(self, *_, **__):
        self.counts["steps begun"] += 1

    def on_step_end(self, *_, **__):
        self.counts["steps"] += 1

    def on_epoch_end(self, *_, **__):
        self.counts["epochs"] += 1

    def state(self):
        return {"args": {}, "attributes": {"counts": self.counts}}


class Reporter(transformers.PrinterCallback):
    """Like wandb's callback, it can only log after a start in the main process."""

    def on_train_begin(self, args, state, control, **_):
        if state.is_world_process_zero:
            self.report = note

    def on_log(self, args, state, control, logs, **_):
        if state.is_world_process_zero:
            self.report("reported", step=state.global_step, names=sorted(logs))


def rows(count, seed):
    """Runs of rising tokens, of many lengths."""
    generator = torch.Generator().manual_seed(seed)
    starts, lengths = torch.randint(2, 14, (2, count), generator=generator).tolist()
    return [list(range(start, start + n)) for start, n in zip(starts, lengths, strict=True)]


def pad(samples):
    tokens = [torch.as_tensor(sample["input_ids"]) for sample in samples]
    labels = torch.nn.utils.rnn.pad_sequence(tokens, batch_first=True, padding_value=-100)
    batch = {"input_ids": labels.clamp(min=0), "attention_mask": labels >= 0, "labels": labels}
    if "label" in samples[0]:
        batch["labels"] = torch.tensor([sample["label"] for sample in samples])
    return batch


def tiny_llama():
    torch.manual_seed(0)
    shape = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    return LlamaForCausalLM(LlamaConfig(vocab_size=WORDS, num_hidden_layers=1, **shape))


def tiny_tokenizer():
    words = {f"w{number}": number for number in range(WORDS)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, unk_token="w0"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="w0", eos_token="w1")


def lora_config():
    return peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")


def train(trainer, kills=None, resume=None, patience=None):
    """Gives all that must equal the stock Trainer's."""
    counter = Counter()
    for callback in (Faults(trainer, kills or {}), counter, Reporter()):
        trainer.add_callback(callback)
    if patience:
        trainer.add_callback(EarlyStoppingCallback(patience))
    output = trainer.train(resume)
    output.metrics.pop("total_flos", None)  # as the callback that prints does, where it reports
    final = trainer.evaluate() if trainer.eval_dataset is not None else {}
    trainer.save_model("final")
    trainer.save_state()
    state, weights = trainer.state, trainer.model.state_dict()
    return {
        "weights": {
            name: getattr(weight, "full_tensor", weight.clone)() for name, weight in weights.items()
        },
        "logs": [*state.log_history, output.metrics, final],
        "counts": counter.counts,
        "step": state.global_step,
        "best": (state.best_global_step, state.best_model_checkpoint),
    }


def lm_trainer(lora=False, stream=None, base=None, backwards=False, **arguments):
    model = tiny_llama()
    if lora:
        model = peft.get_peft_model(model, lora_config())
    samples = [{"input_ids": row} for row in rows(43, 0)]
    held_out = [{"input_ids": row[::-1] if backwards else row} for row in rows(20, 1)]
    base = base or (Trainer if in_job() else transformers.Trainer)
    args = TrainingArguments(**DEFAULTS | arguments)
    return base(model, args, pad, samples, held_out)


def lm(kills=None, resume=None, patience=None, **arguments):
    return train(lm_trainer(**arguments), kills, resume, patience)


def classifier(kills=None, patience=None, own_folder=False, plain_loss=True, **arguments):
    """Its loss is a mean over samples, and its metrics need every prediction."""

    def labelled(count, seed):
        columns = {"input_ids": rows(count, seed), "unused": ["text"] * count}
        labels = [int(len(row) > 7) for row in columns["input_ids"]]
        return datasets.Dataset.from_dict(columns | {"label": labels})

    def metrics(prediction):
        scores, labels = prediction.predictions, prediction.label_ids
        return {
            "accuracy": (scores.argmax(1) == labels).mean(),
            "in_order": (scores[:, 0] * range(len(scores))).mean(),
            "report": {"samples": len(labels)},
        }

    torch.manual_seed(replica())  # the first replica's weights hold for the job
    shape = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    shape |= {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
    model = BertForSequenceClassification(
        BertConfig(vocab_size=WORDS, num_hidden_layers=1, **shape)
    )
    if plain_loss:  # or the stock Trainer would add the batches' means up
        model.accepts_loss_kwargs = False
    if own_folder:
        arguments["output_dir"] = f"out-{replica()}"
    args = TrainingArguments(**DEFAULTS | arguments)
    base = Trainer if in_job() else transformers.Trainer
    trainer = base(model, args, pad, labelled(43, 0), labelled(20, 1), compute_metrics=metrics)
    return train(trainer, kills, patience=patience)


def sft(kills=None, **arguments):
    class Tolerant(TrainerMixin, SFTTrainer):
        pass

    def texts(count, seed):
        lines = [" ".join(f"w{token}" for token in row) for row in rows(count, seed)]
        return datasets.Dataset.from_dict({"text": lines})

    trainer = (Tolerant if in_job() else SFTTrainer)(
        tiny_llama(),
        SFTConfig(**DEFAULTS | {"bf16": False} | arguments),
        train_dataset=texts(43, 0),
        eval_dataset=texts(20, 1),
        processing_class=tiny_tokenizer(),
        peft_config=lora_config(),
    )
    return train(trainer, kills)
