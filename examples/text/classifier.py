"""The model, the task and the loader that text.toml names. Every node has this file and data/labels.txt."""

import csv
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from torch import nn
from torch.nn.functional import cross_entropy
from transformers import AutoModel, AutoTokenizer

import fedtier

PRETRAINED = "sentence-transformers/all-MiniLM-L6-v2"
MOST_TOKENS = 32
LABELS = (Path(__file__).parent / "data" / "labels.txt").read_text(encoding="utf-8").splitlines()


def read_csv(path):
    with Path(path).open(newline="", encoding="utf-8") as file:
        return [{"text": row["text"], "label": LABELS.index(row["label"])} for row in csv.DictReader(file)]


class Classifier(nn.Module):
    """peft freezes the encoder. Every node loads the same weights for it, so they never travel."""

    def __init__(self):
        super().__init__()
        encoder = AutoModel.from_pretrained(PRETRAINED)
        # The new head needs a high learning rate. A small alpha keeps the adapters' steps small beside it.
        self.encoder = get_peft_model(encoder, LoraConfig(r=8, lora_alpha=1, target_modules=["query", "value"]))
        self.head = nn.Linear(encoder.config.hidden_size, len(LABELS))

    def forward(self, input_ids, attention_mask):
        tokens = self.encoder(input_ids=input_ids, attention_mask=attention_mask).last_hidden_state
        mask = attention_mask.unsqueeze(2)
        return self.head((tokens * mask).sum(1) / mask.sum(1))


class Classify(fedtier.Task):
    def __init__(self):
        self.tokenizer = AutoTokenizer.from_pretrained(PRETRAINED, model_max_length=MOST_TOKENS)

    def collate(self, rows):
        tokens = self.tokenizer([row["text"] for row in rows], padding=True, truncation=True, return_tensors="pt")
        return tokens["input_ids"], tokens["attention_mask"], torch.tensor([row["label"] for row in rows])

    def loss(self, model, batch):
        *inputs, labels = batch
        return cross_entropy(model(*inputs), labels, reduction="none")

    def metrics(self, model, batch):
        *inputs, labels = batch
        return {"accuracy": model(*inputs).argmax(1) == labels}
