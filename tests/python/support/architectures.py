"""Tiny models on real transformers architectures."""

import torch
import torch.nn.functional as F
from torch import nn
from transformers import (
    BertConfig,
    BertForMaskedLM,
    BertForQuestionAnswering,
    BertModel,
    RobertaConfig,
    RobertaForMaskedLM,
    RobertaModel,
)

VOCABULARY, WIDTH, DEPTH = 30, 12, 3
_TINY = {
    "vocab_size": VOCABULARY,
    "hidden_size": WIDTH,
    "num_hidden_layers": DEPTH,
    "num_attention_heads": 3,
    "intermediate_size": 20,
    "max_position_embeddings": 24,
    "hidden_dropout_prob": 0.0,
    "attention_probs_dropout_prob": 0.0,
    "initializer_range": 0.25,
}


class EarlyExitRoberta(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = RobertaModel(RobertaConfig(**_TINY)).double()
        self.heads = nn.ModuleList(nn.Linear(WIDTH, 3).double() for _ in range(DEPTH))

    def forward(self, tokens):
        layers = self.encoder(tokens, output_hidden_states=True).hidden_states[1:]
        return [head(layer.mean(1)) for head, layer in zip(self.heads, layers, strict=True)]


class MultiTaskBert(nn.Module):
    def __init__(self):
        super().__init__()
        self.masked = BertForMaskedLM(BertConfig(**_TINY)).double()
        self.sentiment = nn.Linear(WIDTH, 2).double()

    def forward(self, task, tokens):
        if task == "masked":
            return self.masked(tokens, labels=tokens.roll(1, 1))
        layers = self.masked.bert(tokens, output_hidden_states=True).hidden_states
        if task == "contrast":
            return {"loss": (layers[1][:, 0] @ layers[1][:, 1].T).logsumexp(1).mean()}
        return {"loss": F.cross_entropy(self.sentiment(layers[-1][:, 0]), tokens[:, 0] % 2)}


class ChoiceRoberta(nn.Module):
    """A model that keeps the language-model head from pre-training, but never calls that head."""

    def __init__(self):
        super().__init__()
        self.pretrained = RobertaForMaskedLM(RobertaConfig(**_TINY)).double()
        self.scorer = nn.Linear(WIDTH, 1).double()

    def forward(self, tokens):
        return self.scorer(self.pretrained.roberta(tokens)[0].mean(1)).squeeze(1)


def span_bert():
    return BertForQuestionAnswering(BertConfig(**_TINY)).double()


class SelfInspectingBert(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = BertModel(BertConfig(**_TINY)).double()

    def forward(self, tokens):
        first = next(self.parameters())
        ramp = torch.linspace(0, 1, tokens.shape[1], dtype=first.dtype, device=first.device)
        return self.encoder(tokens).last_hidden_state[..., 0] * ramp


def masked_bert():
    return BertForMaskedLM(BertConfig(**_TINY)).double()
