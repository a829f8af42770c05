"""Small runs of the transformers Trainer."""

import safetensors.torch
import torch
import transformers

from fastclone.transformers import EMACallback
from tests.callbacks.by_hand import DECAY, weights

_tokens = torch.randint(1, 32, (16, 6), generator=torch.Generator().manual_seed(0))
TEXTS = [{"input_ids": row, "labels": row} for row in _tokens]


def llama():
    torch.manual_seed(0)
    shape = {"hidden_size": 8, "intermediate_size": 7, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=32, num_hidden_layers=1, tie_word_embeddings=True, use_cache=False, **shape
    )
    return transformers.LlamaForCausalLM(config)


class Recorder(transformers.TrainerCallback):
    """The weights after each step, and in each evaluation or prediction."""

    def __init__(self, trainer):
        self.trainer, self.history, self.evaluated = trainer, [], []

    def on_step_end(self, *_, **__):
        self.history.append(weights(self.trainer.model))

    def on_prediction_step(self, *_, **__):
        self.evaluated.append(weights(self.trainer.model))


def trainer(folder, model=None, ema=None, cls=transformers.Trainer, model_init=None, **arguments):
    """It has `history` and `evaluated`, and a `callback` with the options `ema` unless False."""
    defaults = {
        "max_steps": 6,
        "per_device_train_batch_size": 2,
        "per_device_eval_batch_size": len(TEXTS),
        "learning_rate": 0.05,
        "eval_strategy": "steps",
        "eval_steps": 2,
        "save_steps": 2,
        "use_cpu": True,
        "disable_tqdm": True,
        "report_to": [],
    }
    is_seq2seq = issubclass(cls, transformers.Seq2SeqTrainer)
    kind = transformers.Seq2SeqTrainingArguments if is_seq2seq else transformers.TrainingArguments
    arguments = kind(str(folder), **defaults | arguments)
    model = llama() if model is None and model_init is None else model
    result = cls(model, arguments, train_dataset=TEXTS, eval_dataset=TEXTS, model_init=model_init)
    result.add_callback(recorder := Recorder(result))
    result.history, result.evaluated = recorder.history, recorder.evaluated
    if ema is not False:
        result.callback = EMACallback(result, **{"decay": DECAY, **(ema or {})})
        result.add_callback(result.callback)
    return result


def train(*args, resume=None, **options):
    result = trainer(*args, **options)
    result.train(resume_from_checkpoint=resume and str(resume))
    return result


def saved_average(checkpoint):
    return safetensors.torch.load_file(checkpoint / "ema.safetensors")
