"""Pilot in Hugging Face's Trainer: a tiny GPT-2 learns the bytes of Python's own manual."""

import tempfile
from pydoc_data.topics import topics

import torch
from transformers import GPT2Config, GPT2LMHeadModel, TrainingArguments

from lrpilot import PilotLR
from lrpilot.integrations.transformers import PilotTrainer


def main(steps: int = 200, folder: str | None = None, resume: str | None = None) -> PilotLR:
    text = torch.tensor(list("".join(topics.values()).encode()[: 64 * 2000])).view(-1, 64)
    sizes = {"vocab_size": 256, "n_positions": 64, "n_embd": 64, "n_layer": 2, "n_head": 2}
    model = GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))
    with tempfile.TemporaryDirectory() as scratch:
        arguments = TrainingArguments(
            folder or scratch,
            max_steps=steps,
            per_device_train_batch_size=4,
            gradient_accumulation_steps=2,
            logging_steps=steps // 5,
            save_steps=steps // 2,
            report_to=[],
        )
        rows = [{"input_ids": row, "labels": row} for row in text]
        # Without pilot_optimizer, PilotLR steers the Trainer's own AdamW.
        trainer = PilotTrainer(model, arguments, train_dataset=rows, pilot_optimizer=True)
        trainer.train(resume_from_checkpoint=resume)
    return trainer.pilot


if __name__ == "__main__":
    main()
