"""What every clone must satisfy, for the tests in this folder to share."""

import contextlib
import gc
import sys
import warnings

import torch

import fastclone
from tests.support.cases import X
from tests.support.cases.common import check_default


def checked_clone(source, **options):
    """A clone that drew no random number, gave no warning of ours and passes the audit."""
    rng = torch.get_rng_state()
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "fastclone")
        copy = fastclone.clone(source, **options)
    assert torch.equal(rng, torch.get_rng_state())
    report = fastclone.audit(source, copy, share=options.get("share"))
    assert report.ok, report
    return copy


def independent_clone(source, call=lambda model: model(X)):
    """Also computes the same, and follows only its own weights. Leaves both nudged alike."""
    copy = checked_clone(source)
    assert all(parameter.is_leaf for parameter in copy.parameters())
    check_default(source, copy, call)
    return copy


def storage(tensor):
    return tensor.untyped_storage()._cdata


def kinds(report):
    return {(finding.kind, finding.path) for finding in report.findings}


def holding(**attributes):
    module = torch.nn.Module()
    for name, value in attributes.items():
        setattr(module, name, value)
    return module


@contextlib.contextmanager
def no_collector():
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def calls_of(function, action):
    """The first argument of each call of `function` during `action`, under whatever name."""
    code, frames = function.__code__, {}

    def note(frame, event, _):
        if event == "call" and frame.f_code is code:
            frames.setdefault(frame, frame.f_locals[code.co_varnames[0]])

    sys.setprofile(note)
    try:
        action()
    finally:
        sys.setprofile(None)
    return list(frames.values())
