"""`worker tokenize`: its ids against transformers, and how it reads the files people save."""

import csv
import io
import json
import os
import random
import subprocess

import numpy as np
import pytest
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, trainers
from tokenizers import pre_tokenizers as pre
from transformers import AutoTokenizer

from tools.cluster import check_for_crash
from tools.processes import BIN

END = "<|endoftext|>"
LLAMA3_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
PIECES = [
    *["the", "boat", "won", "regatta", "The", "HARBOUR", "it's", "WE'LL", "'ve", "'", "_x"],
    *["café", "cafe\u0301", "Straße", "naïve", "\ufb01n", "'\u017f", "İ", "привет", "λόγος"],
    *["日本語", "の", "。", "한국어", "مرحبا", "שלום", "नमस्ते", "ไทย", "\U0001d538"],
    "\U0001fbf1",
    *["🙂", "👩\u200d👩\u200d👧", "🇨🇭", "❤\ufe0f", "👍🏽", "\ufffd", "\ufeff", "\u200b", "\xad"],
    *["1", "2024", "1234567", "3.14", "²", "½", "٣", "Ⅷ", "...", "?!", "$", "<", "|>", "\\", '"'],
    *[" "] * 30,
    *["  ", "     ", "\n", "\n\n", " \n ", "\t", "\r\n", "\r", "\v", "\f", "\x1c", "\x7f", "\0"],
    *["\xa0", "\x85", "\u2003", "\u2028", "\u3000", "\u180e", "▁", "Ġ"],
    *[END, "<s>", "</s>", "<|im_start|>", "[L]", "[R]", "solo", "two words", "<0x41>"],
]
ADDED = [
    AddedToken("[L]", lstrip=True, normalized=False),
    AddedToken("[R]", rstrip=True, normalized=False),
    AddedToken("solo", single_word=True),
    AddedToken("two words"),
    AddedToken("two"),
]
ALL = ["--valid=0", "--test=0"]


def jumble(seed, pieces):
    return "".join(random.Random(seed).choices(PIECES, k=pieces))


def steps_of(style):
    """The normaliser, the pre-tokenizer, and the options of BPE."""
    plain_bytes = pre.ByteLevel(add_prefix_space=False, use_regex=False)
    llama3 = pre.Sequence([pre.Split(Regex(LLAMA3_PATTERN), "isolated"), plain_bytes])
    digits = pre.Sequence([pre.Digits(True), pre.ByteLevel(add_prefix_space=False)])
    marks = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    unknown = {"unk_token": "<unk>", "fuse_unk": True}
    fallback = unknown | {"byte_fallback": True}
    return {
        "gpt2": (None, pre.ByteLevel(add_prefix_space=False), {}),
        "spaced": (normalizers.NFC(), pre.ByteLevel(add_prefix_space=True), {}),
        "digits": (None, digits, {}),
        "llama3": (None, llama3, {"ignore_merges": True}),
        "llama2": (marks, None, fallback),
        "metaspace": (None, pre.Metaspace(prepend_scheme="first", split=False), fallback),
        "unknowns": (normalizers.NFKC(), pre.Sequence([pre.Digits(), pre.Metaspace()]), unknown),
    }[style]


def save_tokenizer(folder, style="gpt2", **config):
    """Trains a small tokenizer into `folder`. `config` goes into its tokenizer_config.json."""
    normalizer, splitter, options = steps_of(style)
    byte_level = "unk_token" not in options
    tokenizer = Tokenizer(models.BPE(**options))
    tokenizer.normalizer = normalizer
    # As in Llama 2's vocabulary, no token then reaches into the next word.
    tokenizer.pre_tokenizer = splitter or pre.Metaspace(prepend_scheme="never")
    alphabet = pre.ByteLevel.alphabet() if byte_level else []
    special = [END] if byte_level else ["<unk>", "<s>", "</s>"]
    trainer = trainers.BpeTrainer(
        vocab_size=700,
        special_tokens=special,
        initial_alphabet=alphabet,
        limit_alphabet=256 if byte_level else 90,
        show_progress=False,
    )
    tokenizer.train_from_iterator([jumble(seed, 60) for seed in range(150)], trainer)
    tokenizer.pre_tokenizer = splitter
    tokenizer.decoder = decoders.ByteLevel() if byte_level else decoders.Metaspace()
    saved = json.loads(tokenizer.to_str())
    # No merge leads to this token: only ignore_merges finds it.
    extra = ["ĠHARBOUR"] if byte_level else [f"<0x{byte:02X}>" for byte in range(256)]
    for token in extra:
        saved["model"]["vocab"].setdefault(token, len(saved["model"]["vocab"]))
    tokenizer = Tokenizer.from_str(json.dumps(saved))
    tokenizer.add_tokens(ADDED)
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    defaults = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": special[-1]}
    (folder / "tokenizer_config.json").write_text(json.dumps(defaults | config))
    if not (folder / "config.json").exists():
        kind = "gpt2" if style == "gpt2" else "llama"
        (folder / "config.json").write_text(json.dumps({"model_type": kind}))
    return folder


def tokenize(file, model, *flags, code=0, env=None):
    """Writes into the folder "out" beside `file`."""
    command = [BIN / "worker", "tokenize", file, "--model", model, "--out", file.parent / "out"]
    done = subprocess.run(
        [*command, *flags], capture_output=True, text=True, env=env, timeout=120, check=False
    )
    check_for_crash(done.stderr)
    assert code in (None, done.returncode), done.stderr
    return done


def ids_in(path):
    dtype = json.loads((path.parent / "clients.json").read_text())["dtype"]
    return np.fromfile(path, dtype).tolist()


def ids_of(file, model, *flags, env=None):
    tokenize(file, model, *ALL, *flags, env=env)
    return ids_in(file.parent / "out/1/train_0.bin")


def expected_ids(oracle, documents):
    encoded = oracle(documents, add_special_tokens=False)["input_ids"]
    return [token for ids in encoded for token in (oracle.eos_token_id, *ids)][1:]


def write(path, contents):
    path.write_bytes(contents if isinstance(contents, bytes) else contents.encode())
    return path


def check_against_transformers(folder, model):
    oracle = AutoTokenizer.from_pretrained(model)
    documents = [jumble(seed, 1 + seed % 40) for seed in range(1000, 2500)]
    documents = [text for text in documents if text.strip(" \t\n\r\v\f")]
    lines = "".join(json.dumps({"text": text}) + "\n" for text in documents)
    assert ids_of(write(folder / "a.jsonl", lines), model) == expected_ids(oracle, documents)
    # Plain text comes in blocks of 256 KiB, and the cuts between them must not show.
    text = jumble(1, 150_000).replace("\r", "").replace("\0", "")
    assert ids_of(write(folder / "a.txt", text), model) == expected_ids(oracle, [text])


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_tokenizer(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def oracle(model):
    return AutoTokenizer.from_pretrained(model)


@pytest.mark.parametrize(
    ("style", "config"),
    [
        *[(style, {}) for style in ("spaced", "digits", "llama3", "metaspace", "unknowns")],
        ("llama2", {}),
        ("llama3", {"split_special_tokens": True, "pad_token": "?!"}),
        ("gpt2", {"tokenizer_class": None}),
        ("digits", {"tokenizer_class": "GPT2Tokenizer", "additional_special_tokens": ["<s>"]}),
        ("gpt2", {"additional_special_tokens": ["<s>"], "pad_token": "</s>"}),
        ("llama2", {"tokenizer_class": "LlamaTokenizer"}),
        ("llama2", {"tokenizer_class": "LlamaTokenizerFast", "legacy": True}),
        ("llama2", {"tokenizer_class": "LlamaTokenizer", "add_prefix_space": False}),
        ("llama2", {"tokenizer_class": None}),
    ],
    ids=str,
)
def test_ids_are_those_of_transformers(tmp_path, style, config):
    check_against_transformers(tmp_path, save_tokenizer(tmp_path / "model", style, **config))


@pytest.mark.long
@pytest.mark.parametrize("name", ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_ids_of_a_published_model_are_those_of_transformers(tmp_path, name):
    done = tokenize(write(tmp_path / "a.txt", "Hello there"), name, *ALL, code=None)
    if any(sign in done.stderr for sign in ("the hub", "OFFLINE")) and done.returncode != 0:
        pytest.skip(done.stderr)
    check_against_transformers(tmp_path, name)


def test_a_vocabulary_and_merges_are_enough(tmp_path):
    folder = save_tokenizer(tmp_path / "model", tokenizer_class="GPT2Tokenizer")
    Tokenizer.from_file(str(folder / "tokenizer.json")).model.save(str(folder))
    (folder / "tokenizer.json").unlink()
    check_against_transformers(tmp_path, folder)


def test_long_runs_take_no_quadratic_time(tmp_path, model, oracle):
    text = "the" * 100_000 + " " * 300_000 + "." * 300_000
    assert ids_of(write(tmp_path / "a.txt", text), model) == expected_ids(oracle, [text])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"normalizer": {"type": "Precompiled"}}, 'normalizer "Precompiled" is not supported'),
        ({"pre_tokenizer": {"type": "Whitespace"}}, '"Whitespace" is not supported'),
        ({"pre_tokenizer": {"type": "Split", "behavior": "Removed"}}, '"Removed" is not supported'),
        ({"model": {"type": "Unigram"}}, 'model "Unigram" is not supported'),
        ({"model": {"vocab": {"a": 0}, "merges": ["a b"]}}, "its vocabulary lacks"),
        ({"model": {"vocab": {}, "merges": [], "dropout": 0.1}}, '"dropout" is not supported'),
        ({"added_tokens": [7]}, "malformed"),
    ],
)
def test_a_tokenizer_is_refused_rather_than_approximated(tmp_path, change, message):
    path = save_tokenizer(tmp_path / "model") / "tokenizer.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    assert message in tokenize(write(tmp_path / "a.txt", "Hello"), path.parent, code=1).stderr


TEXTS = ["Café, crème; 🙂", 'She said "go"\nand went', " 日本語"]


def table(delimiter=",", names=("id", "text")):
    out = io.StringIO()
    csv.writer(out, delimiter=delimiter, lineterminator="\n").writerows([names, *enumerate(TEXTS)])
    return out.getvalue()


JSON_LINES = "".join(json.dumps({"id": 1, "text": text}) + "\n" for text in TEXTS)
SAVED = {
    "plain.csv": table(),
    "bom.csv": table(names=("id", " Text ")).encode("utf-8-sig"),
    "utf16.tsv": table("\t").replace("\n", "\r\n").encode("utf-16"),
    "big-endian.csv": ("\ufeff" + table()).encode("utf-16-be"),
    "mac.csv": table().replace("\n", "\r").rstrip(),
    "semicolons.CSV": "sep=;\n" + table(";"),
    "title.csv": "Race reports, 2024\nExported today,\n\n" + table(),
    "gaps.csv": table().replace("\n1,", "\n\n,\n7,\nid,text\n1,") + "\n\n",
    "one.csv": 'report\nCafé, crème; 🙂\n"She said ""go""\nand went"\n 日本語\n',
    "plain.jsonl": JSON_LINES,
    "windows.jsonl": JSON_LINES.replace("\n", "\r\n\r\n").replace("text", "TEXT").encode("utf-16"),
    "array.json": json.dumps([{"id": 1, "text": text} for text in TEXTS], indent=2),
    "windows.json": json.dumps([{"text": t} for t in TEXTS], ensure_ascii=False).encode("utf-16"),
    "indented.jsonl": "\n".join(json.dumps({"text": text}, indent=2) for text in TEXTS),
    "one.ndjson": "\n".join(json.dumps({"body": text}) for text in [*TEXTS, None, ""]),
}


@pytest.mark.parametrize("name", SAVED)
def test_files_are_read_as_people_save_them(tmp_path, model, oracle, name):
    assert ids_of(write(tmp_path / name, SAVED[name]), model) == expected_ids(oracle, TEXTS)


def test_records_of_an_array_may_cross_blocks(tmp_path, model, oracle):
    texts = [f'{i} "🙂"],\n{{é' * (40_000 if i == 9000 else 1 + i % 9) for i in range(12_000)]
    array = json.dumps([{"text": text} for text in texts], ensure_ascii=False, indent=1)
    assert ids_of(write(tmp_path / "a.json", array), model) == expected_ids(oracle, texts)
    file = write(tmp_path / "b.json", array[:-2] + ",\n7]")
    assert f"line {array.count(chr(10)) + 1}: " in tokenize(file, model, code=2).stderr


@pytest.mark.parametrize(
    ("key", "role", "content", "names"),
    [
        ("messages", "role", "content", ["system", "user", "assistant"]),
        ("conversations", "from", "value", ["system", "human", "gpt"]),
    ],
)
def test_a_chat_is_one_document(tmp_path, model, oracle, key, role, content, names):
    parts = [{"type": "text", "text": "Who "}, {"type": "text", "text": "won?"}]
    turns = [{role: n, content: c} for n, c in zip(names, ["Be brief.", parts, "We."], strict=True)]
    file = write(tmp_path / "a.json", json.dumps([{"id": i, key: turns[i:]} for i in range(2)]))
    talk = "user: Who won?\nassistant: We."
    assert ids_of(file, model) == expected_ids(oracle, [f"system: Be brief.\n{talk}", talk])


@pytest.mark.parametrize(
    ("name", "contents", "blank", "unread"),
    [
        (
            "a.jsonl",
            '{"text": "a"}\n{}\n{"text": " ", "title": "b"}',
            "2, the first on line 2",
            "title",
        ),
        ("a.csv", "id,text\n1,a\n2,\n", "1, the first on line 3", "id"),
        (
            "a.json",
            '[{"messages": []}, {"messages": [{"role": "a", "content": "b", "name": "c"}]}]',
            "1, the first on line 1",
            "messages.name",
        ),
    ],
)
def test_what_is_left_out_is_reported(tmp_path, model, name, contents, blank, unread):
    notes = tokenize(write(tmp_path / name, contents), model, *ALL).stderr
    assert f"left out: {blank}." in notes and f'not read: "{unread}".' in notes


def test_rows_and_characters_may_cross_blocks(tmp_path, model, oracle):
    texts = [f'{i} "🙂"\né' * (60_000 if i == 9000 else 1 + i % 9) for i in range(12_000)]
    rows = "".join('"{}",x\n'.format(text.replace('"', '""')) for text in texts)
    file = write(tmp_path / "a.csv", rows.replace("\n", "\r\n").encode("utf-16"))
    assert ids_of(file, model, "--no-header", "--column=1") == expected_ids(oracle, texts)


@pytest.mark.parametrize(
    ("name", "contents", "flags", "message"),
    [
        ("a.csv", "title,body\na,b\n", [], 'Choose from "title", "body" with --column'),
        ("a.csv", "title,body\na,b\n", ["--column=3"], 'no column "3"'),
        ("a.csv", "text,text\na,b\n", [], "several columns"),
        ("a.csv", "id,text\n1,a\n2,b, c\n", [], "line 3: the row has 3 cells"),
        ("a.csv", 'id,text\n1,"a\nb"\n2\n', [], "line 4: the row has 1 cell"),
        ("a.csv", 'id,text\n1,a\n2,"b\n3,c\n', [], "line 3: a quote is never closed"),
        ("a.csv", 'id,text\n1,"a" b\n', [], "line 2: text follows a closing quote"),
        ("a.csv", "id,text\n1,a\n,b\n", ["--by=id"], "line 3: --by has no value"),
        ("a.csv", "id,text\n1,a\n", ["--by=id"], 'client "1" has 1 document'),
        ("a.csv", "id,text\n", [], "has no text"),
        ("a.csv", "", [], "no rows"),
        ("a.txt", "one\ncafé\n".encode("cp1252"), [], "line 2: this is neither UTF-8"),
        ("a.txt", "one".encode("utf-16-le"), [], "UTF-16 with a byte order mark"),
        ("a.txt", "café".encode()[:-1], [], "line 1: this is neither UTF-8"),
        ("a.txt", "a,b", ["--column=1"], "plain text has no columns"),
        ("a.jsonl", '{"text": "a"}\n{"text": "b\n', [], "line 2: this is not JSON"),
        ("a.jsonl", '{"text": "a"}\n{"body": "b"}\n', [], 'line 2: there is no key "text"'),
        ("a.jsonl", '{"text": ["a"]}', [], "holds an array"),
        ("a.jsonl", '{"a": "a"}\n{"a": "b", "q": "c"}', [], "line 2: nothing is called"),
        ("a.json", '[{"text": "a"},\n"b"]', [], "line 2: this is a JSON string"),
        ("a.json", '[{"text": "a"},\n{\n"text": b}]', [], "line 3: this is not JSON"),
        ("a.json", '[{"text": "a"},\n\n{"body": "b"}]', [], 'line 3: there is no key "text"'),
        ("a.json", '[{"text": "a"}\n{"text": "b"}]', [], "line 2: a comma is missing"),
        ("a.json", '[{"text": "a"},\n]', [], "line 2: this is not JSON"),
        ("a.json", '[{"text": "a"}\n', [], "the array is never closed"),
        ("a.json", '[{"text": "a"}]\n[{"text": "b"}]', [], "line 2: more follows"),
        ("a.json", '[{"text": "a"},\n{"text": "é"}]'.encode("cp1252"), [], "line 2: "),
        ("a.jsonl", '{"messages": [{"role": "user"}]}', [], 'message 1: it needs "role" and'),
        ("a.jsonl", '{"messages": [{"role": "a", "content": [{}]}]}', [], "not all text"),
        ("a.jsonl", '{"messages": [{"role": "a", "tool_calls": [1]}]}', [], "calls a tool"),
        ("a.txt", "a", ["--valid=0.5", "--test=0.5"], "together below 1"),
        ("a.txt", "a", ["--valid=nan"], "together below 1"),
        ("a.txt", "a", ["--clients=0"], "--clients must be"),
        ("a.txt", "a", ["--format=json"], 'Did you mean "jsonl"'),
    ],
)
def test_bad_input_is_named_and_leaves_nothing(tmp_path, model, name, contents, flags, message):
    assert message in tokenize(write(tmp_path / name, contents), model, *flags, code=2).stderr
    assert not list(tmp_path.glob("out/*"))


def documents_in(folder, oracle, client):
    """Of its train, valid and test files."""
    paths = [folder / f"{split}_{client}.bin" for split in ("train", "valid", "test")]
    return [oracle.decode(ids_in(path)).split(END) for path in paths]


def test_a_column_makes_clients_in_numeric_order(tmp_path, model, oracle):
    topics = ["10", "9", "-1"]
    rows = [f"{topic},head {topic},body {i}" for i in range(20) for topic in topics]
    file = write(tmp_path / "a.csv", "\n".join(rows))
    flags = ["--no-header", "--column=2", "--column=3", "--by=1", "--test=0.25"]
    printed = tokenize(file, model, *flags).stdout
    job = json.loads("{" + printed[printed.index('"data"') :] + "}")
    assert job["data"]["tokens"] == {"path": "out/3", "dtype": "uint16"}
    assert job["workers"] == {"count": 3}
    folder = tmp_path / "out/3"
    clients = json.loads((folder / "clients.json").read_text())["clients"]
    assert [client["value"] for client in clients] == topics[::-1]
    for i, topic in enumerate(topics[::-1]):
        train, valid, test = documents_in(folder, oracle, i)
        assert (len(train), len(valid), len(test)) == (13, 2, 5)
        assert set(train + valid + test) == {f"head {topic} body {n}" for n in range(20)}
        assert clients[i]["tokens"]["test"] == len(ids_in(folder / f"test_{i}.bin"))

    first = documents_in(folder, oracle, 0)
    tokenize(file, model, *flags, "--seed=1")
    assert documents_in(folder, oracle, 0) != first
    tokenize(file, model, *flags, "--dtype=uint32")
    assert documents_in(folder, oracle, 0) == first
    assert os.listdir(tmp_path / "out") == ["3"]


def test_values_that_look_alike_are_pointed_out(tmp_path, model):
    file = write(tmp_path / "a.csv", "topic,text\nCafé,a\ncafe\u0301,b\n Café ,c\n")
    assert "look alike" in tokenize(file, model, "--by=topic", *ALL).stderr
    assert os.listdir(tmp_path / "out") == ["2"]


def test_documents_are_dealt_in_turn(tmp_path, model, oracle):
    file = write(tmp_path / "a.jsonl", "".join(f'{{"text": "{i}"}}\n' for i in range(21)))
    tokenize(file, model, "--clients=2")
    for client in range(2):
        splits = documents_in(tmp_path / "out/2", oracle, client)
        assert sorted(int(text) for split in splits for text in split) == [*range(client, 21, 2)]


def test_plain_text_is_dealt_in_runs(tmp_path, model, oracle):
    text = "the boat won\n" * 50
    tokenize(write(tmp_path / "a.txt", text.replace("\n", "\r\n")), model, "--clients=2")
    names = [f"{split}_{i}.bin" for i in range(2) for split in ("train", "valid", "test")]
    ids = [token for name in names for token in ids_in(tmp_path / "out/2" / name)]
    assert ids == expected_ids(oracle, [text])


def test_other_peoples_files_are_not_replaced(tmp_path, model):
    theirs = tmp_path / "out/1/train_0.bin"
    theirs.parent.mkdir(parents=True)
    write(theirs, "theirs")
    assert "did not write" in tokenize(write(tmp_path / "a.txt", "a"), model, *ALL, code=1).stderr
    assert theirs.read_text() == "theirs"
