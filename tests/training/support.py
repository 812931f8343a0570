"""Fixed rollouts, and eq. 1 and eq. 4 written out answer by answer with plain transformers."""

import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer

from thinkless_trl import DeGRPOConfig, DeGRPOTrainer

QUIET = {"report_to": "none", "disable_tqdm": True, "save_strategy": "no", "dataloader_pin_memory": False}
# With these, a weight moves by exactly the learning rate times its gradient.
PLAIN_SGD = {"optim": "sgd", "learning_rate": 1.0, "max_grad_norm": 0.0, "lr_scheduler_type": "constant"}

# For each question: four answers, with the paper's reward when the gold is 1.
SCRIPT = {
    "1+0": [
        ("<think>\nhmhmhmhmhmhm</think>\\boxed{1}<end>", 0.5),
        ("<short>\n\\boxed{1}<end>", 1.0),
        ("<short>\n\\boxed{2}<end>", -1.0),
        ("<think>\nhm</think>\\boxed{2}<end>", -1.0),
    ],
    "What is 3 + 4 + 5?": [
        ("<short>", -1.0),
        ("\\boxed{1}<end>", -1.0),
        ("<think>\nhmhmhm\\boxed{1}", -1.0),
        ("<think>\nhmhm</think>\\boxed{1}<end>", 0.5),
    ],
    "7": [("<short>\n\\boxed{1}<end>", 1.0)] * 3 + [("<short>\nso \\boxed{1}<end>", 1.0)],
    "22+9": [("<short>\n\\boxed{1}<end>", 1.0), ("<short><end>", -1.0)] * 2,
}


def user(text):
    return [{"role": "user", "content": text}]


def problems(questions=SCRIPT):
    return Dataset.from_list([{"prompt": user(question), "answer": "1"} for question in questions])


def pairs(count=8):
    return Dataset.from_list(
        [
            {
                "prompt": user(f"{n}+1" * (1 + n % 3)),
                "think": f"{'hm' * (3 + 9 * n)}</think>{n + 1}",
                "short": f"{n + 1}",
            }
            for n in range(count)
        ]
    )


def encode(tokenizer, question):
    return tokenizer.apply_chat_template(user(question), add_generation_prompt=True)["input_ids"]


def scripted_rollout(prompts, trainer):
    tokenizer, first_row = trainer.processing_class, trainer.accelerator.process_index * len(prompts)
    questions = [prompt[0]["content"] for prompt in prompts]
    answers = [SCRIPT[question][row % 4][0] for row, question in enumerate(questions, first_row)]
    return {
        "prompt_ids": [encode(tokenizer, question) for question in questions],
        "completion_ids": [tokenizer.encode(answer) for answer in answers],
        "logprobs": None,
    }


def scripted_groups(tokenizer):
    return [
        (encode(tokenizer, question), [(tokenizer.encode(text), reward) for text, reward in answers])
        for question, answers in SCRIPT.items()
    ]


def rl_trainer(model, output, trainer=None, **settings):
    defaults = {"num_generations": 4, "per_device_train_batch_size": 16, "max_steps": 1, "shuffle_dataset": False}
    args = DeGRPOConfig(str(output), **QUIET | defaults | settings)
    return DeGRPOTrainer(model, args=args, **{"train_dataset": problems()} | (trainer or {}))


def load(folder):
    return AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)


def answer_logps(model, prompt, answer, temperature=1.0):
    """Each answer token's log-probability, and the entropy at its position."""
    logps = (model(torch.tensor([prompt + answer])).logits[0, len(prompt) - 1 : -1] / temperature).log_softmax(-1)
    return logps[range(len(answer)), answer], -(logps.exp() * logps).sum(-1)


def paper_objective(
    model,
    groups,
    old=None,
    ref=None,
    alpha=0.001,
    decoupled=True,
    temperature=1.0,
    beta=0.0,
    entropy_coef=0.0,
    epsilon=0.2,
):
    terms = []
    for prompt, answers in groups:
        baseline = sum(reward for _, reward in answers) / len(answers)
        for answer, reward in answers:
            logp, entropy = answer_logps(model, prompt, answer, temperature)
            ratio = (logp - answer_logps(old or model, prompt, answer, temperature)[0].detach()).exp()
            advantage = reward - baseline
            surrogate = torch.minimum(ratio * advantage, ratio.clamp(1 - epsilon, 1 + epsilon) * advantage)
            term = surrogate.mean()
            if decoupled:
                term = alpha * surrogate[0] + (surrogate[1:].mean() if len(answer) > 1 else 0)
            if beta:
                gap = answer_logps(ref, prompt, answer, temperature)[0].detach() - logp
                term = term - beta * (ratio * (gap.exp() - gap - 1)).mean()
            terms.append(term + entropy_coef * entropy.mean())
    return torch.stack(terms).mean()


def stratified_objective(model, groups, ref=None, old=None, alpha=0.001, temperature=1.0, beta=0.0, epsilon=0.2):
    terms, every_answer = [], [answer for _, answers in groups for answer, _ in answers]
    ranked = sorted(reward for _, answers in groups for _, reward in answers)
    failure = ranked[3 * (len(ranked) - 1) // 100]
    for prompt, answers in groups:
        modes = {}
        for answer, reward in answers:
            modes.setdefault(answer[0], []).append((answer, reward))
        assert len(modes) == 2
        values = {token: sum(reward for _, reward in each) / len(each) for token, each in modes.items()}
        term = 0
        for token, in_mode in modes.items():
            chance = answer_logps(model, prompt, [token], temperature)[0][0].exp()
            term += alpha * max(chance.item(), 0.1) * chance.log() * (values[token] - min(values.values()))
            weight = max(answer_logps(old or model, prompt, [token], temperature)[0][0].exp().item(), 0.5)
            margin = max(0, min(reward for _, reward in in_mode) - failure)
            for place, (answer, reward) in enumerate(in_mode):
                logp = answer_logps(model, prompt, answer, temperature)[0]
                ratio = (logp - answer_logps(old or model, prompt, answer, temperature)[0].detach()).exp()
                advantage = weight * (reward - values[token]) / (len(in_mode) - 1) / (len(answer) - 1)
                if place == 0 and alpha > 1:
                    others = [len(each) - 1 for each in every_answer if each[0] == token and each is not answer]
                    advantage += 2 * (alpha - 1) * margin / (sum(others) / len(others))
                clipped = torch.minimum(ratio * advantage, ratio.clamp(1 - epsilon, 1 + epsilon) * advantage)
                term += clipped[1:].sum()
                if beta:
                    gap = answer_logps(ref, prompt, answer, temperature)[0].detach() - logp
                    term -= beta * weight / len(in_mode) * (ratio * (gap.exp() - gap - 1)).mean()
        terms.append(term)
    return torch.stack(terms).mean()


def ascend(model, objective, learning_rate=1.0):
    objective.backward()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += learning_rate * parameter.grad
    model.zero_grad()


def flat(model):
    return torch.cat([parameter.detach().flatten() for parameter in model.parameters()])


def assert_same_update(trained, expected, start, tolerance=2e-4):
    wanted = flat(expected) - flat(start)
    assert wanted.norm() > 1e-3
    assert (flat(trained) - flat(expected)).norm() < tolerance * wanted.norm()


class Recorder:
    """A reward function that keeps what it saw, in groups of (prompt ids, [(answer ids, reward)])."""

    def __init__(self, tokenizer, group_size):
        self.tokenizer, self.group_size, self.groups = tokenizer, group_size, []

    def __call__(self, prompts, completion_ids, **_):
        rewards = [1.0 if "{1}" in self.tokenizer.decode(ids) else -1.0 for ids in completion_ids]
        rewards = [reward - len(ids) // 12 / 4 for reward, ids in zip(rewards, completion_ids, strict=True)]
        for start in range(0, len(prompts), self.group_size):
            answers = list(zip(completion_ids, rewards, strict=True))[start : start + self.group_size]
            self.groups.append((encode(self.tokenizer, prompts[start][0]["content"]), answers))
        return rewards

    @property
    def answers(self):
        return [answer for _, answers in self.groups for answer, _ in answers]
