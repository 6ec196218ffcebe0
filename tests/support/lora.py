"""A LoRA adapter with trained weights."""

import peft
import torch

from support.models import tiny_model


def save_trained_adapter(folder, family="llama", **options):
    model = peft.get_peft_model(tiny_model(family), peft.LoraConfig(r=3, target_modules="all-linear", **options))
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if "lora_B" in name:
                weight.normal_(std=0.05)
    model.save_pretrained(folder)
    return model.eval()
