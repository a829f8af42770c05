#include "kernels.h"

#include <ATen/Parallel.h>

#include <memory>

#include "../memory/plan.h"
#include "fastest_loop.h"
#include "loops.h"
#include "threads.h"

namespace fastclone {
namespace {

bool copy_by_memcpy(const Span& span, double) {
  // Given much more than this at once, memcpy changes to a method that is slower into fresh pages.
  constexpr size_t kMost = size_t{128} << 10;
  for (size_t done = 0, nbytes = span.nbytes(); done < nbytes; done += kMost) {
    std::memcpy(span.to + done, span.from + done, std::min(kMost, nbytes - done));
  }
  return true;
}

template <typename Set, typename Work, size_t kLanes, bool kStreams>
void enter(FastestLoop& candidates) {
  constexpr auto sweep = loops::sweep<Set, Work, kLanes, kStreams>;
  candidates.enter({[](const Span& span, double weight) {
                      return Set::template run<sweep, const Span&>(span, weight);
                    },
                    Set::kName, kLanes, kStreams});
}

struct Job : FastestLoop {
  template <typename Work>
  Job(const char* name, Work) : name(name) {
    if constexpr (std::is_same_v<Work, loops::Copy>) enter({copy_by_memcpy, "memcpy", 1, false});
    for_each_instruction_set([this]<typename Set>(Set) {
      fastclone::enter<Set, Work, 1, false>(*this);
      fastclone::enter<Set, Work, 4, false>(*this);
      if constexpr (Set::kCanStream && !Work::kReadsTarget) {
        fastclone::enter<Set, Work, 1, true>(*this);
        fastclone::enter<Set, Work, 4, true>(*this);
      }
    });
  }
  const char* name;
};

Job copy_fresh("copy into fresh pages", loops::Copy());
Job copy_used("copy into used pages", loops::Copy());
Job narrow_fresh("cast into fresh pages", loops::NarrowToBFloat16());
Job narrow_used("cast into used pages", loops::NarrowToBFloat16());
Job exchange("swap", loops::Swap());
Job blend_float("average of float32", loops::Blend<float>());
Job blend_widening("average of bfloat16 in float32", loops::Blend<float, at::BFloat16>());
Job blend_double("average of float64", loops::Blend<double>());
Job blend_bfloat16("average of bfloat16", loops::Blend<at::BFloat16>());
Job blend_half("average of float16", loops::Blend<at::Half>());
Job blend_to_bfloat16("average of float32 in bfloat16", loops::Blend<at::BFloat16, float>());
Job blend_to_half("average of float32 in float16", loops::Blend<at::Half, float>());

// The job that averages `from` into `to`, or null if the source must be converted first.
Job* blend_job(at::ScalarType to, at::ScalarType from) {
  TORCH_CHECK(is_common_float(to), "cannot average ", to);
  if (from == at::kFloat && c10::elementSize(to) == 2)
    return to == at::kHalf ? &blend_to_half : &blend_to_bfloat16;
  if (to != from) return to == at::kFloat && from == at::kBFloat16 ? &blend_widening : nullptr;
  if (to == at::kFloat || to == at::kDouble) return to == at::kFloat ? &blend_float : &blend_double;
  return to == at::kHalf ? &blend_half : &blend_bfloat16;
}

using MeanLoop = void (*)(const MeanSpan&, bool streams);

// A mean is bound by memory, so the first instruction set is as good as any.
template <typename From>
const MeanLoop kMeanLoop = [] {
  MeanLoop first = nullptr;
  for_each_instruction_set([&]<typename Set>(Set) {
    if (!first) first = Set::template run<loops::mean<Set, From>, const MeanSpan&, bool>;
  });
  return first;
}();

at::Tensor borrow(const char* data, size_t count, c10::ScalarType type) {
  c10::DataPtr unowned(const_cast<char*>(data), c10::Device(c10::kCPU));
  return Layout::flat(count, type)
      .over({c10::Storage::use_byte_size_t(), count * c10::elementSize(type), std::move(unowned)});
}

// torch's vectorised kernel does the conversion, in pieces too small to wake its thread pool.
void convert(const Span& span) {
  const size_t most = at::in_parallel_region() ? span.count : kSerialElements;
  for (size_t done = 0; done < span.count; done += most) {
    const Span piece = span.slice(done, std::min(most, span.count - done));
    borrow(piece.to, piece.count, piece.to_type)
        .copy_(borrow(piece.from, piece.count, piece.from_type));
  }
}

}  // namespace

Span Span::slice(size_t first, size_t length) const {
  return {to + first * c10::elementSize(to_type),
          from + first * c10::elementSize(from_type),
          length,
          to_type,
          from_type,
          counter + static_cast<uint32_t>(first)};
}

void copy_span(const Span& span, Target target) {
  const bool is_fresh = target == Target::kFresh;
  if (span.to_type == span.from_type) {
    (is_fresh ? copy_fresh : copy_used).run(span, 1, target);
  } else if (span.to_type != at::kBFloat16 || span.from_type != at::kFloat ||
             !(is_fresh ? narrow_fresh : narrow_used).run(span, 1, target)) {
    convert(span);
  }
}

void blend_span(const Span& span, double weight, Target target) {
  if (Job* job = blend_job(span.to_type, span.from_type))
    return void(job->run(span, weight, target));
  const size_t most = std::min(span.count, kSerialElements);
  const at::ScalarType wide = at::toOpMathType(span.to_type);
  const std::unique_ptr<char[]> scratch(new char[most * c10::elementSize(wide)]);
  for (size_t done = 0; done < span.count; done += most) {
    Span piece = span.slice(done, std::min(most, span.count - done));
    convert({scratch.get(), piece.from, piece.count, wide, piece.from_type});
    piece.from = scratch.get(), piece.from_type = wide;
    blend_span(piece, weight, Target::kInCache);
  }
}

void swap_span(const Span& span, Target target) { exchange.run(span, 1, target); }

void mean_span(const MeanSpan& span, Target target) {
  const at::ScalarType type = span.from_type;
  const MeanLoop loop = type == at::kFloat    ? kMeanLoop<float>
                        : type == at::kDouble ? kMeanLoop<double>
                        : type == at::kHalf   ? kMeanLoop<at::Half>
                                              : kMeanLoop<at::BFloat16>;
  const bool is_read = std::find(span.from.begin(), span.from.end(), span.to) != span.from.end();
  loop(span, target == Target::kUsed && !is_read);
}

std::vector<std::string> chosen_loops() {
  std::vector<std::string> lines;
  for (const Job* job : {&copy_fresh, &copy_used, &narrow_fresh, &narrow_used, &exchange,
                         &blend_float, &blend_widening, &blend_double, &blend_bfloat16, &blend_half,
                         &blend_to_bfloat16, &blend_to_half}) {
    if (const Loop* loop = job->winner()) lines.push_back(job->name + (": " + loop->name()));
  }
  return lines;
}

void force_loop(int number) { FastestLoop::forced = number; }

}  // namespace fastclone
