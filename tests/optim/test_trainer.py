import torch
import transformers

from tmn_ref import ConsolidatedAdam, fisher_diagonal


def test_trainer_builds_the_optimizer_without_names_and_it_still_consolidates(tmp_path):
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 9}
    model = transformers.BertForSequenceClassification(transformers.BertConfig(**sizes))
    data = [{"input_ids": torch.randint(9, (5,)), "labels": i % 2} for i in range(8)]
    arguments = transformers.TrainingArguments(tmp_path, max_steps=2, use_cpu=True, report_to=[])
    options = {"lr": 0.01, "decoupled_weight_decay": True}
    trainer = transformers.Trainer(
        model, arguments, train_dataset=data, optimizer_cls_and_kwargs=(ConsolidatedAdam, options)
    )
    trainer.train()
    optimizer, fisher = (
        trainer.optimizer.optimizer,
        fisher_diagonal(model, trainer.get_train_dataloader()),
    )
    optimizer.consolidate(fisher)
    for name, parameter in model.named_parameters():
        assert optimizer.state[parameter]["step"] == 2
        assert torch.equal(optimizer.state[parameter]["fisher"], fisher[name])
