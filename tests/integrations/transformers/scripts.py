"""Training scripts. Under a launcher they use ftrt's Trainer, and otherwise the stock one."""

import json
import os
import runpy
import signal
import sys
import tempfile
import time
from pathlib import Path

import datasets
import peft
import tokenizers
import torch
import transformers
from accelerate import ParallelismConfig
from packaging.version import Version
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

import ftrt
from ftrt.integrations.transformers import Trainer, TrainerMixin
from tests.support.waiting import wait_until

WORDS = 30
DEFAULTS = {
    "output_dir": "out",
    "use_cpu": True,
    "disable_tqdm": True,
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
        for event in ("on_step_begin", "on_prediction_step", "on_save"):
            setattr(self, event, lambda args, state, *_, e=event, **__: self.reach(e, state))

    def reach(self, event, state):
        if self.kills.get(replica()) == (event, state.global_step) and not restarted():
            Path("died").touch()
            die()
        if event == "on_prediction_step" and (event, state.global_step) in self.kills.values():
            wait_until(Path("died").exists)  # or this replica could take all the batches

    def on_train_begin(self, args, state, control, model, **_):
        model.register_forward_hook(lambda *_: self.reach(model.training and "forward", state))
        if restarted():
            Path(f"back-{replica()}").touch()

    def on_step_end(self, args, state, control, **_):
        """The steps take no time, so a job would be over before its dead had returned."""
        due = [index for index, (_, step) in self.kills.items() if state.global_step > step]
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


class Rows(torch.utils.data.IterableDataset):
    """It has no state, and draws on the global generator for what the model never sees."""

    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        return (sample | {"noise": torch.rand(1)} for sample in self.samples)


def streamed(samples, kind):
    if Version(transformers.__version__) < Version("5.27.1"):
        samples = (samples * 2)[:48]  # whole steps, since it mishandles a stream's short last one
    if kind == "plain":
        return Rows(samples)

    def noted(sample):
        note("read")
        return sample

    stream = datasets.Dataset.from_list(samples).to_iterable_dataset(num_shards=3).map(noted)
    return (
        stream.shuffle(seed=replica() * (kind == "unseeded"), buffer_size=8)
        if kind != "ordered"
        else stream
    )


def lm_trainer(lora=False, stream=None, base=None, backwards=False, **arguments):
    model = tiny_llama()
    if lora:
        model = peft.get_peft_model(model, lora_config())
    samples = [{"input_ids": row} for row in rows(43, 0)]
    held_out = [{"input_ids": row[::-1] if backwards else row} for row in rows(20, 1)]
    base = base or (Trainer if in_job() else transformers.Trainer)
    args = TrainingArguments(**DEFAULTS | arguments)
    if stream:
        samples, held_out = streamed(samples, stream), Rows(held_out)
    return base(model, args, pad, samples, held_out)


def lm(kills=None, resume=None, patience=None, **arguments):
    return train(lm_trainer(**arguments), kills, resume, patience)


def slow_to_restart(kills, **arguments):
    """A restarted replica is still making its model when its checkpoint is rotated away."""

    def make_model():
        chosen = set(Path("out").glob("checkpoint-*"))
        if restarted():
            Path(f"back-{replica()}").touch()
            wait_until(lambda: not any(path.exists() for path in chosen))
        return tiny_llama()

    trainer = lm_trainer(**arguments)
    trainer.model_init = make_model
    return train(trainer, kills)


class Curriculum(torch.utils.data.Dataset):
    """Longer rows in later epochs."""

    epoch, rows = 0, rows(21, 0)

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return {"input_ids": self.rows[index][: 2 + 3 * self.epoch]}


class WithSetEpoch(Curriculum):
    def set_epoch(self, epoch):
        self.epoch = epoch


class Growing(Curriculum):
    def set_epoch(self, epoch):
        self.rows = rows(21 + epoch, 0)


class StreamedCurriculum(torch.utils.data.IterableDataset):
    def __iter__(self):
        return ({"input_ids": row} for row in rows(16, 0))


class SetsEpoch(TrainerCallback):
    def __init__(self, dataset):
        self.dataset = dataset

    def on_epoch_begin(self, args, state, control, **_):
        self.dataset.epoch = state.global_step // 3


def curriculum(dataset, kills=None, **arguments):
    trainer = lm_trainer(num_train_epochs=3, **arguments)
    trainer.train_dataset = globals()[dataset]()
    if not hasattr(trainer.train_dataset, "set_epoch"):
        trainer.add_callback(SetsEpoch(trainer.train_dataset))
    return train(trainer, kills)


def classifier(kills=None, patience=None, own_folder=False, scaled=None, **arguments):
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
    if own_folder:
        arguments["output_dir"] = f"out-{replica()}"
    args = TrainingArguments(**DEFAULTS | arguments)
    base = Trainer if in_job() else transformers.Trainer
    trainer = base(model, args, pad, labelled(43, 0), labelled(20, 1), compute_metrics=metrics)
    trainer.loss_is_scaled_for_ga = scaled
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


def customised(**arguments):
    class ShortEpochs(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            control.should_epoch_stop = state.global_step % 2 == 0

    totals = dict.fromkeys(("samples", "right", "tokens"), 0)

    def metrics(prediction, compute_result):
        totals["samples"] += len(prediction.losses[: len(prediction.label_ids)])
        totals["right"] += (prediction.predictions[:, :-1] == prediction.label_ids[:, 1:]).sum()
        totals["tokens"] += prediction.inputs["attention_mask"].sum()
        return dict(totals) if compute_result else None

    trainer = lm_trainer(**arguments)
    trainer.compute_metrics = metrics
    trainer.preprocess_logits_for_metrics = lambda logits, labels: logits.argmax(-1)
    trainer.add_callback(ShortEpochs)
    return train(trainer)


def with_a_scaler(kills=None, **arguments):
    """Accelerate makes none on a CPU. This one overflows twice, and grows after a while."""
    trainer = lm_trainer(**arguments)
    accelerator = trainer.accelerator
    accelerator.scaler = torch.amp.GradScaler("cpu", 2.0**80, 2, 2.0**-37, growth_interval=4)
    accelerator.native_amp, accelerator.state._mixed_precision = True, "fp16"
    return train(trainer, kills) | {"scale": accelerator.scaler.get_scale()}


def with_nan(**arguments):
    """Step 2 is NaN in one replica, which is sick. Step 5 is NaN wherever it runs."""

    def spoil(model, args, output):
        step = trainer.state.global_step
        if model.training and in_job() and (step == 5 or (step, replica()) == (2, 0)):
            output.loss = output.loss * torch.nan

    class Skip(TrainerCallback):
        def on_pre_optimizer_step(self, args, state, control, model, **_):
            if state.global_step == 5:
                model.zero_grad()

    trainer = lm_trainer(**arguments)
    trainer.on_bad_batch = "skip"
    trainer.model.register_forward_hook(spoil)
    if not in_job():
        trainer.add_callback(Skip)
    return train(trainer)


def dying_writer(**arguments):
    class Noting(transformers.Trainer):
        def _save(self, output_dir, state_dict=None):
            super()._save(output_dir, state_dict)
            if in_job() and self.state.global_step == 6 and not Path("died").exists():
                Path("died").touch()
                Path(output_dir, "model.safetensors").write_text("half")
                assert not Path("out/checkpoint-6").exists()
                die()
            note("saved", what=Path(output_dir).name)

        def init_hf_repo(self):
            pass

        def _push_from_checkpoint(self, folder):
            note("pushed", what=[folder, Path(folder, "trainer_state.json").exists()])

    class Tolerant(TrainerMixin, Noting):
        def save_model(self, output_dir, _internal_call=False):
            super().save_model(output_dir, _internal_call=True)  # which pushes nothing

    class Stock(Noting):
        def save_model(self, output_dir, _internal_call=False):
            super().save_model(output_dir, _internal_call=True)

    trainer = lm_trainer(base=Tolerant if in_job() else Stock, push_to_hub=True, **arguments)
    return train(trainer, kills={0: ("in _save", 6)})


def drained(at=5):
    class Draining(TrainerCallback):
        def on_train_begin(self, *_, **__):
            ftrt.Checkpointer(trainer.manager, "drained", every=1000)

        def on_step_end(self, args, state, control, **_):
            if state.global_step == at:
                os.kill(os.getpid(), signal.SIGTERM)

    trainer = lm_trainer()
    trainer.add_callback(Draining)
    try:
        return train(trainer)
    except SystemExit as stopped:
        return stopped.code


def error_of(function, *args, **kwargs):
    try:
        function(*args, **kwargs)
    except (ValueError, RuntimeError) as error:
        return " ".join([str(error), *getattr(error, "__notes__", ())])
    return "nothing was raised"


def refusals():
    def build(arguments, **attributes):
        args = TrainingArguments(**DEFAULTS | arguments)
        vars(args).update(attributes)  # for those that need other packages or devices
        return Trainer(tiny_llama(), args)

    named = {
        "auto_find_batch_size": {"auto_find_batch_size": True},
        "split_batches": {"accelerator_config": {"split_batches": True}},
        "batch_rebalance": {"train_sampling_strategy": "batch_rebalance"},
        "dataloader_in_order": {"dataloader_in_order": False},
        "save_on_each_node": {"save_on_each_node": True},
        "enable_jit_checkpoint": {"enable_jit_checkpoint": True},
        "adalomo": {"optim": "adalomo"},
        "galore_adamw": {"optim": "galore_adamw"},
        "version": {"fsdp": True, "fsdp_config": {"version": 1}},
        "parallelism_config": {"parallelism_config": ParallelismConfig()},
    }
    errors = {name: error_of(build, arguments) for name, arguments in named.items()}
    errors["deepspeed"] = error_of(build, {}, deepspeed="zero3.json")
    errors["fp8"] = error_of(build, {}, mixed_precision="fp8")
    errors["DataParallel"] = error_of(build, {}, _n_gpu=2)
    errors["hyperparameter_search"] = error_of(build({}).hyperparameter_search)
    alone = TrainingArguments(**DEFAULTS)
    os.environ["WORLD_SIZE"] = "2"
    errors["use_cpu"] = error_of(Trainer, tiny_llama(), alone)
    return errors


def twice():
    trainer = lm_trainer(max_steps=1)
    trainer.train()
    return error_of(trainer.train)


def in_two_phases(base):
    first = lm_trainer(base={"stock": transformers.Trainer, "ours": Trainer}[base], max_steps=2)
    first.train()
    return train(type(first)(first.model, first.args, pad, first.train_dataset))


def guarded():
    trainer = lm_trainer(max_steps=1)
    trainer.train()
    if trainer.is_world_process_zero():
        return error_of(trainer.save_model)
    return None


def example():
    text = "\n\n".join(" ".join(f"w{token}" for token in row) for row in rows(60, 0))
    with tempfile.TemporaryDirectory() as folder:
        tiny_llama().save_pretrained(folder)
        tiny_tokenizer().save_pretrained(folder)
        Path(folder, "text").write_text(text)
        sys.argv[1:] = ["--model", folder, "--text", f"{folder}/text", "--out", "out"]
        sys.argv += ["--steps", "4", "--evaluate-every", "2", "--held-out", "9"]
        if not in_job():
            ftrt.integrations.transformers.Trainer = transformers.Trainer
        runpy.run_path(str(Path(__file__).parents[3] / "examples/finetune_trainer.py"))
