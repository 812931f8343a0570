"""A stand-in for vLLM 0.35, which has no CPU build. With this folder's parent on the path, TRL's real client runs.

It really samples, with transformers, from the weights last synced. Names, fields and limits follow vLLM's source.
"""

from types import SimpleNamespace

__version__ = "0.35.0"

SamplingParams = RequestOutput = SimpleNamespace


class LLM:
    """Colocate mode."""

    def __init__(self, model, max_model_len=None, **_):
        from .engine import Engine

        self.engine = engine = Engine(model, max_model_len)
        runner = SimpleNamespace(reload_weights=lambda weights_iterator, **_: engine.load(dict(weights_iterator)))
        self.llm_engine = SimpleNamespace(
            model_config=SimpleNamespace(max_model_len=engine.context),
            model_executor=SimpleNamespace(driver_worker=SimpleNamespace(model_runner=runner)),
            reset_encoder_cache=lambda: None,
        )

    def reset_prefix_cache(self):
        return True

    def generate(self, prompts, sampling_params, use_tqdm):
        prompts = [prompt["prompt_token_ids"] for prompt in prompts]
        outputs = []
        for prompt, (ids, logps) in zip(prompts, self.engine.sample(prompts, **vars(sampling_params)), strict=True):
            logprobs = [{id_: SimpleNamespace(logprob=logp, rank=1)} for id_, logp in zip(ids, logps, strict=True)]
            answer = SimpleNamespace(token_ids=ids, logprobs=logprobs)
            outputs.append(SimpleNamespace(prompt_token_ids=prompt, outputs=[answer]))
        return outputs
