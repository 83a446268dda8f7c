// The channels-last float32 feature maps that the CPU's convolution kernels take.
#pragma once

#include "runtime.h"

namespace detlight {

struct Maps {
  float* data;  // [images, height, width, channels]
  int64_t images, height, width, channels;
};

}  // namespace detlight
