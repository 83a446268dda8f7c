// ConvNeXt's depthwise 7x7 convolution, with stride 1 and padding 3, on the CPU.
#pragma once

#include "maps.h"

namespace detlight::depthwise {

constexpr int kSide = 7, kBandRows = 20;

inline int64_t band_count(const Maps& maps) { return maps.images * divide_up(maps.height, kBandRows); }

// `filters` is [7, 7, channels]. `output` and `gradient` have the shape and the type of `input`.
void convolve(const Maps& input, const float* filters, const Epilogue& epilogue, void* output);

// Each band's share of the filters' gradient, as [bands, 7, 7, channels], so that no sum depends on the thread count.
void correlate(const Maps& input, const void* gradient, float* shares);

}  // namespace detlight::depthwise
