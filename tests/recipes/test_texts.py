"""What the recipe makes of chats, templates and files."""

import datasets
import pytest
from google.protobuf.json_format import ParseDict

from regatta.recipes._chats import ChatEncoder
from regatta.recipes._language_model import Pretrained
from regatta.recipes._texts import load_samples
from regatta.v1.job_pb2 import JobSpec
from tests.recipes import tiny_qwen

CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "a or assistant?"},
    {"role": "assistant", "content": "a"},
    {"role": "user", "content": "Sure?"},
    {"role": "assistant", "content": " Jä. "},
]
# Each template, and the text that is trained on.
TEMPLATES = {
    "chatml": (tiny_qwen.CHATML, "a<|im_end|> Jä. <|im_end|>"),
    "trims": (
        tiny_qwen.CHATML.replace("m.content", "m.content | trim"),
        "a<|im_end|>Jä.<|im_end|>",
    ),
    "moves the system's turn": (
        "{% for m in messages[1:] %}{% if m.role == 'user' %}[{{ messages[0].content if "
        "loop.revindex <= 2 }}{{ m.content }}]{% else %}{{ m.content }}<|im_end|>{% endif %}"
        "{% endfor %}",
        "a<|im_end|> Jä. <|im_end|>",
    ),
    "has no end token": (
        "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}",
        "a Jä. <|im_end|>",
    ),
}


@pytest.mark.parametrize("name", TEMPLATES)
def test_only_the_assistants_turns_are_trained_on(name):
    template, expected = TEMPLATES[name]
    tokenizer = tiny_qwen.make_tokenizer(template)
    ids, labels = ChatEncoder(tokenizer, tokenizer.encode("<|im_end|>")).encode(CHAT)
    assert tokenizer.decode([label for label in labels if label >= 0]) == expected
    assert all(label in (-100, token) for token, label in zip(ids, labels, strict=True))


@pytest.fixture
def samples_of(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    tiny_qwen.save_model(tmp_path / "base", stop="<|endoftext|>")

    def load(path, holdout=0, **data):
        job = {"model": {"huggingface": {"name": "base"}}, "evaluation": {"holdout": holdout}}
        spec = ParseDict(
            job | {"data": {"dataset": {"path": path, "split": "train"}} | data}, JobSpec()
        )
        return load_samples(spec, Pretrained(spec, tmp_path), tmp_path, 0)

    return load


TEXTS = [f"Böe {n}, from the west" for n in range(30)]


def test_every_form_of_a_file_gives_the_same_samples(tmp_path, samples_of):
    table = datasets.Dataset.from_dict({"text": TEXTS})
    table.to_json(tmp_path / "a[1].jsonl", force_ascii=False)
    table.to_parquet(tmp_path / "a.parquet")
    table.to_csv(tmp_path / "a.csv")
    table.save_to_disk(tmp_path / "saved")
    datasets.DatasetDict(train=table).save_to_disk(tmp_path / "splits")
    (tmp_path / "a.txt").write_text("\n".join(TEXTS))
    names = ["a[1].jsonl", "a.parquet", "a.csv", "a.txt", "saved", "splits"]
    for name in ("a[1].jsonl", "a.csv", "a.txt"):
        saved = b"\xef\xbb\xbf" + (tmp_path / name).read_bytes().replace(b"\n", b"\r\n")
        (tmp_path / f"windows-{name}").write_bytes(saved)
        names.append(f"windows-{name}")
    versions = {name: samples_of(name, 0.3).version for name in names}
    assert versions == dict.fromkeys(names, versions["saved"])
    samples = samples_of("saved", 0.3)
    assert len(samples.train) + len(samples.test) == 30 and 3 < len(samples.test) < 16


def test_a_long_text_loses_no_token_and_a_cut_chat_is_counted(tmp_path, samples_of):
    (tmp_path / "a.txt").write_text("abcdefghij\n\n")
    samples = samples_of("a.txt", sequence_length=4)
    assert [len(ids) for ids in samples.train["input_ids"]] == [4, 4, 4, 2]
    assert samples.notes == ["rows with nothing to train on are left out: 1."]

    tiny_qwen.save_chats(tmp_path / "b.jsonl", [CHAT, CHAT[1:], CHAT[:2]])
    samples = samples_of("b.jsonl", sequence_length=40)
    assert len(samples.train) == 1 and len(samples.notes) == 3


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"messages": [{"from": "human", "value": "a"}]}', 'each with a "role"'),
        ('{"text": 4}', "neither text nor chats"),
        ('{"text": ""}', "no row is left"),
        ('{"text": "a"}\n{"text', "cannot be opened"),
        ('{"messages": [{"role": "Assistant", "content": "a"}]}', 'as "assistant"'),
        ("", "cannot be opened"),
        (None, "cannot be opened"),
    ],
)
def test_data_that_cannot_be_trained_on_is_refused(tmp_path, samples_of, content, message):
    if content is not None:
        (tmp_path / "a.jsonl").write_text(content)
    with pytest.raises(ValueError, match=message):
        samples_of("a.jsonl")


def test_a_saved_table_is_left_as_it_is_and_has_no_other_split(tmp_path, samples_of):
    datasets.Dataset.from_dict({"text": TEXTS}).save_to_disk(tmp_path / "saved")
    before = sorted((tmp_path / "saved").iterdir())
    assert len(samples_of("saved", 0.3).train[0]["labels"]) > 10
    assert sorted((tmp_path / "saved").iterdir()) == before
    with pytest.raises(ValueError, match="cannot be opened"):
        samples_of("saved", dataset={"path": "saved", "split": "train", "test_split": "test"})


def test_a_call_of_a_tool_is_trained_on_without_the_fields_of_other_calls():
    calls = "{{ m.content }}{{ m.tool_calls | tojson if m.tool_calls }}"
    tokenizer = tiny_qwen.make_tokenizer(tiny_qwen.CHATML.replace("{{ m.content }}", calls))
    turn = {"role": "assistant", "content": None, "tool_calls": [{"city": "Oslo", "n": None}]}
    _, labels = ChatEncoder(tokenizer, tokenizer.encode("<|im_end|>")).encode([CHAT[1], turn])
    assert tokenizer.decode([n for n in labels if n >= 0]) == '[{"city": "Oslo"}]<|im_end|>'


def test_a_stop_token_follows_the_last_answer_unless_that_has_no_token():
    tokenizer = tiny_qwen.make_tokenizer("{% for m in messages %}>{{ m.content }}{% endfor %}")
    [stop] = tokenizer.encode("<|endoftext|>")
    encoder = ChatEncoder(tokenizer, [stop])
    _, labels = encoder.encode([CHAT[1], {"role": "assistant", "content": "aye"}])
    assert tokenizer.decode([label for label in labels if label >= 0]) == "aye<|endoftext|>"
    ids, labels = encoder.encode([CHAT[1], {"role": "assistant", "content": ""}])
    assert stop not in ids and max(labels) < 0
