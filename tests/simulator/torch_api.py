"""The parts of torch's Python API that a CPU build leaves out, answered by the simulator."""

import types

import torch

ops = torch.ops.simulator
TOTAL_MEMORY = 16 << 30
# Too old for Triton, so that no library tries to compile for it.
PROPERTIES = types.SimpleNamespace(
    name="simulated GPU", major=5, minor=0, total_memory=TOTAL_MEMORY
)


def gpu(device=None):
    return torch.device("cuda", torch.cuda._get_device_index(device, optional=True))


def memory_stats(index):
    """Nothing is cached, so all that is reserved is allocated."""
    current, peak = ops.current_and_peak(gpu(index))
    stats = {"all": {"current": current, "peak": peak}}
    return {"allocated_bytes": stats, "reserved_bytes": stats}


def exchange_device(index):
    return -1 if index < 0 else torch._C._accelerator_exchangeDevice(index)


def new_storage(cls, *args, **options):
    """torch's constructor knows only the allocators that it was built with."""
    device = torch.device(options.get("device") or "cpu")
    if device.type not in ("cuda", "mps"):
        return torch._C.StorageBase.__new__(cls, *args, **options)
    (nbytes,) = args or (0,)
    return torch.empty(nbytes, dtype=torch.uint8, device=device).untyped_storage()


def patch():
    vars(torch._C).update(
        _cuda_getDevice=torch._C._accelerator_getDeviceIndex,
        _cuda_setDevice=exchange_device,
        _cuda_synchronize=lambda: ops.wait_for(gpu()),
        _cuda_get_sync_debug_mode=ops.get_sync_debug_mode,
        _cuda_set_sync_debug_mode=ops.set_sync_debug_mode,
        _cuda_memoryStats=memory_stats,
        _cuda_resetPeakMemoryStats=lambda index: ops.reset_peak(gpu(index)),
        _cuda_setMemoryFraction=lambda part, index: ops.set_limit(
            gpu(index), int(part * TOTAL_MEMORY)
        ),
        _cuda_emptyCache=lambda: None,
        # Transfers are always as late as they may be.
        _cuda_sleep=lambda cycles: None,
        _mps_deviceSynchronize=lambda: ops.wait_for(torch.device("mps")),
    )
    vars(torch.cuda).update(
        _initialized=True,
        _exchange_device=exchange_device,
        _maybe_exchange_device=exchange_device,
        is_available=lambda: True,
        device_count=lambda: 2,
        _get_device_properties=lambda index: PROPERTIES,
        mem_get_info=lambda device=None: (
            TOTAL_MEMORY - torch.cuda.memory_allocated(device),
            TOTAL_MEMORY,
        ),
        current_stream=lambda device=None: torch.accelerator.current_stream(gpu(device)),
        is_current_stream_capturing=lambda: False,
        # Random numbers are the host's.
        default_generators=(torch.default_generator,) * 2,
    )
    vars(torch.mps).update(is_available=lambda: True, device_count=lambda: 1)
    torch.backends.cudnn.enabled = False
    torch.UntypedStorage.__new__ = staticmethod(new_storage)
