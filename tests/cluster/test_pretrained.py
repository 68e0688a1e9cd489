"""Pretrained models from Hugging Face train as in PyTorch."""

import itertools
import sys

import pandas as pd
import pytest

import sparktrain as st
from sparktrain import optim
from tests.cluster.sessions import own_session
from tests.cluster.test_install import run
from tests.conftest import ROOT
from tests.test_examples import figure

pytestmark = [pytest.mark.soak, pytest.mark.timeout(400)]

SUBJECTS = {
    "billing": [
        "my invoice",
        "a double charge",
        "the refund",
        "my credit card",
        "the fee",
        "a bill",
    ],
    "delivery": ["my parcel", "the courier", "a tracking number", "the shipment", "a package"],
}
TEMPLATES = [
    "Please help with {}.",
    "I have a question about {}",
    'What is "wrong" with {}?',
    "Re: {}",
]


def example(name, folder, *arguments):
    properties = "--conf spark.ui.enabled=false --conf spark.sql.shuffle.partitions=4"
    settings = f"--master local[2] {properties} pyspark-shell"
    variables = {"PYTHONPATH": str(ROOT), "PYSPARK_SUBMIT_ARGS": settings}
    return run(sys.executable, ROOT / "examples" / name, *arguments, cwd=folder, **variables).stdout


def require_hub(model):
    try:
        pytest.importorskip("huggingface_hub").hf_hub_download(model, "config.json")
    except OSError:
        pytest.skip("Hugging Face is out of reach")


def test_an_encoder_fine_tunes_on_raw_text_and_scores_it_in_another_process(tmp_path):
    require_hub("sentence-transformers/all-MiniLM-L6-v2")
    rows = [
        (kind, greeting + template.format(subject))
        for kind, subjects in SUBJECTS.items()
        for greeting, template, subject in itertools.product(
            [
                "",
                "Hello, ",
                "Hi! ",
                "Dear team: ",
                "Urgent. ",
                "Good morning, ",
                "Sorry, ",
                "Again: ",
            ],
            TEMPLATES,
            subjects,
        )
    ]
    pd.DataFrame(rows, columns=["type", "text"]).to_csv(tmp_path / "messages.csv", index=False)
    assert figure("messages", example("fine_tune.py", tmp_path, "messages.csv", "model")) > 0.95

    script = """
import sparktrain as st
model = st.load("model", trust=True)
shares = model.predict_proba({"text": ["Where is my delivery?", "Why was I charged twice?"]})
print(*(model.classes[best] for best in shares.argmax(1)))
"""
    printed = run(sys.executable, "-c", script, cwd=tmp_path, PYTHONPATH=str(ROOT)).stdout
    assert printed.split() == ["delivery", "billing"]


def test_lora_has_small_checkpoints_resumes_and_hands_its_adapter_to_peft(tmp_path):
    require_hub(name := "distilbert/distilgpt2")
    import torch
    from peft import PeftModel
    from transformers import AutoModelForCausalLM, AutoTokenizer

    subjects = itertools.chain(*SUBJECTS.values())
    texts = [template.format(subject) for subject in subjects for template in TEMPLATES]
    pd.DataFrame({"text": texts}).to_csv(tmp_path / "texts.csv", index=False)
    example("lora.py", tmp_path, "texts.csv", "adapter", "1")
    (first,) = (folder := tmp_path / "adapter-checkpoints").glob("step-*/checkpoint.json")
    written = first.stat().st_mtime_ns
    printed = example("lora.py", tmp_path, "texts.csv", "adapter", "2")
    assert first.stat().st_mtime_ns == written
    sizes = [file.stat().st_size for file in (folder / "slices").iterdir()]
    assert len(sizes) == len(list(folder.glob("step-*"))) == 2
    assert 1e6 < min(sizes) < sum(sizes) < 5e6

    tokenizer = AutoTokenizer.from_pretrained(name, pad_token="<|endoftext|>")
    inputs = tokenizer(texts, padding=True, return_tensors="pt")
    labels = inputs["input_ids"].masked_fill(inputs["attention_mask"] == 0, -100)
    adapted = PeftModel.from_pretrained(
        AutoModelForCausalLM.from_pretrained(name), tmp_path / "adapter"
    )
    with torch.no_grad():
        loss = adapted(**inputs, labels=labels).loss.item()
        with adapted.disable_adapter():
            assert loss < adapted(**inputs, labels=labels).loss.item() - 0.5
    assert loss == pytest.approx(figure("texts", printed), abs=1e-3)


@pytest.fixture
def spark():
    """Not the shared one, which later tests' sessions of their own would take over and stop."""
    with own_session("local[2]") as session:
        yield session


def test_a_language_model_in_padded_micro_batches_takes_the_step_of_the_whole_batch(spark):
    require_hub(name := "distilbert/distilgpt2")
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(name, pad_token="<|endoftext|>")
    module = AutoModelForCausalLM.from_pretrained(name, attn_pdrop=0, embd_pdrop=0, resid_pdrop=0)
    texts = [" ".join(SUBJECTS["billing"][: 1 + at % 6]) + "." * at for at in range(8)]

    def collate(batch):
        inputs = tokenizer(batch["text"], padding=True, return_tensors="pt")
        ignored = inputs["attention_mask"] == 0
        return {**inputs, "labels": inputs["input_ids"].masked_fill(ignored, -100)}

    trainer = st.Trainer(
        st.TorchModule(module),
        loss=st.ModelLoss(count=lambda inputs: (inputs["labels"][:, 1:] != -100).sum()),
        optimizer=optim.SGD(0.01),
        strategy=st.RingAllReduce(workers=2),
        micro_batch_size=2,
    )
    df = spark.createDataFrame([(text,) for text in texts], ["text"])
    model = trainer.fit(df, features=["text"], label=None, collate=collate, verbose=False)

    (loss := module(**collate({"text": texts})).loss).backward()
    assert model.history[0]["loss"] == pytest.approx(loss.item(), rel=1e-5)
    errors, steps = [], []
    for name, parameter in module.named_parameters():
        steps.append((step := -0.01 * parameter.grad).norm())
        errors.append((torch.tensor(model.weights[name]) - (parameter.detach() + step)).norm())
    assert torch.stack(errors).norm() < 1e-4 * torch.stack(steps).norm()
