import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, GenerationConfig


class Engine:
    def __init__(self, folder, context=None):
        self.folder, self.model = str(folder), AutoModelForCausalLM.from_pretrained(folder)
        self.context = context or self.model.config.max_position_embeddings
        self.adapters, self.syncs = {}, 0

    def load(self, weights):
        assert weights.keys() == dict(self.model.named_parameters()).keys()
        self.model.load_state_dict(weights, strict=False)
        self.syncs += 1

    def load_adapter(self, name, path):
        self.adapters[name] = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(self.folder), path)
        self.syncs += 1

    def sample(self, prompts, max_tokens, stop_token_ids, temperature, top_p, top_k, model=None, n=1, **_):
        """Each answer's ids, its stop token included, and their log-probabilities after temperature."""
        if not prompts:
            return []
        width = max(map(len, prompts))
        if n != 1 or max_tokens < 1 or width + max_tokens > self.context:
            raise ValueError(f"This model's maximum context length is {self.context} tokens.")
        ids = torch.tensor([[0] * (width - len(prompt)) + list(prompt) for prompt in prompts])
        mask = torch.tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts])
        sampling = {"temperature": temperature, "top_p": top_p, "top_k": top_k, "eos_token_id": stop_token_ids}
        config = GenerationConfig(
            do_sample=True, max_new_tokens=max_tokens, output_scores=True, return_dict_in_generate=True, **sampling
        )
        output = self.adapters.get(model, self.model).generate(
            input_ids=ids, attention_mask=mask, generation_config=config
        )
        new = output.sequences[:, width:]
        logps = torch.stack(output.scores, 1).log_softmax(2).gather(2, new[:, :, None])[:, :, 0]
        answers = []
        for row, row_logps in zip(new.tolist(), logps.tolist(), strict=True):
            length = next((index + 1 for index, id_ in enumerate(row) if id_ in stop_token_ids), len(row))
            answers.append((row[:length], row_logps[:length]))
        return answers
