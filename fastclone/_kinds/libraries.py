"""Modules of other libraries, whose attributes mean more than they show."""

from __future__ import annotations

from .._graph.kind import Kind


class LightningModule(
    Kind, of=["lightning.pytorch.LightningModule", "pytorch_lightning.LightningModule"]
):
    # The trainer sets these attributes: which hook is running, and where it has put the module.
    staying_fields = frozenset({"_current_fx_name", "_device", "_dtype"})


class AdapterLayer(Kind, of=["peft.tuners.tuners_utils.BaseTunerLayer"]):
    weight_records = ("merged_adapters",)
