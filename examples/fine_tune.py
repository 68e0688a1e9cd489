"""Fine-tune a pretrained sentence encoder with a new head: `python fine_tune.py`.

It needs torch and transformers, on the executors too, and downloads
sentence-transformers/all-MiniLM-L6-v2 (Apache-2.0). The support messages are made from templates.
"""

import itertools

import torch
from pyspark.sql import SparkSession
from transformers import AutoModel, AutoTokenizer

import sparktrain as st
from sparktrain import metrics, nn, optim

NAME = "sentence-transformers/all-MiniLM-L6-v2"
TOPICS = [
    ["my invoice", "a double charge", "the refund", "my credit card", "the subscription fee"],
    ["my parcel", "the delivery date", "the courier", "a tracking number", "the shipping address"],
    ["my password", "the login page", "a locked account", "my username", "signing in"],
]
TEMPLATES = [
    "Please help with {}.",
    "I have a question about {}",
    "What is wrong with {}?",
    "Re: {}",
]


class Classifier(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = AutoModel.from_pretrained(NAME)
        self.head = torch.nn.Linear(self.encoder.config.hidden_size, len(TOPICS))

    def forward(self, tokens, mask):
        states = self.encoder(tokens, mask).last_hidden_state
        return self.head((states * mask[..., None]).sum(1) / mask.sum(1, keepdim=True))


def messages(spark, tokenizer, subjects):
    rows = []
    for (label, topic), template in itertools.product(enumerate(TOPICS), TEMPLATES):
        for text in map(template.format, topic[subjects]):
            encoded = tokenizer(text, padding="max_length", truncation=True, max_length=16)
            rows.append((encoded["input_ids"], encoded["attention_mask"], label))
    return spark.createDataFrame(rows, ["tokens", "mask", "label"])


def main():
    spark, tokenizer = SparkSession.builder.getOrCreate(), AutoTokenizer.from_pretrained(NAME)
    train, unseen = (messages(spark, tokenizer, part) for part in (slice(4), slice(4, None)))
    torch.manual_seed(0)
    trainer = st.Trainer(
        st.TorchModule(Classifier()),
        loss=nn.CrossEntropyLoss(),
        optimizer={"encoder": optim.AdamW(5e-5), "head": optim.AdamW(1e-2)},
        metrics=[metrics.Accuracy()],
        strategy=st.RingAllReduce(workers=2),
    )
    features = {"tokens": "tokens", "mask": "mask"}
    model = trainer.fit(train, features=features, epochs=4, batch_size=16, validation=unseen)
    print(f"Accuracy on unseen subjects: {model.history[-1]['val_accuracy']:.2f}")
    print(f"The trained module is a {type(model.to_torch()).__name__}.")


if __name__ == "__main__":
    main()
