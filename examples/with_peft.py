"""PilotLR trains LoRA adapters, with a validation set. Swap the tiny model for a pretrained one."""

import tempfile
from pydoc_data.topics import topics

import torch
from peft import LoraConfig, get_peft_model
from transformers import LlamaConfig, LlamaForCausalLM, TrainingArguments

from lrpilot import PilotLR
from lrpilot.integrations.transformers import PilotTrainer


def main(steps: int = 200) -> PilotLR:
    text = torch.tensor(list("".join(topics.values()).encode()[: 32 * 2000])).view(-1, 32)
    rows = [{"input_ids": row, "labels": row} for row in text]
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2}
    base = LlamaForCausalLM(LlamaConfig(vocab_size=256, num_hidden_layers=2, **sizes))
    adapters = LoraConfig(r=4, target_modules=["q_proj", "v_proj"], modules_to_save=["lm_head"])
    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            folder,
            max_steps=steps,
            eval_strategy="steps",
            eval_steps=steps // 4,
            logging_steps=steps // 4,
            label_names=["labels"],
            save_strategy="no",
            report_to=[],
        )
        trainer = PilotTrainer(
            get_peft_model(base, adapters),
            arguments,
            train_dataset=rows[32:],
            eval_dataset=rows[:32],
        )
        trainer.train()
    return trainer.pilot


if __name__ == "__main__":
    main()
