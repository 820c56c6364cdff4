"""Checks the steps of small KerasHub models, on the backend that the environment names."""

import keras
import keras_hub
import numpy as np

import robust_tpu

ROWS, LENGTH = 8, 128
ids = np.ones((ROWS, LENGTH), "int32")
text = {"token_ids": ids, "padding_mask": ids.astype(bool)}
images, labels = np.zeros((ROWS, 32, 32, 3), "float32"), np.zeros(ROWS, "int32")
models = keras_hub.models
sizes = {"vocabulary_size": 256, "num_layers": 2, "hidden_dim": 64, "intermediate_dim": 128}
grouped = {**sizes, "num_query_heads": 4, "num_key_value_heads": 2}


def causal(task, backbone):
    return task(backbone, preprocessor=None), (text, ids, ids.astype("float32"))


def gemma_with_lora():
    backbone = models.GemmaBackbone(**grouped, head_dim=16, dtype="mixed_bfloat16")
    backbone.enable_lora(4)
    return causal(models.GemmaCausalLM, backbone)


def bert():
    task = models.BertTextClassifier(models.BertBackbone(**sizes, num_heads=2), num_classes=2, preprocessor=None)
    return task, ({**text, "segment_ids": ids}, labels)


def vit():
    backbone = models.ViTBackbone((32, 32, 3), 8, num_layers=2, num_heads=2, hidden_dim=64, mlp_dim=128)
    return models.ViTImageClassifier(backbone, num_classes=2, preprocessor=None), (images, labels)


STEPS = {
    "gemma": gemma_with_lora,
    "llama": lambda: causal(models.LlamaCausalLM, models.LlamaBackbone(**grouped)),
    "mixtral": lambda: causal(models.MixtralCausalLM, models.MixtralBackbone(**grouped, num_experts=4)),
    "gpt2": lambda: causal(models.GPT2CausalLM, models.GPT2Backbone(**sizes, num_heads=2)),
    "bert": bert,
    "vit": vit,
}
for name, make in STEPS.items():
    model, batch = make()
    model.compile(optimizer=keras.optimizers.AdamW())
    print(f"checked {name}:", robust_tpu.check_step(model, batch, tpu_type="v5e-8"))
