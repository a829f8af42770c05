"""Notices when torch changes what the adapters lean on. One rank of a fake group is enough."""

import pytest
import torch
from torch import nn

from fastclone import CloneError, clone, copy_into
from tests.support.distributed import fake_group, fake_mesh, scoped_group

# Every field that someone has decided about: the adapter resets it, or it is a setting that a copy
# should keep. A new one may belong to a step in progress, and then needs a reset.
REVIEWED = {
    "FSDPState": """
        _auto_reshard_after_forward _comm_ctx _device _device_handle _fsdp_param_group
        _fsdp_param_groups _is_root _modules_to_run_forward _mp_policy _post_forward_hook_handle
        _pre_forward_hook_handle _state_ctx _states_to_backward_prefetch _states_to_forward_prefetch
        _training_state
    """,
    "FSDPStateContext": """
        all_states gradient_reduction_pending is_last_backward iter_forward_root
        manual_backward_finalization manual_backward_finalization_active
        post_backward_final_callback_queued post_optim_event
    """,
    "FSDPParamGroup": """
        _all_gather_comm _all_gather_output _all_gather_output_fn _all_gather_result
        _all_reduce_comm _all_reduce_hook _all_reduce_hook_stream _all_reduce_state
        _fsdp_params_deferring_grad_upcast _module_fqn _module_to_pre_load_state_dict_hook_handle
        _module_to_pre_save_state_dict_hook_handle _num_param_groups _orig_dtype _param_group_index
        _partial_reduce_output _partial_reduce_output_layout _post_backward_pending
        _post_forward_indices _post_reduce_event _prepare_reduce_scatter_inputs _reduce_dtype
        _reduce_scatter_comm _reduce_scatter_param_indices _reset_sharded_params
        _reshard_after_forward_event _sharded_state _training_state all_reduce_grads comm_ctx device
        device_handle force_sum_reduction_for_comms fsdp_params gradient_divide_factor mesh_info
        modules mp_policy offload_policy post_forward_mesh_info reduce_grads
        reduce_scatter_max_input_buffers reduce_scatter_unused_params reshard_after_backward
        unshard_async_op unshard_in_backward
    """,
    "FSDPParam": """
        _all_gather_metadata _contiguous_orig_stride _default_all_gather_output_layouts
        _extension_all_gather_output_layouts _extension_layouts_by_key
        _has_sharded_grad_dtype_override _module_info _orig_param_uid _orig_size _param_fqn
        _post_load_hook_handle _release_all_gather_outputs_after_post_all_gather _shard_mesh
        _sharded_param_data _sharding_spec _sharding_spec_by_dtype _spmd_mesh _spmd_placements
        _unsharded_dtensor_spec _unsharded_inner_tensors _unsharded_param all_gather_outputs
        contiguous_sharded_post_forward_stride contiguous_sharded_stride device fsdp_placement
        grad_offload_event is_dtensor is_spmd_types keep_unsharded_storage mesh_info mp_policy
        needs_nonzero_dim_padding offload_to_cpu orig_dtype padded_sharded_param_size param_dtype
        pin_memory post_forward_mesh_info reduce_dtype sharded_grad_dtype sharded_param
        sharded_post_forward_size sharded_size sharded_state unsharded_accumulated_grad
    """,
    "DistributedDataParallel": """
        _accum_grad_hooks _bucket_config _comm_hooks _ddp_sink_clone _delay_all_reduce_all_params
        _delay_all_reduce_params _delay_grad_buffer _delay_grad_views _has_rebuilt_buckets
        _join_config _lazy_init_ran _module_parameters _require_manual_backward_finalization
        _use_python_reducer batched_grad_copy broadcast_bucket_size broadcast_buffers
        bucket_bytes_cap bucket_bytes_cap_default bucket_bytes_cap_list device device_ids
        device_type dim find_unused_parameters forward_sync_buffers gradient_as_bucket_view
        is_multi_device_module lazy_bucket_allocation logger mixed_precision modules_buffers
        named_module_buffers output_device parameters_to_ignore process_group reducer
        require_backward_grad_sync require_forward_param_sync skip_all_reduce_unused_params
        static_graph use_side_stream_for_tensor_copies
    """,
}


@pytest.fixture(autouse=True)
def group():
    with scoped_group():
        yield fake_group()


def used(model):
    model(torch.ones(2, 4))
    return model


def sharded():
    from torch.distributed.fsdp import fully_shard

    return used(fully_shard(nn.Linear(4, 4), mesh=fake_mesh()))


def replicated():
    return used(nn.parallel.DistributedDataParallel(nn.Linear(4, 4), init_sync=False))


def internals(model):
    """What the adapters copy field by field, by the name of its class."""
    if not hasattr(model, "_get_fsdp_state"):
        return {"DistributedDataParallel": model}
    state = model._get_fsdp_state()
    group = state._fsdp_param_group
    return {type(x).__name__: x for x in (state, state._state_ctx, group, group.fsdp_params[0])}


@pytest.mark.parametrize("build", [sharded, replicated])
def test_torch_has_no_field_that_was_not_reviewed(build):
    for name, obj in internals(build()).items():
        known = {*REVIEWED[name].split(), *vars(nn.Module())}
        assert vars(obj).keys() - known == set(), name


def test_a_dtensor_is_a_shard_and_a_description():
    weight = sharded().state_dict()["weight"]
    assert set(type(weight).__slots__) == {"_local_tensor", "_spec"}
    described = {"mesh", "placements", "tensor_meta", "shard_order", "_hash"}
    assert vars(weight._spec).keys() - described <= {"use_strided_shard_as_shard_order"}


@pytest.mark.parametrize(
    ("build", "name", "field"),
    [
        (sharded, "FSDPState", "_is_root"),
        (sharded, "FSDPState", "_modules_to_run_forward"),
        (sharded, "FSDPParamGroup", "_post_forward_indices"),
        (sharded, "FSDPParam", "_sharded_param_data"),
        (sharded, "FSDPParam", "all_gather_outputs"),
        (replicated, "DistributedDataParallel", "_comm_hooks"),
    ],
)
def test_a_torch_without_a_field_is_refused(build, name, field):
    model = build()
    delattr(internals(model)[name], field)
    with pytest.raises(CloneError, match=f"has no {field}.*Upgrade fastclone"):
        clone(model)


def test_the_next_gather_waits_for_an_update():
    """On a GPU it would wait only for the optimizer's event, which came before the update."""
    target = sharded()
    context = internals(target)["FSDPStateContext"]
    target.set_post_optim_event(event := torch.cpu.Event())
    assert context.post_optim_event is event
    copy_into(target, sharded())
    assert context.post_optim_event is None
