"""LoRA adapters with seeded random weights, as PEFT saves them."""

import copy

import peft
import torch


def saved_adapter(model, folder, seed=0, untrained=(), **options):
    """A copy of the model with the adapter. Modules with `untrained` in their names keep B = 0."""
    torch.manual_seed(seed)
    config = peft.LoraConfig(**{"r": 8, "lora_alpha": 8, "target_modules": "all-linear"} | options)
    adapted = peft.get_peft_model(copy.deepcopy(model), config)
    for name, parameter in adapted.named_parameters():
        if ".lora_" in name and not any(part in name for part in untrained):
            spread = parameter.shape[-1] ** -0.5 * (0.3 if ".lora_B" in name else 1)
            parameter.data = (torch.randn(parameter.shape) * spread).bfloat16().to(parameter)
    adapted.save_pretrained(folder, save_embedding_layers=False)
    return adapted.eval()
