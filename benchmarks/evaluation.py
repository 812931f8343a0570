"""Time local evaluation against a plain batched `generate` loop, and P(think) on small and tenfold inputs.

    python -m benchmarks.evaluation
    python -m benchmarks.evaluation --model HuggingFaceTB/SmolLM2-135M-Instruct

By default the model is a Llama of 3.4M parameters wired to count down from its prompt's last word. So both sides write
exactly the same answers, whose lengths we set. Times are CPU seconds on one thread, and both include grading.
"""

import argparse
import math
import random
import tempfile

import torch
from datasets import Dataset
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from benchmarks.timing import timed
from thinkless_trl import HybridModel, grade_many
from thinkless_trl.evaluation.run import evaluate_model
from thinkless_trl.evaluation.settings import EvalSettings
from thinkless_trl.evaluation.store import read_samples

BATCH_SIZE = 64
WORDS = 1024
REAL_QUESTIONS = [
    "What is 7 + 5?",
    "A train covers 180 km in 2.5 hours and then 120 km in 1.5 hours. What is its mean speed? Reason step by step.",
    "What is half of 18?",
    "How many days are in a week?",
    "Find all x with x^2 - 5x + 6 = 0. Reason step by step.",
]


def countdown_model():
    vocabulary = {"<end>": 0} | {str(number): number for number in range(1, WORDS)}
    core = Tokenizer(models.WordLevel(vocabulary, unk_token="<end>"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<end>", pad_token="<end>")
    tokenizer.chat_template = "{{ messages[-1]['content'] }}"
    torch.manual_seed(0)
    sizes = {"hidden_size": 256, "intermediate_size": 704, "num_hidden_layers": 4, "num_key_value_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=WORDS, num_attention_heads=8, eos_token_id=0, **sizes)).eval()
    with torch.no_grad():
        embeddings = model.get_input_embeddings().weight.normal_()
        model.lm_head.weight.copy_(0.2 * embeddings.roll(-1, 0))
    return model, tokenizer


def countdown_questions(count, length=None):
    """Half short and half long, near the paper's MATH-500 means (1,000 and 4,000 tokens) divided by 64."""
    rng = random.Random(0)
    questions = []
    for index in range(count):
        mean, sigma = (1000, 4000)[index % 2] / 64, 0.7
        drawn = rng.lognormvariate(math.log(mean) - sigma**2 / 2, sigma)
        words = rng.choices(range(1, WORDS), k=rng.randint(8, 24))
        questions.append(" ".join(map(str, [*words, length or max(2, round(drawn))])))
    return questions


def plain_loop(model, tokenizer, questions, settings):
    conversations = [[{"role": "user", "content": text}] for text in questions for _ in range(settings.repeats)]
    sampling = {"temperature": settings.temperature, "top_p": settings.top_p, "top_k": 0}
    tokenizer.padding_side = "left"
    texts, tokens = [], 0
    for start in range(0, len(conversations), BATCH_SIZE):
        batch = tokenizer.apply_chat_template(
            conversations[start : start + BATCH_SIZE], add_generation_prompt=True, padding=True, return_tensors="pt"
        )
        written = model.generate(
            **batch,
            max_new_tokens=settings.max_new_tokens,
            pad_token_id=tokenizer.eos_token_id,
            do_sample=settings.temperature > 0,
            **(sampling if settings.temperature else {}),
        )[:, batch["input_ids"].shape[1] :]
        texts += tokenizer.batch_decode(written, skip_special_tokens=True)
        tokens += ((written != tokenizer.eos_token_id).sum(1) + 1).clamp(max=written.shape[1]).sum().item()
    grade_many(texts, ["1"] * len(texts))
    return sorted(texts), tokens


def evaluation(model, tokenizer, questions, settings):
    problems = Dataset.from_dict({"prompt": questions, "answer": ["1"] * len(questions)})
    with tempfile.TemporaryDirectory() as folder:
        hybrid = HybridModel.from_model(model, tokenizer, batch_size=BATCH_SIZE)
        evaluate_model(hybrid, {"problems": problems}, folder, settings, progress=False)
        samples = list(read_samples(folder))
    return sorted(sample["text"] for sample in samples), sum(sample["tokens"] for sample in samples)


def compare(label, model, tokenizer, questions, same_answers=True, **options):
    settings = EvalSettings(**{"prompt_template": "{problem}", "max_new_tokens": 512, "modes": ["auto"]} | options)
    plain_time, (plain_texts, plain_tokens) = timed(plain_loop, model, tokenizer, questions, settings)
    our_time, (our_texts, our_tokens) = timed(evaluation, model, tokenizer, questions, settings)
    if same_answers and (plain_texts, plain_tokens) != (our_texts, our_tokens):
        raise SystemExit(f"{label}: the two sides wrote different answers.")
    speedup = (plain_time / plain_tokens) / (our_time / our_tokens)
    print(
        f"{label:42} generate {plain_time:5.1f} s ({plain_tokens} tokens)   "
        f"eval {our_time:5.1f} s ({our_tokens} tokens)   {speedup:.1f}x a token",
        flush=True,
    )


def time_think_probability(model, tokenizer):
    # Any two words can stand for the control tokens: the work is the same.
    model.config.control_tokens = {"think": "1", "short": "2"}
    hybrid = HybridModel.from_model(model, tokenizer, batch_size=BATCH_SIZE)
    for count in (100, 1000):
        seconds, _ = timed(hybrid.think_probability, countdown_questions(count, length=2))
        print(f"P(think), {count:4} questions: {seconds:5.2f} s, {1000 * seconds / count:.1f} ms each")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", help="Time a pretrained model, whose answers are as long as it likes, instead.")
    name = parser.parse_args().model
    torch.set_num_threads(1)
    torch.manual_seed(0)
    if name:
        loaded = AutoModelForCausalLM.from_pretrained(name, dtype="float32"), AutoTokenizer.from_pretrained(name)
    else:
        loaded = countdown_model()
    # Imports and first calls stay out of the timings.
    for side in (plain_loop, evaluation):
        side(*loaded, ["2"], EvalSettings(prompt_template="{problem}", repeats=1, max_new_tokens=2))
    if name:
        compare("5 questions x 5 repeats, at most 160 tokens", *loaded, REAL_QUESTIONS, False, max_new_tokens=160)
        return
    compare("mixed lengths, 5 repeats, paper's sampling", *loaded, countdown_questions(38))
    compare("mixed lengths, 1 repeat, greedy", *loaded, countdown_questions(192), repeats=1, temperature=0)
    compare("equal lengths, 1 repeat, greedy", *loaded, countdown_questions(192, 40), repeats=1, temperature=0)
    time_think_probability(*loaded)


if __name__ == "__main__":
    main()
