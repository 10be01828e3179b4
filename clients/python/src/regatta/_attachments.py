"""Files that the results need beside the model. A download has each as one tensor of bytes."""

from regatta.v1.job_pb2 import JobSpec

# From a tensor's name to its bytes.
Attachments = dict[str, bytearray]

# The prefix of the tensors that hold a pretrained model's files.
OF_BASE = "pretrained/"
# What transformers reads of a pretrained model, beside its weights and its config.json.
COMPANIONS = (
    "generation_config.json",
    "chat_template.jinja",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "tokenizer.json",
    "tokenizer.model",
    "vocab.json",
    "merges.txt",
)


def is_fine_tune(job: JobSpec) -> bool:
    return job.model.HasField("pretrained") or job.model.HasField("huggingface")


def is_attachment(job: JobSpec, tensor: str) -> bool:
    if job.model.HasField("torchscript"):
        return tensor.startswith("torchscript/")
    return is_fine_tune(job) and tensor.startswith(OF_BASE)
