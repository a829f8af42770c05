// Device memory, which faults when the host touches it, and pinned memory.
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/alloc_cpu.h>
#include <torch/library.h>

#include <cstring>
#include <map>
#include <mutex>

#include "simulator.h"

namespace simulator {
namespace {

// No process has anything mapped this high, and Arm does not ignore these bits.
constexpr uintptr_t kCudaAddresses = uintptr_t{1} << 54;
constexpr uintptr_t kMpsHandles = uintptr_t{1} << 53;
constexpr uintptr_t kBetweenHandles = 64;
// NaN in each common floating type, so that what was never written is never right by luck.
constexpr int kUnwritten = 0xFF;

struct Block {
  std::shared_ptr<void> bytes;
  int64_t size;
  c10::Device device;  // the CPU for pinned memory
};

struct Usage {
  int64_t current = 0, peak = 0, limit = INT64_MAX;
};

struct Memory {
  std::mutex mutex;
  std::map<uintptr_t, Block> blocks;  // by the address that torch sees
  std::unordered_map<c10::Device, Usage> usage;
  uintptr_t last_handle = kMpsHandles;
  // Of device and of pinned memory: how many allocations precede the one to fail, if not negative.
  int64_t until_failure[2] = {-1, -1};

  void account(c10::Device device, int64_t change) {
    Usage& used = usage[device];
    used.peak = std::max(used.peak, used.current += change);
    count_peak(device.is_cpu() ? "peak_pinned_bytes" : "peak_bytes", change);
  }

  // The block that holds the address, and how far into it that is.
  std::pair<const Block*, uintptr_t> find(const void* pointer) const {
    const auto address = reinterpret_cast<uintptr_t>(pointer);
    const auto next = blocks.upper_bound(address);
    if (next == blocks.begin()) return {};
    const auto& [start, block] = *std::prev(next);
    if (address - start >= static_cast<uintptr_t>(block.size)) return {};
    return {&block, address - start};
  }
};

Memory& memory = *new Memory;

void release(void* address) {
  const std::lock_guard lock(memory.mutex);
  const auto entry = memory.blocks.extract(reinterpret_cast<uintptr_t>(address));
  memory.account(entry.mapped().device, -entry.mapped().size);
}

// It keeps the bytes alive, but not in the accounts: a queued transfer holds no memory on a GPU.
c10::DataPtr bytes_at(const void* address) {
  if (!address) return {nullptr, at::kCPU};
  const std::lock_guard lock(memory.mutex);
  const auto [block, offset] = memory.find(address);
  TORCH_CHECK(block, "illegal memory access on a simulated device, at ", address);
  using Owner = std::shared_ptr<void>;
  return {static_cast<char*>(block->bytes.get()) + offset, new Owner(block->bytes),
          [](void* owner) { delete static_cast<Owner*>(owner); }, at::kCPU};
}

class Allocator final : public c10::Allocator {
 public:
  explicit Allocator(c10::DeviceType type) : type_(type) {}

  c10::DataPtr allocate(size_t nbytes) override {
    const c10::Device device = type_ == at::kCPU ? at::kCPU : current_device(type_);
    if (nbytes == 0) return {nullptr, device};
    const auto size = static_cast<int64_t>(nbytes);
    const std::lock_guard lock(memory.mutex);
    const Usage& used = memory.usage[device];
    TORCH_CHECK_WITH(
        OutOfMemoryError,
        memory.until_failure[device.is_cpu()]-- != 0 && size <= used.limit - used.current,
        "simulated ", device, " out of memory: tried to allocate ", size, " bytes");

    std::shared_ptr<void> bytes(c10::alloc_cpu(nbytes), c10::free_cpu);
    std::memset(bytes.get(), kUnwritten, nbytes);
    auto address = reinterpret_cast<uintptr_t>(bytes.get());
    if (device.is_cuda()) address += kCudaAddresses;
    if (device.is_mps()) address = memory.last_handle += kBetweenHandles;
    memory.blocks.emplace(address, Block{std::move(bytes), size, device});
    memory.account(device, size);
    count(device.is_cpu() ? "pinned_allocations" : "allocations");
    void* pointer = reinterpret_cast<void*>(address);
    return {pointer, pointer, release, device};
  }

  void copy_data(void* to, const void* from, size_t nbytes) const override {
    if (nbytes != 0) std::memcpy(bytes_at(to).get(), bytes_at(from).get(), nbytes);
  }

 private:
  c10::DeviceType type_;
};

std::tuple<int64_t, int64_t> current_and_peak(c10::Device device) {
  const std::lock_guard lock(memory.mutex);
  return {memory.usage[device].current, memory.usage[device].peak};
}

void reset_peak(c10::Device device) {
  const std::lock_guard lock(memory.mutex);
  memory.usage[device].peak = memory.usage[device].current;
}

void set_limit(c10::Device device, int64_t nbytes) {
  const std::lock_guard lock(memory.mutex);
  memory.usage[device].limit = nbytes;
}

void fail_after(int64_t allocations, bool pinned) {
  const std::lock_guard lock(memory.mutex);
  memory.until_failure[pinned] = allocations;
}

}  // namespace

c10::Allocator* device_allocator(c10::DeviceType type) {
  static auto *cuda = new Allocator(at::kCUDA), *mps = new Allocator(at::kMPS);
  return type == at::kCUDA ? cuda : mps;
}

c10::Allocator* pinned_allocator() {
  static auto* pinned = new Allocator(at::kCPU);
  return pinned;
}

bool is_pinned(const void* address) {
  const std::lock_guard lock(memory.mutex);
  const Block* block = memory.find(address).first;
  return block && block->device.is_cpu();
}

c10::Storage behind(const c10::Storage& storage) {
  return {c10::Storage::use_byte_size_t(), storage.nbytes(), bytes_at(storage.data()),
          c10::GetCPUAllocator(), /*resizable=*/true};
}

TORCH_LIBRARY_FRAGMENT(simulator, library) {
  library.def("current_and_peak", current_and_peak);
  library.def("reset_peak", reset_peak);
  library.def("set_limit", set_limit);
  library.def("fail_after", fail_after);
}

}  // namespace simulator
