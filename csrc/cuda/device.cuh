// What the CUDA kernels share: launching, reducing over a warp, and moving 16 bytes of channels at a time.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <climits>
#include <stdexcept>
#include <string>

#include "box.h"

namespace detlight {

constexpr int kWarp = 32;
constexpr unsigned kWholeWarp = 0xffffffff;

// Runs on torch's current stream, and does not wait for it.
template <class... Parameters, class... Arguments>
void launch(void (*kernel)(Parameters...), int64_t blocks_x, int64_t blocks_y, int threads,
            const Arguments&... arguments) {
  if (blocks_x == 0 || blocks_y == 0) return;
  if (blocks_x > INT_MAX || blocks_y > USHRT_MAX) throw std::length_error("the input is too large for one CUDA launch");
  cudaLaunchConfig_t config = {};
  config.gridDim = dim3(blocks_x, blocks_y);
  config.blockDim = dim3(threads);
  config.stream = static_cast<cudaStream_t>(current_stream());
  if (const cudaError_t status = cudaLaunchKernelEx(&config, kernel, arguments...); status != cudaSuccess) {
    throw std::runtime_error(std::string("a CUDA kernel did not launch: ") + cudaGetErrorString(status));
  }
}

__device__ __forceinline__ int lane_index() { return threadIdx.x % kWarp; }
__device__ __forceinline__ int warp_index() { return threadIdx.x / kWarp; }

// Removes the lowest set bit and returns its place.
__device__ __forceinline__ int pop_bit(uint32_t& bits) {
  const int place = __ffs(bits) - 1;
  bits &= bits - 1;
  return place;
}

// Every lane gets the result.
template <class T, class Combine>
__device__ __forceinline__ T fold_warp(T value, Combine combine) {
#pragma unroll
  for (int step = kWarp / 2; step > 0; step /= 2) value = combine(value, __shfl_xor_sync(kWholeWarp, value, step));
  return value;
}

// Most pairs of boxes are disjoint, and can skip the division.
template <class T>
__device__ __forceinline__ T iou_or_zero(const Box<T>& a, const Box<T>& b) {
  return intersection(a, b) > 0 ? larger(T(0), iou(a, b)) : T(0);
}

template <class F>
__device__ __forceinline__ auto widen(F value) {
  if constexpr (std::is_same_v<F, Half>)
    return __half2float(__ushort_as_half(uint16_t(value)));
  else if constexpr (std::is_same_v<F, BFloat16>)
    return __bfloat162float(__ushort_as_bfloat16(uint16_t(value)));
  else
    return value;
}

template <class F, class T>
__device__ __forceinline__ F narrow(T value) {
  if constexpr (std::is_same_v<F, Half>)
    return F(__half_as_ushort(__float2half_rn(value)));
  else if constexpr (std::is_same_v<F, BFloat16>)
    return F(__bfloat16_as_ushort(__float2bfloat16_rn(value)));
  else
    return value;
}

// The channels of one thread. The alignment makes a copy a single instruction.
template <class F, int Width>
struct alignas(sizeof(F) * Width < 16 ? sizeof(F) * Width : 16) Pack {
  F values[Width];
  __device__ __forceinline__ auto operator[](int i) const { return widen(values[i]); }
};

template <int Width, class F>
__device__ __forceinline__ Pack<F, Width> load(const F* source) {
  return *reinterpret_cast<const Pack<F, Width>*>(source);
}

template <class F, class T, int Width>
__device__ __forceinline__ void store(F* destination, const T (&values)[Width]) {
  Pack<F, Width> pack;
#pragma unroll
  for (int i = 0; i < Width; ++i) pack.values[i] = narrow<F>(values[i]);
  *reinterpret_cast<Pack<F, Width>*>(destination) = pack;
}

// Calls body with the pack width, as a constant: 16 bytes' worth if that divides the channels, otherwise 1.
template <class F, class Body>
void with_pack_width(int channels, const Body& body) {
  constexpr int kFull = 16 / sizeof(F);
  channels % kFull == 0 ? body(std::integral_constant<int, kFull>()) : body(std::integral_constant<int, 1>());
}

}  // namespace detlight
