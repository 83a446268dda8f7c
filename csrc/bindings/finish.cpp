// Only for a GPU: the CPU's convolutions finish their results themselves.
#ifdef DETLIGHT_CUDA

#include "finish.h"

#include "bindings/support.h"

namespace detlight {
namespace {

void finish_op(Tensor maps, Tensor bias, std::optional<Tensor> addend, bool relu) {
  const OnDeviceOf device(maps);
  STD_TORCH_CHECK(maps.dim() == 4 && dense(maps, MemoryFormat::ChannelsLast).const_data_ptr() == maps.const_data_ptr(),
                  "expected dense channels-last maps");
  STD_TORCH_CHECK(!addend || (addend->sizes().equals(maps.sizes()) && addend->scalar_type() == maps.scalar_type() &&
                              addend->device() == maps.device()),
                  "expected an addend like the maps");
  const ScalarType sum_type = maps.scalar_type() == ScalarType::Double ? ScalarType::Double : ScalarType::Float;
  STD_TORCH_CHECK(bias.numel() == maps.size(1) && bias.scalar_type() == sum_type && bias.device() == maps.device(),
                  "expected a full-precision bias for each channel");
  bias = dense(bias);
  if (addend) addend = dense(*addend, MemoryFormat::ChannelsLast);
  with_feature_type<false>(maps, [&](auto zero) {
    using F = decltype(zero);
    run(FinishTask<F>{maps.numel(), int(maps.size(1)), output<F>(maps), input<Sum<F>>(bias), input<F>(addend), relu});
  });
}

}  // namespace

DETLIGHT_REGISTER(library) { library.impl("finish_", TORCH_BOX(&finish_op)); }

}  // namespace detlight

#endif
