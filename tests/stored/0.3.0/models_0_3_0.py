"""The models in the pickles. They have no library layers, whose attributes change between versions."""

import torch
import transformers


class CausalLM(transformers.PreTrainedModel):
    """Computes its loss with `loss_function`."""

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


class Seq2SeqLM(CausalLM):
    """Calls cross-entropy directly on unshifted labels, as T5 does."""

    def forward(self, input_ids, labels=None):
        logits = self.lm_head(self.embedding(input_ids))
        return {"loss": torch.nn.CrossEntropyLoss()(logits.view(-1, 7), labels.view(-1)), "logits": logits}


class PredictionHead(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.decoder = torch.nn.Linear(4, 7)

    def forward(self, hidden_states):
        return self.decoder(hidden_states.tanh())


class MaskedLM(transformers.PreTrainedModel):
    """Its output embeddings are in a submodule, as BERT's are."""

    config_class = transformers.PreTrainedConfig

    def __init__(self):
        super().__init__(transformers.PreTrainedConfig())
        self.loss_type = "ForMaskedLM"
        self.embedding = torch.nn.Embedding(7, 4)
        self.predictions = PredictionHead()

    def get_output_embeddings(self):
        return self.predictions.decoder

    def forward(self, input_ids, labels=None):
        logits = self.predictions(self.embedding(input_ids))
        return {"loss": torch.nn.CrossEntropyLoss()(logits.view(-1, 7), labels.view(-1)), "logits": logits}


class SentenceEncoder(torch.nn.Module):
    """The part of `SentenceTransformer`'s interface that its losses use."""

    def __init__(self):
        super().__init__()
        self.embedding = torch.nn.Embedding(16, 4)

    def __getitem__(self, index):
        return self.embedding

    def forward(self, features):
        return {"sentence_embedding": self.embedding(features["input_ids"][:, 0])}
