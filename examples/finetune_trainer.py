"""Fine-tunes a language model with LoRA and Hugging Face's Trainer, on a text's paragraphs.

    pip install '.[transformers]' peft
    ftrt run --replicas 3 examples/finetune_trainer.py --text book.txt --out tuned

Only the import of `Trainer` differs from a script for the stock one. Kill any replica while it
runs: the losses and the adapter are those of the stock Trainer in one process.
"""

import argparse
import re

import torch
from peft import LoraConfig, get_peft_model
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForSeq2Seq,
    EarlyStoppingCallback,
    TrainingArguments,
    set_seed,
)

from ftrt.integrations.transformers import Trainer
from ftrt.launch.demo_model import load_text

parser = argparse.ArgumentParser()
parser.add_argument(
    "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name on the Hub, or a folder"
)
parser.add_argument("--text", metavar="FILE", help="default: Python's language reference")
parser.add_argument("--steps", type=int, default=100)
parser.add_argument("--batch-size", type=int, default=4)
parser.add_argument("--batches-per-step", type=int, default=6)
parser.add_argument("--max-tokens", type=int, default=128, help="longer paragraphs are cut")
parser.add_argument("--held-out", type=int, default=64, metavar="PARAGRAPHS")
parser.add_argument("--evaluate-every", type=int, default=20, metavar="STEPS")
parser.add_argument("--out", default="finetuned", metavar="DIR")
options = parser.parse_args()

set_seed(0)
tokenizer = AutoTokenizer.from_pretrained(options.model)
tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
paragraphs = [part.strip() for part in re.split(r"\n\s*\n", load_text(options.text))]
encoded = tokenizer(paragraphs, truncation=True, max_length=options.max_tokens).input_ids
samples = [{"input_ids": tokens, "labels": tokens} for tokens in encoded if len(tokens) > 1]
if not 0 < options.held_out < len(samples):
    parser.error(f"--held-out must be above 0, and below the text's {len(samples)} paragraphs")

model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
model = get_peft_model(model, LoraConfig(r=8, target_modules="all-linear", task_type="CAUSAL_LM"))

args = TrainingArguments(
    options.out,
    max_steps=options.steps,
    per_device_train_batch_size=options.batch_size,
    per_device_eval_batch_size=options.batch_size,
    gradient_accumulation_steps=options.batches_per_step,  # the replicas divide these
    learning_rate=1e-3,
    warmup_steps=0.1,
    logging_steps=1,
    eval_strategy="steps",
    eval_steps=options.evaluate_every,
    save_steps=options.evaluate_every,
    save_total_limit=2,
    load_best_model_at_end=True,
    disable_tqdm=True,
    use_cpu=not torch.accelerator.is_available(),
)
trainer = Trainer(
    model,
    args,
    DataCollatorForSeq2Seq(tokenizer),  # it pads the labels too
    train_dataset=samples[: -options.held_out],
    eval_dataset=samples[-options.held_out :],
    processing_class=tokenizer,
    callbacks=[EarlyStoppingCallback(3)],
)
trainer.train()
trainer.save_model()
trainer.save_state()
