"""TRL's real trainers on tiny models and datasets, and a record of one training step.

Importing this module skips the importing test module if TRL is not installed.
"""

import copy
from typing import NamedTuple

import pytest
import torch

from tests.support.training_runs import record_and_run_launches
from tests.support.transformers_models import VOCAB_SIZE, make_model, transformers

trl, datasets, peft, tokenizers = map(pytest.importorskip, ("trl", "datasets", "peft", "tokenizers"))

PROMPTS = ["3 4 5", "6 7", "8 9 10 11", "12"]
CHOSEN = [" 20 21", " 22 23 24", " 25", " 26 27"]
REJECTED = [" 30", " 31 32", " 33 34 35", " 36"]
SAMPLING_CONFIG = {"max_completion_length": 3, "temperature": 0.7}
GROUP_SAMPLING_CONFIG = SAMPLING_CONFIG | {"num_generations": 2, "beta": 0.1}
COMMON_CONFIG = {
    "max_steps": 1,
    "per_device_train_batch_size": 2,
    "gradient_accumulation_steps": 2,
    "optim": "sgd",
    "learning_rate": 1.0,
    "max_grad_norm": 1e9,
    "bf16": False,
    "logging_steps": 1,
    "save_strategy": "no",
    "report_to": [],
    "disable_tqdm": True,
    "use_cpu": not torch.cuda.is_available(),
}
# For the prefix of each trainer's class name: the dataset's columns other than "prompt", and the trainer's config.
TRAINER_SETUPS = {
    "SFT": ({"completion": CHOSEN}, {}),
    "DPO": ({"chosen": CHOSEN, "rejected": REJECTED}, {}),
    "KTO": ({"completion": CHOSEN, "label": [True, False, True, False]}, {}),
    "GRPO": ({}, GROUP_SAMPLING_CONFIG),
    "AsyncGRPO": ({}, SAMPLING_CONFIG | {"num_generations": 2}),
    "RLOO": ({}, GROUP_SAMPLING_CONFIG),
    "Distillation": ({}, SAMPLING_CONFIG),
}


def make_tokenizer():
    """Return a tokenizer whose words are the decimal token ids."""
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(i): i for i in range(VOCAB_SIZE)}, "0"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="0", bos_token="1", eos_token="2")


def compute_rewards(completion_ids, **unused_kwargs):
    return [sum(ids) / 100 for ids in completion_ids]


def make_perturbed_copy(model):
    perturbed_model, generator = copy.deepcopy(model), torch.Generator().manual_seed(1)
    for parameter in perturbed_model.parameters():
        parameter.data += 0.1 * torch.randn(parameter.shape, generator=generator)
    return perturbed_model


def make_trl_trainer(name, output_directory, model=None, *, lora=False, teacher=None, subclass=None, **overrides):
    """Return an unpatched trainer for one SGD step over two micro-batches. `overrides` go to its config.

    Without `lora`, a trainer that uses a reference model gets a perturbed copy of `model`.
    """
    model = make_model() if model is None else model
    columns, trainer_config = TRAINER_SETUPS[name]
    dataset = datasets.Dataset.from_dict({"prompt": PROMPTS} | columns)
    config = getattr(trl, f"{name}Config")(str(output_directory), **COMMON_CONFIG | trainer_config | overrides)
    kwargs = {"args": config, "train_dataset": dataset, "eval_dataset": dataset, "processing_class": make_tokenizer()}
    if lora:
        kwargs["peft_config"] = peft.LoraConfig(
            r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False, task_type="CAUSAL_LM"
        )
    if name in ("DPO", "KTO") and not lora:
        kwargs["ref_model"] = make_perturbed_copy(model)
    if name in ("GRPO", "RLOO"):
        kwargs["reward_funcs"] = compute_rewards
        model.config.name_or_path = str(output_directory / "reference")  # they load the reference model from here
        make_perturbed_copy(model).save_pretrained(model.config.name_or_path)
    if name == "AsyncGRPO":
        kwargs["reward_funcs"] = compute_rewards
        del kwargs["eval_dataset"]
    if name == "Distillation":
        kwargs["teacher_model"] = make_model(hidden_size=32) if teacher is None else teacher
    torch.manual_seed(0)
    return (subclass or getattr(trl, f"{name}Trainer"))(model, **kwargs)


class TrainingStep(NamedTuple):
    metrics: dict
    update: torch.Tensor  # the change of all trainable parameters, flattened
    launches: list


def run_training_step(trainer):
    parameters = [parameter for parameter in trainer.model.parameters() if parameter.requires_grad]
    initial_values = torch.nn.utils.parameters_to_vector(parameters).detach()
    with record_and_run_launches() as launches:
        trainer.train()
    update = torch.nn.utils.parameters_to_vector(parameters).detach() - initial_values
    return TrainingStep(drop_timing_metrics(trainer.state.log_history[0]), update, launches)


def drop_timing_metrics(metrics):
    timing_words = ("time", "second", "perf/")
    return {name: value for name, value in metrics.items() if not any(word in name for word in timing_words)}
