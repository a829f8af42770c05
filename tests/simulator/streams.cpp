// One stream for each device. Operators run at once; transfers happen as late as they may.
#include <ATen/Context.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/library.h>

#include <atomic>
#include <cstring>
#include <deque>
#include <mutex>

#include "simulator.h"

namespace simulator {
namespace {

struct Transfer {
  at::Tensor to, from;
  bool is_upload;
  // A download's bytes, read in stream order. An upload's, once an operator has needed them.
  std::optional<std::string> read;
};

std::string_view bytes_of(const at::Tensor& dense) {
  return {static_cast<const char*>(dense.const_data_ptr()), dense.nbytes()};
}

void write(const at::Tensor& dense, std::string_view bytes) {
  std::memcpy(dense.mutable_data_ptr(), bytes.data(), bytes.size());
}

bool overlap(std::string_view a, std::string_view b) {
  return a.data() < b.data() + b.size() && b.data() < a.data() + a.size();
}

class Queue {
 public:
  // How many transfers were ever queued, which is all that an event has to remember.
  size_t end() {
    const std::lock_guard lock(mutex_);
    return finished_ + pending_.size();
  }

  void push(Transfer transfer) {
    const std::lock_guard lock(mutex_);
    pending_.push_back(std::move(transfer));
  }

  void finish(size_t end) {
    // They die outside the lock, because freeing a storage can take Python's.
    std::vector<Transfer> done;
    bool raced = false;
    for (const std::lock_guard lock(mutex_); finished_ < end; ++finished_) {
      const auto& [to, from, is_upload, read] = done.emplace_back(std::move(pending_.front()));
      pending_.pop_front();
      if (is_upload && read) {
        raced |= *read != bytes_of(from);
      } else {
        write(to, is_upload ? bytes_of(from) : *read);
      }
    }
    TORCH_CHECK(!raced, "missing synchronisation: host memory changed during its upload");
  }

  // Each false answer lets one transfer happen, so that a polling loop ends.
  bool poll(size_t end) {
    const size_t finished = finished_;
    if (finished < end) finish(finished + 1);
    return finished >= end;
  }

  // An operator cannot be put off, so these read the host early, and `finish` checks that a later
  // read would have seen the same.
  void hurry_uploads_into(std::string_view bytes) {
    const std::lock_guard lock(mutex_);
    for (auto& [to, from, is_upload, read] : pending_) {
      if (!read && overlap(bytes_of(to), bytes)) write(to, read.emplace(bytes_of(from)));
    }
  }

  size_t end_of_downloads_into(std::string_view bytes) {
    const std::lock_guard lock(mutex_);
    size_t end = pending_.size();
    while (end > 0 && !overlap(bytes_of(pending_[end - 1].to), bytes)) --end;
    return finished_ + end;
  }

 private:
  std::mutex mutex_;
  std::deque<Transfer> pending_;
  std::atomic<size_t> finished_ = 0;
};

Queue& queue_of(c10::Device device) {
  static auto* queues = new Queue[kGpus + 1];
  return queues[device.is_mps() ? kGpus : device.index()];
}

// As torch.cuda.set_sync_debug_mode numbers them.
enum : int64_t { kAllowWaits, kWarnOfWaits, kRefuseWaits };
std::atomic<int64_t> sync_debug_mode = kAllowWaits;

std::atomic<void (*)()> before_wait = nullptr;

thread_local c10::DeviceIndex current_gpu = 0;

struct Event {
  Queue& queue;
  size_t end;
};

class Guard final : public c10::impl::DeviceGuardImplInterface {
 public:
  explicit Guard(c10::DeviceType type) : type_(type) {}

  c10::DeviceType type() const override { return type_; }
  c10::DeviceIndex deviceCount() const noexcept override { return type_ == at::kCUDA ? kGpus : 1; }
  c10::Device getDevice() const override { return current_device(type_); }
  void setDevice(c10::Device device) const override { uncheckedSetDevice(checked(device.index())); }

  void uncheckedSetDevice(c10::Device device) const noexcept override {
    if (device.is_cuda() && device.has_index()) current_gpu = device.index();
  }

  c10::Device exchangeDevice(c10::Device device) const override {
    const c10::Device previous = getDevice();
    setDevice(device);
    return previous;
  }

  c10::Stream getStream(c10::Device device) const override {
    return c10::Stream(c10::Stream::DEFAULT, checked(device.index()));
  }

  c10::Stream getDefaultStream(c10::Device device) const override { return getStream(device); }
  c10::Stream exchangeStream(c10::Stream stream) const override { return stream; }
  void synchronizeStream(const c10::Stream& stream) const override { wait_for(stream.device()); }
  void synchronizeDevice(c10::DeviceIndex index) const override { wait_for(checked(index)); }

  bool queryStream(const c10::Stream& stream) const override {
    Queue& queue = queue_of(stream.device());
    return queue.poll(queue.end());
  }

  void record(void** event, const c10::Stream& stream, c10::DeviceIndex index,
              c10::EventFlag) const override {
    TORCH_CHECK(index == -1 || index == stream.device_index(),
                "an event cannot be recorded on a second device");
    destroyEvent(*event, index);
    Queue& queue = queue_of(stream.device());
    *event = new Event{queue, queue.end()};
  }

  void destroyEvent(void* event, c10::DeviceIndex) const noexcept override {
    delete static_cast<Event*>(event);
  }

  bool queryEvent(void* handle) const override {
    const auto* event = static_cast<Event*>(handle);
    return !event || event->queue.poll(event->end);
  }

  void synchronizeEvent(void* handle) const override {
    if (const auto* event = static_cast<Event*>(handle)) {
      stall();
      event->queue.finish(event->end);
    }
  }

  void block(void* handle, const c10::Stream& stream) const override {
    const auto* event = static_cast<Event*>(handle);
    if (event && &event->queue != &queue_of(stream.device())) event->queue.finish(event->end);
  }

 private:
  c10::Device checked(c10::DeviceIndex index) const {
    TORCH_CHECK(index < deviceCount(), "invalid device ordinal ", int{index});
    return index < 0 ? getDevice() : c10::Device(type_, index);
  }

  c10::DeviceType type_;
};

// torch allows one accelerator at a time, and finds it by asking which was built.
std::atomic<c10::DeviceType> accelerator = at::kCUDA;
// Asked for pinned memory on MPS, torch 2.13 and older hand out the device's own.
std::atomic<bool> mps_pins = false;

template <typename Interface, c10::DeviceType kType>
struct Hooks final : Interface {
  void init() const override {}
  bool isBuilt() const override { return accelerator == kType; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  c10::DeviceIndex deviceCount() const override { return Guard(kType).deviceCount(); }
  c10::DeviceIndex getCurrentDevice() const override { return current_device(kType).index(); }
  bool isPinnedPtr(const void* address) const override { return is_pinned(address); }
  c10::Allocator* getPinnedMemoryAllocator() const override {
    return kType == at::kMPS && !mps_pins ? device_allocator(kType) : pinned_allocator();
  }
};

template <c10::DeviceType kType, typename Interface>
void install_device(const Interface& hooks) {
  c10::impl::DeviceGuardImplRegistrar(kType, new Guard(kType));
  c10::SetAllocator(kType, device_allocator(kType));
  // torch reads its registry of hooks once, and may have done so by now: replace what it made.
  static_assert(sizeof(Hooks<Interface, kType>) == sizeof(Interface));
  new (const_cast<Interface*>(&hooks)) Hooks<Interface, kType>;
  at::globalContext().lazyInitDevice(kType);
}

}  // namespace

c10::Device current_device(c10::DeviceType type) {
  return {type, type == at::kCUDA ? current_gpu : c10::DeviceIndex{0}};
}

c10::Storage caught_up(const c10::Storage& storage) {
  c10::Storage host = behind(storage);
  queue_of(storage.device())
      .hurry_uploads_into({static_cast<const char*>(host.data()), host.nbytes()});
  return host;
}

void queue_upload(c10::Device device, at::Tensor to, at::Tensor from) {
  Queue& queue = queue_of(device);
  // On one stream, bytes may go down and up again with no wait between.
  queue.finish(queue.end_of_downloads_into(bytes_of(from)));
  queue.push({std::move(to), std::move(from), /*is_upload=*/true, std::nullopt});
}

void queue_download(c10::Device device, at::Tensor to, const at::Tensor& from) {
  queue_of(device).push({std::move(to), {}, /*is_upload=*/false, std::string(bytes_of(from))});
}

void stall() {
  constexpr char kMessage[] = "called a synchronizing CUDA operation";
  TORCH_CHECK(sync_debug_mode != kRefuseWaits, kMessage);
  if (sync_debug_mode == kWarnOfWaits) TORCH_WARN(kMessage);
  count("waits");
  if (const auto call = before_wait.load()) call();
}

void wait_for(c10::Device device) {
  stall();
  Queue& queue = queue_of(device);
  queue.finish(queue.end());
}

void install_devices() {
  install_device<at::kCUDA>(at::detail::getCUDAHooks());
  install_device<at::kMPS>(at::detail::getMPSHooks());
}

TORCH_LIBRARY_FRAGMENT(simulator, library) {
  library.def("wait_for", [](c10::Device device) {
    c10::impl::getDeviceGuardImpl(device.type())->synchronizeDevice(device.index());
  });
  library.def("set_accelerator", [](c10::Device device) { accelerator = device.type(); });
  library.def("set_mps_pins", [](bool pins) { mps_pins = pins; });
  library.def("call_before_waits",
              [](int64_t function) { before_wait = reinterpret_cast<void (*)()>(function); });
  library.def("get_sync_debug_mode", [] { return sync_debug_mode.load(); });
  library.def("set_sync_debug_mode", [](int64_t mode) { sync_debug_mode = mode; });
}

}  // namespace simulator
