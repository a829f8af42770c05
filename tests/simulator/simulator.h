// Two CUDA devices and one MPS device for a CPU build of torch. The host does their work.
#pragma once

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/Tensor.h>
#include <ATen/record_function.h>

#include <string>

namespace simulator {

constexpr c10::DeviceIndex kGpus = 2;

// counts.cpp

// Adds to every tally that is open.
void count(const std::string& name, int64_t amount = 1);
// The same for an amount that comes and goes, of which the tallies keep the highest.
void count_peak(const std::string& name, int64_t change);

// memory.cpp

c10::Allocator* device_allocator(c10::DeviceType type);
c10::Allocator* pinned_allocator();
bool is_pinned(const void* address);
// A CPU storage over the bytes of a device's. Queued uploads may not have reached them.
c10::Storage behind(const c10::Storage& storage);

// streams.cpp

c10::Device current_device(c10::DeviceType type);
// `behind`, with every queued upload in place: what an operator that runs now must see.
c10::Storage caught_up(const c10::Storage& storage);
// Both take CPU tensors that are dense and alike, the device's side being `behind` its storage.
void queue_upload(c10::Device device, at::Tensor to, at::Tensor from);
void queue_download(c10::Device device, at::Tensor to, const at::Tensor& from);
// Counts a wait that is no promise about the transfers queued before it.
void stall();
void wait_for(c10::Device device);
void install_devices();

// host.cpp

// A tensor over `storage`, on its device, with the type and layout of `like`.
at::Tensor view_of(c10::Storage storage, const at::Tensor& like);
void grow(const c10::Storage& storage, size_t nbytes);
void check_type(c10::Device device, at::ScalarType dtype);
// What it takes to read or to write the tensor once.
int64_t traffic(const at::Tensor& tensor);
void count_launch(const std::string& name, int64_t bytes_moved);
// Runs the CPU's kernel on the bytes behind the arguments, as one launch.
void run_on_host(const c10::OperatorHandle& op, std::vector<c10::IValue>* stack);

// Hides the host's work from autograd, autocast and the profiler.
struct Unobserved {
  at::AutoDispatchBelowADInplaceOrView autograd;
  c10::impl::ExcludeDispatchKeyGuard autocast{c10::autocast_dispatch_keyset};
  at::DisableRecordFunctionGuard profiler;
};

}  // namespace simulator
