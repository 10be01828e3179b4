"""A tiny Qwen2 with a tokenizer, some chats, and plain transformers and PEFT on them."""

import json
import random

import peft
import torch
from tokenizers import pre_tokenizers
from transformers import AutoModelForCausalLM, Qwen2Config, Qwen2ForCausalLM, Qwen2Tokenizer

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
LORA = {"r": 4, "lora_alpha": 8, "target_modules": "all-linear"}


def make_tokenizer(template=CHATML):
    """It has a token for each byte."""
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Qwen2Tokenizer(vocab={letter: at for at, letter in enumerate(letters)}, merges=[])
    tokenizer.add_special_tokens({"additional_special_tokens": ["<|im_start|>", "<|im_end|>"]})
    tokenizer.chat_template = template
    return tokenizer


def save_model(folder, template=CHATML, stop="<|im_end|>"):
    tokenizer = make_tokenizer(template)
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
    config = Qwen2Config(
        vocab_size=len(tokenizer),
        num_attention_heads=4,
        num_key_value_heads=2,
        max_position_embeddings=256,
        tie_word_embeddings=True,
        initializer_range=0.2,
        eos_token_id=tokenizer.convert_tokens_to_ids(stop),
        **sizes,
    )
    Qwen2ForCausalLM(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return tokenizer


def make_chats(count, seed=0):
    draw = random.Random(seed)

    def turn(role):
        return {
            "role": role,
            "content": " ".join(draw.choices(["aye", "no", "port"], k=draw.randint(1, 6))),
        }

    return [
        [turn(role) for role in ["user", "assistant"] * draw.randint(1, 2)] for _ in range(count)
    ]


def save_chats(path, chats):
    path.write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in chats))


def tokens_of(tokenizer, chat):
    """By the rule of CHATML, piece by piece."""
    ids, labels = [], []
    for message in chat:
        pieces = f"<|im_start|>{message['role']}\n", message["content"] + "<|im_end|>", "\n"
        for at, piece in enumerate(pieces):
            own = tokenizer.encode(piece)
            ids += own
            labels += own if at == 1 and message["role"] == "assistant" else [-100] * len(own)
    return ids, labels


def loss_on(model, tokenizer, chats):
    """The mean over all their targets, one chat at a time. Gives it with their number."""
    total = count = 0
    for chat in chats:
        ids, labels = map(torch.tensor, tokens_of(tokenizer, chat))
        logits = model(ids[None]).logits[0, :-1]
        total += torch.nn.functional.cross_entropy(logits, labels[1:], reduction="sum")
        count += (labels[1:] != -100).sum().item()
    return total / count, count


def load_start(folder, adapter=None):
    model = AutoModelForCausalLM.from_pretrained(folder)
    return peft.PeftModel.from_pretrained(model, adapter, is_trainable=True) if adapter else model


def save_adapter(base, folder):
    torch.manual_seed(1)
    config = peft.LoraConfig(**LORA, task_type="CAUSAL_LM", init_lora_weights=False)
    peft.get_peft_model(load_start(base), config).save_pretrained(folder)
