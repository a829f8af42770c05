"""Both callbacks, with DDP and with FSDP2. The frameworks are imported only on the ranks."""

import contextlib
import os
import tempfile
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard

from fastclone import CloneError
from tests.callbacks.by_hand import DECAY, assert_near, assert_same, average
from tests.distributed import kit
from tests.distributed.scenarios import each


@contextlib.contextmanager
def _shared_folder():
    with tempfile.TemporaryDirectory() as own, mock.patch.dict(os.environ):
        dist.broadcast_object_list(names := [own])
        try:
            yield Path(names[0])
        finally:
            _forget_accelerate()
        dist.barrier()


def _forget_accelerate():
    """A transformers `Trainer` sets it up for the whole process."""
    from accelerate.state import AcceleratorState

    AcceleratorState._reset_state(reset_partial_state=True)


def _fit(folder, kind, callback, **options):
    from lightning.pytorch.strategies import ModelParallelStrategy

    from tests.callbacks import fits

    class Sharded(fits.Regression):
        def configure_model(self):
            if not hasattr(self.net, "unshard"):
                fully_shard(self.net[0], mesh=kit.mesh())
                fully_shard(self.net, mesh=kit.mesh())

    strategy, module = "ddp", fits.Regression()
    if kind != "ddp":
        strategy = ModelParallelStrategy(2, 1, save_distributed_checkpoint=kind == "fsdp2")
        module = Sharded()
    # Each rank has statistics of its own, and a checkpoint has those of one.
    module.net[1] = torch.nn.LayerNorm(7)
    options |= {"strategy": strategy, "devices": 2, "use_distributed_sampler": False}
    batches = torch.utils.data.DataLoader(fits.BATCHES.dataset[dist.get_rank() :: 2], batch_size=8)
    resume = options.pop("resume", None)
    trainer = fits.trainer(folder, callback, **options)
    trainer.fit(module, batches, batches, ckpt_path=resume)
    return trainer, module, batches


@each(kind=("ddp", "fsdp2", "fsdp2_one_file"), precision=("32-true", "bf16-true"))
def lightning_averages_saves_and_resumes(kind, precision):
    from fastclone.lightning import EMACallback

    with _shared_folder() as folder:
        expected, first, second = (EMACallback(decay=DECAY) for _ in range(3))
        _, unbroken, _ = _fit(folder / "unbroken", kind, expected, precision=precision)
        assert_near(unbroken.evaluated[0], average(unbroken.history[:2]))
        assert_near(unbroken, average(unbroken.history))
        assert_near(expected.ema.module, average(unbroken.history))

        trainer, module, _ = _fit(folder / "first", kind, first, precision=precision, epochs=1)
        trainer.save_checkpoint(folder / "after_fit.ckpt")
        for path in (trainer.checkpoint_callback.best_model_path, folder / "after_fit.ckpt"):
            _, resumed, _ = _fit(folder / "new", kind, second, precision=precision, resume=path)
            assert_same(second.ema, expected.ema)
            assert_same(resumed.history[-1], unbroken.history[-1])
        if kind != "fsdp2":
            saved = torch.load(path, weights_only=True)
            assert_same(saved["state_dict"], first.ema.module)
            assert_same(saved["current_model_state"], module.history[-1])


def lightning_ranks_agree_that_a_model_was_edited():
    from fastclone.lightning import EMACallback

    with _shared_folder() as folder:
        callback = EMACallback(decay=DECAY)
        trainer, module, batches = _fit(folder, "fsdp2", callback, epochs=1)
        # One rank has all of this bias.
        torch.nn.init.ones_(module.net.state_dict()["3.bias"])
        trainer.fit_loop.max_epochs = 2
        trainer.fit(module, batches, batches)
        assert callback.ema.n_averaged == 2
        assert_near(module, average(module.history[2:]))


def _trainer(folder, kind, **options):
    from tests.callbacks import trainings

    _forget_accelerate()
    model = trainings.llama()
    if kind == "fsdp2":
        fully_shard(model.model.layers[0], mesh=kit.mesh())
        fully_shard(model, mesh=kit.mesh())
    trainer = trainings.trainer(folder, model, ddp_backend="gloo", **options)
    if kind == "fsdp2":
        _switch_to_fsdp2(trainer)
    return trainer


def _switch_to_fsdp2(trainer):
    """As accelerate does when asked, but only where there is an accelerator."""
    import accelerate

    state = trainer.accelerator.state
    state.distributed_type = accelerate.DistributedType.FSDP
    state.fsdp_plugin = accelerate.FullyShardedDataParallelPlugin(
        fsdp_version=2, state_dict_type="SHARDED_STATE_DICT"
    )
    trainer.is_fsdp_enabled = True


@each(kind=("ddp", "fsdp2"))
def transformers_averages_saves_and_resumes(kind):
    from tests.callbacks.trainings import saved_average

    with _shared_folder() as folder:
        unbroken = _trainer(folder / "old", kind)
        unbroken.train()
        assert_near(unbroken.evaluated[0], average(unbroken.history[:2]))
        assert_near(unbroken.model, average(unbroken.history))
        dist.barrier()
        assert_same(saved_average(folder / "old/checkpoint-4"), unbroken.evaluated[1])

        resumed = _trainer(folder / "new", kind, load_best_model_at_end=True)
        resumed.compute_metrics = lambda _: {"rank": resumed.state.global_step}
        resumed.args.metric_for_best_model = "rank"
        resumed.train(str(folder / "old/checkpoint-2"))
        assert_same(resumed.history[-1], unbroken.history[-1])
        assert_same(resumed.evaluated[-1], unbroken.model)
        assert_same(resumed.model, unbroken.evaluated[1])


def fsdp1_is_refused_before_the_first_step():
    from fastclone.lightning import EMACallback
    from tests.callbacks import fits, trainings

    def wrap(model):
        return FullyShardedDataParallel(model, device_id=torch.device("cpu"))

    with _shared_folder() as folder:
        module = fits.Regression()
        module.net = wrap(module.net)
        with pytest.raises(CloneError, match="FSDP1"):
            fits.fit(folder, EMACallback(decay=DECAY), module=module)
        model = trainings.llama()
        model.model = wrap(model.model)
        trainer = trainings.trainer(folder, model, ddp_backend="gloo")
        with pytest.raises(CloneError, match="FSDP1"):
            trainer.train()
        assert not module.history and not trainer.history
