#include "strided.h"

#include <ATen/TensorIterator.h>

#include <cstring>

#include "kernels.h"
#include "rounding.h"

namespace fastclone {
namespace {

template <size_t kSize>
void move_elements(char* to, int64_t to_stride, const char* from, int64_t from_stride,
                   int64_t count) {
  for (int64_t i = 0; i < count; ++i)
    std::memcpy(to + i * to_stride, from + i * from_stride, kSize);
}

auto mover_of(size_t itemsize) {
  if (itemsize <= 2) return itemsize == 1 ? move_elements<1> : move_elements<2>;
  return itemsize == 4 ? move_elements<4> : move_elements<8>;
}

}  // namespace

// Gathers short runs for the gapless kernel, and so does the same arithmetic.
void blend_strided(const at::Tensor& to, const at::Tensor& from, Change change) {
  constexpr int64_t kRun = 512;
  const int64_t to_size = to.element_size(), from_size = from.element_size();
  const auto move_target = mover_of(to_size), move_source = mover_of(from_size);
  const char* origin = static_cast<const char*>(to.storage().data());
  at::TensorIterator elements = at::TensorIteratorConfig()
                                    .set_check_mem_overlap(false)
                                    .check_all_same_dtype(false)
                                    .resize_outputs(false)
                                    .add_output(to)
                                    .add_const_input(from)
                                    .build();
  const auto blend = [&](char** data, const int64_t* strides, int64_t length, int64_t rows) {
    alignas(64) char olds[kRun * sizeof(double)], news[kRun * sizeof(double)];
    // Short rows, such as a kernel's 3 x 3, go several to a run.
    const int64_t rows_at_once = std::max<int64_t>(1, kRun / length);
    for (int64_t row = 0; row < rows; row += rows_at_once) {
      const int64_t height = std::min(rows_at_once, rows - row);
      for (int64_t first = 0; first < length; first += kRun) {
        const int64_t count = std::min(kRun, length - first);
        const auto at = [&](int side, int64_t r) {
          return data[side] + (row + r) * strides[2 + side] + first * strides[side];
        };
        for (int64_t r = 0; r < height; ++r) {
          move_target(olds + r * count * to_size, to_size, at(0, r), strides[0], count);
          move_source(news + r * count * from_size, from_size, at(1, r), strides[1], count);
        }
        const Span run{
            olds,
            news,
            static_cast<size_t>(height * count),
            to.scalar_type(),
            from.scalar_type(),
            scramble(static_cast<uint32_t>(change.counter + (at(0, 0) - origin) / to_size))};
        blend_span(run, change.weight, Target::kInCache);
        for (int64_t r = 0; r < height; ++r) {
          move_target(at(0, r), strides[0], olds + r * count * to_size, to_size, count);
        }
      }
    }
  };
  // The noise depends on where the runs begin, which must not change with the number of threads.
  to_size == 2 ? elements.serial_for_each(blend, {0, elements.numel()}) : elements.for_each(blend);
}

}  // namespace fastclone
