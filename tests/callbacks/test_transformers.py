"""Real runs of the Trainer with the callback, each held to a run without it."""

import shutil

import pytest
import torch

import fastclone
from tests.callbacks.by_hand import (
    DECAY,
    assert_near,
    assert_same,
    average,
    mark_as_zero3,
    warm_up,
    weights,
)

pytest.importorskip("transformers")
pytest.importorskip("accelerate")

import transformers

from fastclone.transformers import EMACallback
from tests.callbacks.trainings import TEXTS, llama, saved_average, train, trainer

pytestmark = pytest.mark.slow


def on(event, action):
    def hook(self, args, state, control, **_):
        action(state, control)

    return type("Acting", (transformers.TrainerCallback,), {event: hook})()


def check_training(folder, build=llama, ema=None, **options):
    """Training is as without the callback, and all else sees the average."""
    plain = train(folder / "plain", build(), ema=False, **options)
    run = train(folder, build(), ema, **options)
    every = run.callback.ema.update_every
    assert len(run.history) == run.callback.ema.n_averaged == 6
    for ours, theirs in zip(run.history, plain.history, strict=True):
        assert_same(ours, theirs)
    for steps, evaluated in zip((2, 4, 6), run.evaluated, strict=True):
        expected = average(plain.history[:steps], every)
        assert_near(evaluated, expected)
        saved = saved_average(folder / f"checkpoint-{steps}")
        assert_near(saved, {name: expected[name] for name in saved})
    assert_near(run.model, expected)
    assert_near(run.callback.ema.module, expected)
    return run


def test_it_averages_each_step_and_saves_both(tmp_path):
    run = check_training(tmp_path)
    model = transformers.LlamaForCausalLM.from_pretrained(tmp_path / "checkpoint-4")
    assert_same(model, run.history[3])
    model.load_state_dict(saved_average(tmp_path / "checkpoint-4"))
    assert_same(model, run.evaluated[1])

    run.evaluated.clear()
    run.evaluate(), run.predict(TEXTS), run.save_model(tmp_path / "final")
    assert len(run.evaluated) == 2 and not (tmp_path / "final/ema.safetensors").exists()
    for state in (*run.evaluated, type(model).from_pretrained(tmp_path / "final")):
        assert_same(state, run.callback.ema.module)


@pytest.mark.parametrize(
    "options",
    [
        {"gradient_accumulation_steps": 3},
        {"ema": {"update_every": 4}},
        {"bf16": True},
        {"build": lambda: llama().bfloat16()},
        {"torch_compile": True, "torch_compile_backend": "eager"},
        {"neftune_noise_alpha": 5},
        {"save_only_model": True},
        {"build": lambda: None, "model_init": llama},
    ],
    ids=lambda options: "-".join(options),
)
def test_with_the_options_of_a_trainer(tmp_path, options):
    run = check_training(tmp_path, **options)
    assert run.callback.ema.module.lm_head.weight.dtype == torch.float32


def lora():
    peft = pytest.importorskip("peft")
    return peft.get_peft_model(llama(), peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"]))


@pytest.mark.parametrize("ema", [{}, {"share": fastclone.frozen}, {"skip": fastclone.frozen}])
def test_lora_saves_its_adapters_alone_and_resumes(tmp_path, ema):
    run = check_training(tmp_path, lora, ema)
    trained = {name for name, p in run.model.named_parameters() if p.requires_grad}
    assert saved_average(tmp_path / "checkpoint-2").keys() == trained
    resumed = train(tmp_path / "new", lora(), ema, resume=tmp_path / "checkpoint-2")
    assert_same(resumed.callback.ema, run.callback.ema)
    assert_same(resumed.model, run.model)


@pytest.mark.parametrize("optim", ["adamw_torch", "adamw_torch_fused"])
def test_a_step_that_the_scaler_skips_is_not_averaged(tmp_path, optim):
    class Overflowing(transformers.Trainer):
        def compute_loss(self, *args, **kwargs):
            factor = 1 if self.state.global_step % 2 else torch.inf
            return super().compute_loss(*args, **kwargs) * factor

    run = trainer(tmp_path, cls=Overflowing, eval_strategy="no", optim=optim)
    run.accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=64)
    run.train()
    assert run.callback.ema.n_averaged == 3
    assert_near(run.model, average(run.history[1::2]))


@pytest.mark.parametrize(
    ("build", "ema", "options"),
    [
        (llama, {"update_every": 3}, {"gradient_accumulation_steps": 2}),
        (lambda: llama().bfloat16(), {}, {}),
        (llama, {"dtype": torch.bfloat16}, {}),
        (lambda: None, {}, {"model_init": llama}),
    ],
)
def test_a_run_resumed_in_a_new_folder_repeats_an_unbroken_one(tmp_path, build, ema, options):
    ema = {"decay": warm_up, **ema}
    unbroken = train(tmp_path / "old", build(), ema, **options)
    moved = shutil.move(tmp_path / "old/checkpoint-2", tmp_path / "moved")
    shutil.rmtree(tmp_path / "old")
    resumed = train(tmp_path / "new", build(), ema, resume=moved, **options)
    assert_same(resumed.callback.ema, unbroken.callback.ema)
    assert_same(resumed.history[-1], unbroken.history[-1])
    assert_same(resumed.model, unbroken.model)


def test_it_resumes_from_the_last_checkpoint_that_is_kept(tmp_path):
    unbroken = train(tmp_path / "unbroken")
    run = trainer(tmp_path, save_total_limit=1)
    run.add_callback(stop := on("on_step_begin", lambda state, _: 1 / (state.global_step - 5)))
    with pytest.raises(ZeroDivisionError):
        run.train()
    run.remove_callback(stop)
    run.train(True)
    assert_same(run.callback.ema, unbroken.callback.ema)
    assert [path.parent.name for path in tmp_path.glob("*/ema.*")] == ["checkpoint-6"]


def test_a_checkpoint_without_an_average_starts_one(tmp_path):
    plain = train(tmp_path / "plain", ema=False)
    run = train(tmp_path)
    run.train(str(tmp_path / "plain/checkpoint-2"))
    assert run.callback.ema.n_averaged == 4
    assert_near(run.model, average(plain.history[2:]))


class EarlyBest(transformers.Trainer):
    def evaluate(self, *args, **kwargs):
        return super().evaluate(*args, **kwargs) | {"eval_loss": self.state.global_step}


BEST = {"cls": EarlyBest, "load_best_model_at_end": True}


@pytest.mark.parametrize("options", [{}, {"save_total_limit": 1}, {"save_only_model": True}])
@pytest.mark.parametrize("build", [llama, lora])
def test_the_best_model_is_the_best_checkpoints_average(tmp_path, build, options):
    run = train(tmp_path, build(), **BEST, **options)
    assert run.state.best_model_checkpoint.endswith("checkpoint-2")
    assert run.callback.ema.n_averaged == 2
    assert_same(run.model, run.evaluated[0])
    assert_near(run.model, average(run.history[:2]))


def test_a_best_checkpoint_without_an_average_is_loaded_as_it_is(tmp_path):
    plain = train(tmp_path, ema=False, **BEST)
    run = train(tmp_path, resume=tmp_path / "checkpoint-4", **BEST)
    assert_same(run.model, plain.history[1])
    assert_same(run.callback.ema.module, plain.history[1])


def test_early_stopping_ends_on_the_best_average(tmp_path):
    run = trainer(tmp_path, load_best_model_at_end=True)
    run.add_callback(transformers.EarlyStoppingCallback(1, 100))
    run.train()
    assert run.state.global_step == 4
    assert_near(run.model, average(run.history[: run.state.best_global_step]))


@pytest.mark.parametrize("call", ["evaluate", "predict"])
def test_an_earlier_callback_that_evaluates_sees_this_steps_average(tmp_path, call):
    run = trainer(tmp_path, eval_strategy="no")
    data = {"a": TEXTS, "b": TEXTS} if call == "evaluate" else TEXTS
    run.callback_handler.callbacks.insert(0, on("on_step_end", lambda *_: getattr(run, call)(data)))
    run.train()
    assert_same(run.history[-1], train(tmp_path, ema=False).history[-1])
    assert_near(run.evaluated[-1], average(run.history))


def test_an_exception_during_evaluation_leaves_the_raw_weights(tmp_path):
    run = trainer(tmp_path)
    run.add_callback(failure := on("on_prediction_step", lambda *_: 1 / 0))
    with pytest.raises(ZeroDivisionError):
        run.train()
    run.remove_callback(failure)
    assert_same(run.model, run.history[-1])
    run.predict(TEXTS)
    assert_near(run.evaluated[-1], average(run.history))
    run.save_model(tmp_path / "final")
    assert_same(type(run.model).from_pretrained(tmp_path / "final"), run.evaluated[-1])
    assert_same(run.model, run.history[-1])

    run.model.load_state_dict(run.history[0])
    run.evaluate()
    assert_same(run.evaluated[-1], run.history[0])


@pytest.mark.parametrize(("options", "steps"), [({}, 6), (BEST, 2)])
def test_an_earlier_callback_finds_the_average_when_training_ends(tmp_path, options, steps):
    run, seen = trainer(tmp_path, **options), []
    logger = on("on_train_end", lambda *_: seen.append(weights(run.model)))
    run.callback_handler.callbacks.insert(0, logger)
    run.train()
    assert_near(seen[0], average(run.history[:steps]))


def test_save_model_gives_raw_weights_only_to_a_checkpoint(tmp_path):
    class Own(transformers.Trainer):
        def _save_checkpoint(self, model, trial):
            self.save_model(tmp_path / f"checkpoint-{self.state.global_step}")

    run = trainer(tmp_path, cls=Own, max_steps=2)
    run.add_callback(on("on_step_end", lambda *_: run.save_model(tmp_path / "export")))
    run.train()
    load = type(run.model).from_pretrained
    assert_same(load(tmp_path / "checkpoint-2"), run.history[-1])
    assert_near(load(tmp_path / "export"), average(run.history))


def test_before_training_the_model_is_evaluated_as_it_is(tmp_path):
    run = trainer(tmp_path, eval_on_start=True, max_steps=2)
    run.evaluate()
    assert run.callback.ema is None
    run.train()
    for state in run.evaluated[:2]:
        assert_same(state, llama())


def test_a_second_training_goes_on_from_the_raw_weights(tmp_path):
    plain, run = train(tmp_path / "plain", ema=False), train(tmp_path)
    for one in (plain, run):
        torch.manual_seed(0)
        one.train()
    assert_same(run.history[-1], plain.history[-1])
    assert_near(run.model, average(plain.history))


def test_each_model_from_model_init_gets_a_new_average(tmp_path):
    run = train(tmp_path, model_init=llama)
    first = weights(run.model)
    run.train()
    assert run.callback.ema.n_averaged == 6
    assert_same(run.model, first)


def test_seq2seq_generates_with_the_average(tmp_path):
    def build():
        torch.manual_seed(0)
        shape = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
        config = transformers.T5Config(vocab_size=32, decoder_start_token_id=0, **shape)
        return transformers.T5ForConditionalGeneration(config)

    options = {"predict_with_generate": True, "generation_max_length": 4}
    check_training(tmp_path, build, cls=transformers.Seq2SeqTrainer, **options)


def test_a_subclass_may_find_and_write_its_own_checkpoints(tmp_path):
    class Own(transformers.Trainer):
        def train(self, resume_from_checkpoint=None):
            return super().train(str(tmp_path / "old/checkpoint-2"))

        def _save_checkpoint(self, model, trial):
            self._save(str(tmp_path / f"checkpoint-{self.state.global_step}"))

    unbroken = train(tmp_path / "old")
    assert_same(train(tmp_path, cls=Own).model, unbroken.model)
    assert_same(saved_average(tmp_path / "checkpoint-6"), unbroken.model)


class Shifting(torch.optim.SGD):
    """Moves the weights between its two modes, as a schedule-free optimizer does."""

    is_training = True

    def train(self, mode=True):
        if mode != self.is_training:
            for parameter in self.param_groups[0]["params"]:
                parameter.data.mul_(0.5 if mode else 2)
        self.is_training = mode

    def eval(self):
        self.train(False)


def test_an_optimizer_with_an_evaluation_mode_never_moves_the_average(tmp_path):
    class ScheduleFree(transformers.Trainer):
        def create_optimizer(self):
            self.optimizer = Shifting(self.model.parameters(), lr=0.05)

    check_training(tmp_path, cls=ScheduleFree)
    run = train(tmp_path, cls=ScheduleFree, eval_strategy="no")
    run.evaluate()
    assert_near(run.evaluated[-1], average(run.history))


def test_a_trainer_that_the_model_holds_is_not_copied(tmp_path):
    run = trainer(tmp_path, max_steps=2)
    run.model.trainer = run
    run.train()
    assert run.callback.ema.module.trainer is run
    assert_near(run.model, average(run.history))


def test_a_callback_that_is_removed_does_nothing(tmp_path):
    run = trainer(tmp_path)
    run.remove_callback(EMACallback)
    run.train()
    assert_same(run.evaluated[-1], run.history[-1])
    assert run.callback.ema is None and not list(tmp_path.glob("*/ema.*"))


def test_zero3_is_refused_before_the_first_step(tmp_path):
    run = trainer(tmp_path)
    mark_as_zero3(run.model)
    with pytest.raises(fastclone.CloneError, match=r"ZeRO-3.*FSDP2"):
        run.train()
    assert_same(run.model, llama())


def test_mistakes_are_named(tmp_path):
    with pytest.raises(TypeError, match=r"must be a transformers\.Trainer, not Llama"):
        EMACallback(llama(), decay=DECAY)
    run, other = trainer(tmp_path), trainer(tmp_path, ema=False)
    with pytest.raises(ValueError, match="decay"):
        EMACallback(run, decay=-1)
    other.add_callback(run.callback)
    with pytest.raises(ValueError, match="another trainer"):
        other.train()
    run.add_callback(EMACallback(run, decay=DECAY))
    with pytest.raises(ValueError, match="one EMACallback"):
        run.train()
