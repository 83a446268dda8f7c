// Helpers for bindings, which turn tensors into a task on torch's stable ABI. The same bindings are compiled into
// every back end's library. Schemas, argument checks, fake kernels and autograd are in detlight/ops.
#pragma once

#include <torch/csrc/stable/accelerator.h>
#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>
#include <torch/csrc/stable/tensor.h>

#include <optional>
#include <tuple>
#include <vector>

#include "runtime.h"

#ifdef USE_CUDA
#define DETLIGHT_REGISTER(library) STABLE_TORCH_LIBRARY_IMPL(detlight, CUDA, library)
#else
#define DETLIGHT_REGISTER(library) STABLE_TORCH_LIBRARY_IMPL(detlight, CPU, library)
#endif

namespace detlight {

using torch::headeronly::MemoryFormat;
using torch::headeronly::ScalarType;
using torch::stable::Tensor;
using Shape = torch::headeronly::IntHeaderOnlyArrayRef;

// Makes the tensor's GPU the current one for as long as it lives.
class OnDeviceOf {
 public:
  explicit OnDeviceOf(const Tensor& tensor) {
    if (tensor.is_cuda()) guard_.emplace(tensor.get_device_index());
  }

 private:
  std::optional<torch::stable::accelerator::DeviceGuard> guard_;
};

inline Tensor allocate(const Tensor& like, Shape shape, ScalarType type,
                       MemoryFormat format = MemoryFormat::Contiguous) {
  const Tensor tensor = torch::stable::empty(shape, type, std::nullopt, like.device(), std::nullopt, format);
  if (!kCuda) prefer_huge_pages(tensor.mutable_data_ptr(), tensor.numel() * tensor.element_size());
  return tensor;
}

// The tensor itself if it is laid out in `format` and aligned for 16-byte loads, otherwise such a copy.
inline Tensor dense(const Tensor& tensor, MemoryFormat format = MemoryFormat::Contiguous) {
  const bool ready = format == MemoryFormat::Contiguous && tensor.is_contiguous();
  const Tensor result = ready ? tensor : torch::stable::contiguous(tensor, format);
  return reinterpret_cast<uintptr_t>(result.const_data_ptr()) % 16 ? torch::stable::clone(result) : result;
}

struct Sorted {
  Tensor values, order;
};

// A stable sort along the last axis. A GPU does not wait for the host.
inline Sorted sorted(const Tensor& tensor, bool descending) {
  using torch::stable::detail::from, torch::stable::detail::to;
  StableIValue stack[] = {from(tensor), from(std::optional<bool>(true)), from(int64_t(-1)), from(descending)};
  TORCH_ERROR_CODE_CHECK(torch_call_dispatcher("aten::sort", "stable", stack, TORCH_ABI_VERSION));
  return {dense(to<Tensor>(stack[0])), dense(to<Tensor>(stack[1]))};
}

template <class T>
const T* input(const Tensor& tensor) {
  return static_cast<const T*>(tensor.const_data_ptr());
}

template <class T>
const T* input(const std::optional<Tensor>& tensor) {
  return tensor ? input<T>(*tensor) : nullptr;
}

template <class T>
T* output(const Tensor& tensor) {
  return static_cast<T*>(tensor.mutable_data_ptr());
}

// Calls body with a zero of the tensor's type, float or double.
template <class Body>
void with_float_type(const Tensor& tensor, const Body& body) {
  if (tensor.scalar_type() == ScalarType::Double) return body(double{});
  STD_TORCH_CHECK(tensor.scalar_type() == ScalarType::Float, "expected a float32 or float64 tensor");
  body(float{});
}

// Likewise, but CUDA kernels also take half precision, and some CPU kernels bf16.
template <bool CpuTakesBf16, class Body>
void with_feature_type(const Tensor& tensor, const Body& body) {
  if constexpr (kCuda) {
    if (tensor.scalar_type() == ScalarType::Half) return body(Half{});
  }
  if constexpr (kCuda || CpuTakesBf16) {
    if (tensor.scalar_type() == ScalarType::BFloat16) return body(BFloat16{});
  }
  with_float_type(tensor, body);
}

}  // namespace detlight
