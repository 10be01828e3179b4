"""transformers' Trainer under fedavg. The four marked lines are all that is Regatta's."""

import torch
from transformers import BertConfig, BertForSequenceClassification, Trainer, TrainingArguments

import regatta


def make_model() -> BertForSequenceClassification:
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    return BertForSequenceClassification(BertConfig(vocab_size=20, num_hidden_layers=1, **sizes))


def data_of(shard: int) -> list[dict[str, torch.Tensor]]:
    """The class says whether most of a sentence's words are from the upper half."""
    draw = torch.Generator().manual_seed(shard)
    sentences = torch.randint(20, [200 + 100 * shard, 7], generator=draw)
    return [{"input_ids": ids, "labels": ((ids >= 10).sum() > 3).long()} for ids in sentences]


def arguments(folder: object, epochs: int, batch_size: int, seed: int) -> TrainingArguments:
    return TrainingArguments(
        output_dir=str(folder),
        num_train_epochs=epochs,
        per_device_train_batch_size=batch_size,
        learning_rate=3e-3,
        # A schedule would start again in each round, and so would the order of one fixed seed.
        lr_scheduler_type="constant",
        seed=seed,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
    )


if __name__ == "__main__":
    run = regatta.init()  # 1
    model = make_model()
    for task in run.rounds(model):  # 2
        data = data_of(task.shard)  # 3
        settings = arguments(run.out_dir, task.local_epochs, task.batch_size, seed=task.round)
        output = Trainer(model, settings, train_dataset=data).train()
        task.send(samples=len(data), metrics={"loss": output.training_loss})  # 4
