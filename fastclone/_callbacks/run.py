"""The life of an average beside a training run, whichever framework drives it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from .._ema import EMA, mark_as_averaged, paths_not_applied, skipped_as_frozen
from .._errors import CloneError
from .._internals import signals, wrappers
from .._write.blocks import hand_over
from .._write.checks import is_same_tensor
from .._write.copies import values_cloned
from .._write.names import under
from .._write.skip import Skip
from . import buffers, states
from .making import Maker
from .states import State


class Saved(NamedTuple):
    average: State
    n_averaged: int

    @staticmethod
    def from_ema(state_dict: State) -> Saved:
        """From the state dict of an `EMA`, which may have wrappers inside."""
        average = {
            wrappers.without_wrappers(key.removeprefix("module.")): value
            for key, value in state_dict.items()
            if key.startswith("module.")
        }
        return Saved(average, int(state_dict["n_averaged"]))


class _Pause(NamedTuple):
    """How training has left the model."""

    # A copy, on the CPU, of the raw weights that have an average.
    raw: State
    holds_average: bool


class Run:
    """Keeps a model's average, and knows whether the model holds that or its raw weights.

    Once training has stopped, the average is used only while the model's parameters are unchanged.
    So weights that the user loads or edits afterwards are never overwritten with older weights.
    A buffer that changes outside training is passed on to both the average and the raw weights.
    """

    def __init__(self, decay: float | Callable[[int], float], options: dict[str, Any]) -> None:
        self._maker = Maker(decay, options)
        self.update_every = self._maker.update_every
        self.ema: EMA | None = None
        self._model: Any = None
        # What the next EMA starts from.
        self._saved: Saved | None = None
        self._pause: _Pause | None = None
        self._loan: contextlib.ExitStack | None = None
        # False if the latest loan failed before the model had the average.
        self._has_lent = False
        # Whether the EMA has buffers. Without any, a loan's end need not list the model's.
        self._has_buffers = False
        # The framework's count of steps and the loss scale, as last seen. None outside training.
        self._progress: tuple[int, float] | None = None

    def attach(self, model: nn.Module) -> None:
        """Before training. A model that was trained here before gets its raw weights back."""
        self.take_back()
        if not self.serves(model):
            self.resume(None)
        elif self._pause is not None:
            if self._pause.holds_average:
                states.load(self._model, self._pause.raw)
            # The model may be moved, cast or unfrozen by now, so it gets a new EMA.
            self.resume(self.saved())
        self._model, self._pause, self._progress = wrappers.unwrap(model), None, None

    def resume(self, saved: Saved | None) -> None:
        """The EMA is made on first use, when the model has its final device and type."""
        self.ema, self._saved = None, saved

    def serves(self, model: nn.Module) -> bool:
        """Whether there is an average, and it belongs with the parameters that the model has.

        If so, the average takes over the buffers that have changed since training stopped.
        """
        if wrappers.unwrap(model) is not self._model or (self.ema or self._saved) is None:
            return False
        if self._pause is None or self._loan is not None:
            return True
        left = self.saved().average if self._pause.holds_average else self._pause.raw
        now = buffers.of(self._model)
        weights = {name: value for name, value in left.items() if name not in now}
        if not states.is_held_in(weights, states.state_of(self._model)):
            return False
        self._keep(buffers.changed(now, left))
        return True

    def _keep(self, changed: State) -> None:
        """Writes buffers to the model, to the average, and to the raw weights that wait."""
        if changed:
            buffers.put(self._model, changed)
            buffers.put(self.ready().module, changed)
            if self._pause is not None:
                self._pause.raw.update({name: value.cpu() for name, value in changed.items()})

    def ready(self) -> EMA:
        if self.ema is None:
            ema = self._maker.make(self._model)
            if self._saved is not None:
                self._load(ema, self._saved)
            self.ema, self._saved = ema, None
            self._has_buffers = bool(buffers.of(ema.module))
        return self.ema

    def load(self, saved: Saved) -> None:
        self._load(self.ready(), saved)

    def _load(self, ema: EMA, saved: Saved) -> None:
        ours, theirs = states.state_of(ema.module), states.state_of(self._model)
        shared = {name for name, value in ours.items() if is_same_tensor(value, theirs.get(name))}
        unused = states.load(
            ema.module, {n: v for n, v in saved.average.items() if n not in shared}
        )
        if unused and unused == saved.average.keys():
            raise CloneError(
                f"cannot resume the average: the model has none of its names, such as "
                f"{min(unused)!r}. Give the checkpoint's average the names that the model has.",
                min(unused),
            )
        # A frozen parameter whose saved value is not the model's was averaged before it was frozen.
        ours = states.state_of(ema.module)
        frozen = sorted(skipped_as_frozen(ema, self._model) & saved.average.keys())
        mark_as_averaged(
            ema, [n for n in frozen if not states.is_held_in({n: theirs[n]}, {n: ours[n]})]
        )
        ema.n_averaged.fill_(saved.n_averaged)

    def saved(self) -> Saved:
        """The values that evaluation puts in place of the model's. They are not copied."""
        ema = self.ready()
        if not (count := int(ema.n_averaged)):
            return Saved({}, 0)
        state = states.state_of(ema.module)
        left_out = under(paths_not_applied(ema, self._model), state)
        own = states.state_of(self._model)
        left_out.update(n for n, value in state.items() if is_same_tensor(value, own.get(n)))
        return Saved({n: value for n, value in state.items() if n not in left_out}, count)

    def start(self, step: int, scaler: Any) -> None:
        """Raises here, before the first step, if the model cannot be averaged."""
        self.ready()
        self._progress = step, _scale_of(scaler)

    def advance(self, step: int, scaler: Any) -> None:
        """Updates the average if the optimizer has stepped since the last call."""
        if self._progress is None or step == self._progress[0]:
            return
        old_scale, scale = self._progress[1], _scale_of(scaler)
        self._progress = step, scale
        # Both frameworks count a step that the scaler has skipped. Only a lower scale shows that.
        if scale >= old_scale:
            self._with_fitting_ema(lambda ema: ema.update(self._model))

    def _with_fitting_ema(self, action: Callable[[EMA], object]) -> None:
        """A model that has gained or unfrozen layers gets a new EMA, if that loses no average."""
        ema = self.ready()
        try:
            action(ema)
            return
        except CloneError:
            if not states.fits((saved := self.saved()).average, states.state_of(self._model)):
                raise
        self.resume(saved)
        action(self.ready())

    @property
    def is_in_model(self) -> bool:
        """Whether the model has been given the average, on loan or at the end of training."""
        return self._loan is not None or (self._pause is not None and self._pause.holds_average)

    def lend(self, model: nn.Module) -> None:
        """Gives the model the average until `take_back`, if an average exists and is not there."""
        if not self.is_in_model and self.serves(model) and self.ready().n_averaged:
            self._has_lent = False
            loan = self._loan = contextlib.ExitStack()
            self._with_fitting_ema(lambda ema: loan.enter_context(ema.applied(self._model)))
            self._has_lent = True

    def take_back(self) -> None:
        """Gives the model its raw weights again, but for the buffers that evaluation changed."""
        if self._loan is not None:
            with signals.deferred():
                loan, self._loan = self._loan, None
                with loan:
                    changed = self._changed_on_loan() if self._has_lent else {}
                self._keep(changed)

    def _changed_on_loan(self) -> State:
        if self.ema is None or not self._has_buffers:
            return {}
        changed = buffers.changed(buffers.of(self._model), buffers.of(self.ema.module))
        not_lent = under(paths_not_applied(self.ema, self._model), changed) if changed else ()
        return {name: value for name, value in changed.items() if name not in not_lent}

    def lent(self, model: nn.Module) -> contextlib.AbstractContextManager[object]:
        """`lend` as a block, which may be nested."""
        if self._loan is not None:
            return contextlib.nullcontext()
        return signals.Block(lambda: self.lend(model), self.take_back)

    @contextlib.contextmanager
    def raw_weights(self) -> Iterator[bool]:
        """The model holds its raw weights in the block. Yields whether they leave it afterwards."""
        if self._loan is not None:
            self.take_back()
            try:
                yield True
            finally:
                self.lend(self._model)
        elif self._pause is not None and self._pause.holds_average:
            try:
                states.load(self._model, self._pause.raw)
                yield True
            finally:
                self._with_fitting_ema(self._apply)
        else:
            yield False

    def finish(self) -> None:
        """Training has ended: the model keeps the average, and its raw weights wait on the CPU."""
        if self._is_training():
            with signals.deferred():
                raw = self._raw_copy()
                if self.ready().n_averaged:
                    self._with_fitting_ema(self._apply)
                self._pause = _Pause(raw, holds_average=True)

    def interrupt(self) -> None:
        """Training has stopped short: the model keeps its raw weights."""
        if self._is_training():
            # A failure here, as on a broken device, must not hide the error that stopped training.
            with contextlib.suppress(RuntimeError):
                self._pause = _Pause(self._raw_copy(), holds_average=False)

    def _is_training(self) -> bool:
        self.take_back()
        self._progress = None
        return self._pause is None and self.serves(self._model)

    def _raw_copy(self) -> State:
        averaged, own = self.saved().average, states.state_of(self._model)
        raw = {name: value for name, value in own.items() if name in averaged}
        return values_cloned(raw, device=torch.device("cpu"))

    def _apply(self, ema: EMA) -> None:
        hand_over(self._model, ema.module, Skip(None, paths_not_applied(ema, self._model)))


def _scale_of(scaler: Any) -> float:
    return 1.0 if scaler is None else float(scaler.get_scale())
