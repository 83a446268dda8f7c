#pragma once

#include <torch/headeronly/util/BFloat16.h>

inline c10::BFloat16 __ushort_as_bfloat16(uint16_t bits) { return {bits, c10::BFloat16::from_bits()}; }
inline uint16_t __bfloat16_as_ushort(c10::BFloat16 value) { return value.x; }
inline float __bfloat162float(c10::BFloat16 value) { return value; }
inline c10::BFloat16 __float2bfloat16_rn(float value) { return value; }
