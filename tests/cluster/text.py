"""Small language models and token files for the tests, with transformers as the oracle."""

import torch
from safetensors.torch import load_file, save_model
from torch.nn.functional import cross_entropy
from transformers import GPT2Config, GPT2LMHeadModel

NO_DROPOUT = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
# No block's size divides by three ranks.
TINY = {"vocab_size": 101, "n_positions": 13, "n_embd": 22, "n_layer": 2, "n_head": 2} | NO_DROPOUT
LENGTH = 11


def start_gpt2(cluster, config=TINY, noise=0.05):
    """A module with no weight left at 0 or 1, and a job's `model` that starts from it."""
    torch.manual_seed(5)
    module = GPT2LMHeadModel(GPT2Config(**config, bos_token_id=0, eos_token_id=0))
    for parameter in module.parameters():
        parameter.data += noise * torch.randn_like(parameter)
    path = cluster.fresh_path("init.safetensors")
    save_model(module, str(path))
    return module, {"gpt2": config, "init_from": path.name}


def make_tokens(cluster, samples, dtype="uint16", seed=0):
    """The ids of a file of so many samples, and a job's `data` that trains and tests on it."""
    generator = torch.Generator().manual_seed(seed)
    ids = torch.randint(0, TINY["vocab_size"], (samples * LENGTH + 4,), generator=generator)
    path = cluster.fresh_path("tokens.bin")
    ids.numpy().astype(dtype).tofile(path)
    files = {"path": path.name, "test_path": path.name, "dtype": dtype}
    return ids, {"tokens": files, "sequence_length": LENGTH}


def windows(ids, length=LENGTH):
    return ids.unfold(0, length + 1, length)


def loss_on(module, samples):
    logits = module(samples[:, :-1]).logits
    return cross_entropy(logits.flatten(0, 1), samples[:, 1:].flatten())


def tensors_of(results):
    return load_file(results.folder / "model.safetensors")


def client_tensors(folder):
    return [load_file(path) for path in sorted(folder.glob("client_*/model.safetensors"))]


def assert_same_model(results, other, tolerance=1e-5):
    torch.testing.assert_close(tensors_of(results), tensors_of(other), atol=tolerance, rtol=0)
