// RoIAlign and RoIPool, forward and backward.
#include "bindings/support.h"
#include "roi.h"
#include "transpose.h"

namespace detlight {
namespace {

constexpr auto kChannelsLast = MemoryFormat::ChannelsLast;

struct Regions {
  Tensor rois;
  std::optional<Tensor> levels;
  std::vector<double> scales;
};

// Of the CPU kernels, only RoIAlign's forward pass takes bf16, and only channels-last.
template <bool Backward, class Method>
constexpr bool kCpuTakesBf16 = !Backward && std::is_same_v<Method, Align>;

// For the others, features in half precision are widened first, and the results narrowed after.
ScalarType kernel_type(ScalarType type) { return kCuda || type == ScalarType::Double ? type : ScalarType::Float; }

Tensor convert(const Tensor& tensor, ScalarType type) {
  return tensor.scalar_type() == type ? tensor : torch::stable::to(tensor, type);
}

Tensor kernel_input(const Tensor& given, ScalarType type) {
  const Tensor tensor = convert(given, type);
  if constexpr (!kCuda) {
    if (type != ScalarType::BFloat16 && tensor.is_contiguous() && tensor.stride(1) > 1) {
      const Tensor result = allocate(tensor, tensor.sizes(), tensor.scalar_type(), kChannelsLast);
      with_float_type(tensor, [&](auto zero) {
        using T = decltype(zero);
        const int64_t cells = tensor.size(2) * tensor.size(3);
        run(TransposeTask<T>{tensor.size(0), tensor.size(1), cells, input<T>(tensor), output<T>(result)});
      });
      return result;
    }
  }
  return dense(tensor, kChannelsLast);
}

template <bool Backward, class Method>
void run_kernel(Method method, const std::vector<Tensor>& maps, const Regions& regions, const Tensor& pooled,
                bool channels_first = false) {
  STD_TORCH_CHECK(maps.size() <= kMaxLevels && maps.size() == regions.scales.size(), "wrong number of levels");
  const Tensor rois = dense(regions.rois);
  std::optional<Tensor> levels = regions.levels;
  if (levels) levels = dense(*levels);
  with_feature_type<kCpuTakesBf16<Backward, Method>>(pooled, [&](auto zero) {
    using F = decltype(zero);
    const auto data = [](const Tensor& tensor) { return const_cast<F*>(input<F>(tensor)); };
    RoiTask<F, Method> task{method,
                            {},
                            int(maps.size()),
                            int(maps[0].size(0)),
                            int(pooled.size(1)),
                            int(pooled.size(2)),
                            int(pooled.size(3)),
                            rois.size(0),
                            input<Sum<F>>(rois),
                            input<int64_t>(levels),
                            data(pooled),
                            channels_first};
    for (size_t i = 0; i < maps.size(); ++i) {
      task.maps[i] = {data(maps[i]), int(maps[i].size(2)), int(maps[i].size(3)), Sum<F>(regions.scales[i])};
    }
    for (int64_t k = 0; !kCuda && k < task.count; ++k) {
      STD_TORCH_CHECK(task.region(k).kind != Row::kInvalid, "RoI ", k,
                      " has a batch index or level that does not exist");
    }
    if (task.channels == 0) return;
    if constexpr (kCuda && Backward) {
      const Tensor numbers = allocate(rois, {task.count}, ScalarType::Int);
      const Tensor starts = allocate(rois, {task.map_count() + 1}, ScalarType::Int);
      number_maps(task, output<int32_t>(numbers));
      const Sorted by_map = sorted(numbers, false);
      task.sorted_maps = input<int32_t>(by_map.values), task.order = input<int64_t>(by_map.order);
      task.map_starts = output<int32_t>(starts);
      run_backward(task);
    } else if constexpr (Backward) {
      run_backward(task);
    } else {
      run_forward(task);
    }
  });
}

template <class Method>
Tensor forward(Method method, std::vector<Tensor> maps, const Regions& regions, int64_t rows, int64_t columns,
               bool channels_first) {
  const OnDeviceOf guard(regions.rois);
  const ScalarType type = maps.at(0).scalar_type();
  const bool stays_bf16 = kCpuTakesBf16<false, Method> && type == ScalarType::BFloat16 && !channels_first;
  for (Tensor& map : maps) map = kernel_input(map, stays_bf16 ? type : kernel_type(type));
  const bool kernel_transposes = channels_first && !kCuda;
  const Tensor pooled = allocate(maps[0], {regions.rois.size(0), maps[0].size(1), rows, columns}, maps[0].scalar_type(),
                                 kernel_transposes ? MemoryFormat::Contiguous : kChannelsLast);
  run_kernel<false>(method, maps, regions, pooled, kernel_transposes);
  return convert(channels_first ? dense(pooled) : pooled, type);
}

// `sizes` is the batch size, followed by each level's height and width.
template <class Method>
std::vector<Tensor> backward(Method method, const Tensor& gradient, const Regions& regions,
                             const std::vector<int64_t>& sizes) {
  const OnDeviceOf guard(gradient);
  const Tensor pooled = kernel_input(gradient, kernel_type(gradient.scalar_type()));
  std::vector<Tensor> maps;
  for (size_t i = 1; i + 1 < sizes.size(); i += 2) {
    maps.push_back(
        allocate(pooled, {sizes[0], pooled.size(1), sizes[i], sizes[i + 1]}, pooled.scalar_type(), kChannelsLast));
  }
  run_kernel<true>(method, maps, regions, pooled);
  for (Tensor& map : maps) map = convert(map, gradient.scalar_type());
  return maps;
}

Tensor roi_align(std::vector<Tensor> maps, Tensor rois, std::optional<Tensor> levels, std::vector<double> scales,
                 int64_t rows, int64_t columns, bool channels_first, int64_t sampling_ratio, bool aligned) {
  return forward(Align{int(sampling_ratio), aligned}, maps, {rois, levels, scales}, rows, columns, channels_first);
}

std::vector<Tensor> roi_align_backward(Tensor gradient, Tensor rois, std::optional<Tensor> levels,
                                       std::vector<double> scales, std::vector<int64_t> sizes, int64_t sampling_ratio,
                                       bool aligned) {
  return backward(Align{int(sampling_ratio), aligned}, gradient, {rois, levels, scales}, sizes);
}

std::tuple<Tensor, Tensor> roi_pool(std::vector<Tensor> maps, Tensor rois, std::optional<Tensor> levels,
                                    std::vector<double> scales, int64_t rows, int64_t columns, bool channels_first) {
  const Tensor argmax =
      allocate(rois, {rois.size(0), maps.at(0).size(1), rows, columns}, ScalarType::Int, kChannelsLast);
  return {forward(Pool{output<int32_t>(argmax)}, maps, {rois, levels, scales}, rows, columns, channels_first), argmax};
}

std::vector<Tensor> roi_pool_backward(Tensor gradient, Tensor rois, std::optional<Tensor> levels,
                                      std::vector<double> scales, std::vector<int64_t> sizes, Tensor argmax) {
  argmax = dense(argmax, kChannelsLast);
  return backward(Pool{const_cast<int32_t*>(input<int32_t>(argmax))}, gradient, {rois, levels, scales}, sizes);
}

}  // namespace

DETLIGHT_REGISTER(library) {
  library.impl("roi_align", TORCH_BOX(&roi_align));
  library.impl("roi_align_backward", TORCH_BOX(&roi_align_backward));
  library.impl("roi_pool", TORCH_BOX(&roi_pool));
  library.impl("roi_pool_backward", TORCH_BOX(&roi_pool_backward));
}

}  // namespace detlight
