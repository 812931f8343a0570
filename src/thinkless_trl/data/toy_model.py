"""A tiny language model and a character tokenizer, made on the spot."""

import string

from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast, set_seed

from ..modes import END_THINK

# Prefills `<think>`, as a reasoning model's template does, so that the warm-up has real work to do on it.
_TEMPLATE = (
    "{% for message in messages %}{{ '<' + message['role'] + '>' + message['content'] }}"
    "{% if message['role'] == 'assistant' %}{{ eos_token }}{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<assistant><think>' }}{% endif %}"
)


def toy_tokenizer() -> PreTrainedTokenizerFast:
    """One token for each printable ASCII character. It has no control tokens yet."""
    vocabulary = {token: index for index, token in enumerate(["<pad>", "<end>", "<unk>", *string.printable])}
    core = Tokenizer(models.WordLevel(vocabulary, unk_token="<unk>"))
    core.pre_tokenizer = pre_tokenizers.Split(Regex(r"[\s\S]"), "isolated")
    core.decoder = decoders.Fuse()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, pad_token="<pad>", eos_token="<end>", unk_token="<unk>")
    tokenizer.add_tokens(["<system>", "<user>", "<assistant>", END_THINK, "\\boxed{"])
    tokenizer.chat_template = _TEMPLATE
    return tokenizer


def toy_model(
    tokenizer: PreTrainedTokenizerFast, width: int = 64, layers: int = 3, context: int = 256, seed: int = 0
) -> LlamaForCausalLM:
    set_seed(seed)
    config = LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=width,
        intermediate_size=3 * width,
        num_hidden_layers=layers,
        num_attention_heads=4,
        num_key_value_heads=4,
        max_position_embeddings=context,
        initializer_range=0.06,
        pad_token_id=tokenizer.pad_token_id,
        eos_token_id=tokenizer.eos_token_id,
        bos_token_id=None,
    )
    return LlamaForCausalLM(config)
