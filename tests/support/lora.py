"""Small models with LoRA adapters, made by real transformers and PEFT."""

import copy
import warnings

import torch

TOKENS = torch.arange(3, 15)[None]


def llama(head="ForCausalLM", **settings):
    import transformers

    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = transformers.LlamaConfig(**{"vocab_size": 40, "num_key_value_heads": 2, **sizes, **settings})
    torch.manual_seed(0)
    return getattr(transformers, f"Llama{head}")(config).eval()


def gpt2():
    import transformers

    config = transformers.GPT2Config(vocab_size=40, n_positions=16, n_embd=32, n_layer=2, n_head=4)
    torch.manual_seed(0)
    return transformers.GPT2LMHeadModel(config).eval()


def adapted(model, **settings):
    """A copy of the model with an adapter, all of whose trained tensors have moved."""
    import peft

    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        result = peft.get_peft_model(copy.deepcopy(model), peft.LoraConfig(**{"r": 4, "lora_alpha": 6, **settings}))
        for parameter in (one for one in result.parameters() if one.requires_grad):
            parameter += 0.1 * torch.randn_like(parameter)
    return result.eval()


def save_both(folder, model, with_adapter, **saving):
    """Return the adapter's folder and the base's."""
    with warnings.catch_warnings(action="ignore"):
        with_adapter.save_pretrained(folder / "adapter", **saving)
    model.save_pretrained(folder / "base")
    return folder / "adapter", folder / "base"


def merged_by_peft(with_adapter):
    with warnings.catch_warnings(action="ignore"):
        return copy.deepcopy(with_adapter).merge_and_unload()


def loaded(kind, folder):
    model, report = kind.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    return model
