"""Plain transformers code to compare with, and variants of the tiny hybrid model."""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from thinkless_trl.data.toy_model import toy_tokenizer

QUESTIONS = ["1+1", "What is 22 + 3?", "7", "is 5+5 10?"]


def load(folder):
    return AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)


def load_ordinary(folder):
    """The same weights with `<think>` but no `<short>`, under a template that prefills `<think>\\n`."""
    tokenizer = toy_tokenizer()
    tokenizer.add_tokens(["<think>", "<spare>"])
    tokenizer.chat_template = tokenizer.chat_template.replace("<think>", "<think>\\n")
    return load(folder)[0], tokenizer


@torch.no_grad()
def think_probability(model, tokenizer, question, names=("<think>", "<short>")):
    logits = model(**tokenizer(f"<user>{question}<assistant>", return_tensors="pt")).logits[0, -1]
    return logits[tokenizer.convert_tokens_to_ids(list(names))].softmax(-1)[0].item()


def greedy(model, tokenizer, prompt):
    ids = tokenizer(prompt, return_tensors="pt")["input_ids"]
    return model.generate(ids, do_sample=False, max_new_tokens=40)[0, ids.shape[1] :].tolist()


def shift_logit(model, token_id, amount):
    def hook(_module, _inputs, logits):
        logits[..., token_id] += amount

    model.lm_head.register_forward_hook(hook)
