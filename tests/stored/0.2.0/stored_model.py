"""The language model in patched.pt. It has no transformers layers, whose attributes change between versions."""

import torch
import transformers


class TinyLM(transformers.PreTrainedModel):
    config_class = transformers.PreTrainedConfig

    def __init__(self):
        super().__init__(transformers.PreTrainedConfig())
        self.loss_type = "ForCausalLM"
        self.embedding = torch.nn.Embedding(7, 4)
        self.lm_head = torch.nn.Linear(4, 7)

    def get_output_embeddings(self):
        return self.lm_head

    def forward(self, input_ids, labels=None):
        logits = self.lm_head(self.embedding(input_ids))
        return {"loss": self.loss_function(logits, labels, 7), "logits": logits}
