"""The private parts of TRL, transformers and Accelerate that the trainers override or call.

A renamed method would silently stop being overridden. What each one does is checked by the gradient, resume, process
and vLLM tests.
"""

import inspect

import pytest
from accelerate.state import GradientState
from transformers import Trainer
from trl import GRPOTrainer, SFTTrainer
from trl.generation.vllm_client import VLLMClient

from thinkless_trl import DeGRPOTrainer, HybridSFTTrainer

LEADING_PARAMETERS = {
    (GRPOTrainer, "_prepare_inputs"): "generation_batch",
    (GRPOTrainer, "_tokenize_prompts"): "prompts",
    (GRPOTrainer, "_generate"): "prompts",
    (GRPOTrainer, "_generate_single_turn"): "prompt_ids images num_generations",
    (GRPOTrainer, "_calculate_rewards"): "inputs prompts completions completion_ids_list",
    (GRPOTrainer, "_generate_and_score_completions"): "inputs",
    (GRPOTrainer, "_get_per_token_logps_and_entropies"): "model input_ids attention_mask logits_to_keep batch_size",
    (SFTTrainer, "_prepare_dataset"): "dataset processing_class args packing formatting_func dataset_name",
    (Trainer, "_get_train_sampler"): "train_dataset",
    (Trainer, "_run_epoch"): "model epoch",
    (Trainer, "_maybe_log_save_evaluate"): "tr_loss",
    (Trainer, "_save_checkpoint"): "model trial",
    (Trainer, "_get_output_dir"): "trial",
    (GradientState, "_set_sync_gradients"): "sync_gradients",
    (VLLMClient, "_get"): "url",
}


@pytest.mark.parametrize(("owner", "name"), LEADING_PARAMETERS, ids=lambda part: getattr(part, "__name__", part))
def test_private_method(owner, name):
    wanted = LEADING_PARAMETERS[owner, name].split()
    assert list(inspect.signature(getattr(owner, name)).parameters)[1 : 1 + len(wanted)] == wanted


@pytest.mark.parametrize(("ours", "theirs"), [(DeGRPOTrainer, GRPOTrainer), (HybridSFTTrainer, SFTTrainer)])
def test_every_private_override_is_listed(ours, theirs):
    own = {
        name
        for cls in ours.__mro__[: ours.__mro__.index(theirs)]
        for name, value in vars(cls).items()
        if callable(value)
    }
    overrides = {name for name in own if name.startswith("_") and not name.endswith("__") and hasattr(theirs, name)}
    assert overrides <= {name for _, name in LEADING_PARAMETERS}


@pytest.mark.parametrize(("ours", "theirs"), [(DeGRPOTrainer, GRPOTrainer), (HybridSFTTrainer, SFTTrainer)])
def test_positional_arguments_are_in_trls_order(ours, theirs):
    assert list(inspect.signature(ours).parameters)[:6] == list(inspect.signature(theirs).parameters)[:6]
