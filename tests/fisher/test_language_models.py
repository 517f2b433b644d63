"""Hugging Face models and batches, against a float64 loop over each model's own loss."""

import copy

import pytest
import torch
import transformers
from torch.utils.data import DataLoader

from tmn_ref import fisher_diagonal

SIZES = {"vocab_size": 11, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
T5_SIZES = {"d_ff": 8, "d_kv": 4, "decoder_start_token_id": 0}
MODELS = {
    "GPT2LMHeadModel": {"bos_token_id": 0, "eos_token_id": 0},
    "LlamaForCausalLM": {"intermediate_size": 12},
    "OPTForCausalLM": {"ffn_dim": 12},
    "BertForMaskedLM": {"intermediate_size": 12},
    "BertForSequenceClassification": {"intermediate_size": 12},
    "T5ForConditionalGeneration": T5_SIZES,
}


def build_model(name, **config):
    torch.manual_seed(0)
    model_class = getattr(transformers, name)
    return model_class(model_class.config_class(**SIZES, **MODELS[name], **config))


def make_batch(lengths, has_token_labels=True):
    """The longest sequence is as long as the vocabulary, so no shape shows the class axis."""
    mask = (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]).long()
    tokens = torch.randint(2, 11, mask.shape) * mask
    labels = tokens.where(mask > 0, -100) if has_token_labels else tokens[:, 0] % 2
    return transformers.BatchEncoding(
        {"input_ids": tokens, "attention_mask": mask, "labels": labels}
    )


def compute_expected(model, batches, first_counted=0):
    model = copy.deepcopy(model).double().eval()
    expected = {name: torch.zeros_like(p) for name, p in model.named_parameters()}
    samples = [
        {k: v[i : i + 1] for k, v in b.items()} for b in batches for i in range(len(b["labels"]))
    ]
    for sample in samples:
        token_count = (sample["labels"].flatten()[first_counted:] != -100).sum()
        loss = model(**sample).loss * token_count
        grads = torch.autograd.grad(loss, list(model.parameters()), materialize_grads=True)
        for total, grad in zip(expected.values(), grads, strict=True):
            total += grad**2 / len(samples)
    return expected


@pytest.mark.parametrize("name", MODELS)
def test_a_loader_of_padded_batches_gives_the_fisher_of_the_summed_token_losses(name):
    model = build_model(name)
    batches = [make_batch(n, "Classification" not in name) for n in ([11, 4, 7, 2], [3, 5, 5])]
    actual = fisher_diagonal(model, DataLoader(batches, batch_size=None))
    is_causal = name.endswith(("LMHeadModel", "CausalLM"))
    expected = compute_expected(model, batches, first_counted=int(is_causal))
    torch.testing.assert_close(actual, expected, rtol=2e-3, atol=1e-8, check_dtype=False)
    # T5 adds one table of position biases in every layer.
    assert all("relative_attention_bias" in each for each in actual.general_path_names)


@pytest.mark.parametrize("has_labels", [True, False])
def test_the_sampled_fisher_counts_the_tokens_that_are_not_padding(has_labels):
    model, batch = build_model("LlamaForCausalLM").eval(), make_batch([2, 5])
    outputs = model(**batch, output_hidden_states=True)
    probabilities, hidden = outputs.logits.softmax(2), outputs.hidden_states[-1]
    mask = batch["attention_mask"].clone()
    if has_labels:  # the last token has no next one
        mask[[0, 1], [1, 4]] = 0
    else:
        del batch["labels"]
    expected = torch.einsum(
        "nt,ntc,nth->ch", mask / 2, probabilities * (1 - probabilities), hidden**2
    )
    repeated = {key: value.repeat(1500, 1) for key, value in batch.items()}
    actual = fisher_diagonal(model, repeated, kind="sampled")["lm_head.weight"]
    assert (actual - expected).norm() < 0.08 * expected.norm()


def test_a_loss_that_is_not_cross_entropy_must_be_given():
    model = build_model("BertForSequenceClassification", problem_type="multi_label_classification")
    batch = make_batch([3, 3])
    batch["labels"] = torch.eye(2)  # one label each, so they look like class probabilities
    with pytest.raises(ValueError, match="loss="):
        fisher_diagonal(model, [batch])

    def loss(outputs, targets):
        return torch.binary_cross_entropy_with_logits(outputs.logits, targets, reduction=0).sum(1)

    expected = compute_expected(model, [batch])
    torch.testing.assert_close(
        fisher_diagonal(model, [batch], loss=loss),
        expected,
        rtol=2e-3,
        atol=1e-8,
        check_dtype=False,
    )


@pytest.mark.parametrize("name", ["GPT2LMHeadModel", "BertForMaskedLM"])
def test_autocast_stays_on_the_fused_path_and_close_to_float32(name):
    model, batches = build_model(name), [make_batch([11, 4, 7, 2, 9])]
    dtypes = set()
    model.get_output_embeddings().register_forward_hook(lambda *args: dtypes.add(args[2].dtype))
    expected = fisher_diagonal(model, batches)
    actual = fisher_diagonal(model, batches, autocast_dtype=torch.bfloat16)
    assert actual.general_path_names == [] and torch.bfloat16 in dtypes
    noise_level = 1e-6 * max(value.norm() for value in expected.values())
    for key, value in expected.items():
        assert actual[key].dtype == torch.float32
        assert (actual[key] - value).norm() < 0.06 * value.norm() + noise_level
