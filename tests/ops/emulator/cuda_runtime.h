// Stands in for CUDA's header of this name, so that csrc/cuda compiles unchanged for the CPU. Blocks run one after
// another, and the threads of a block take turns as fibres, switching at barriers and warp operations.
#pragma once

#include <cstdint>
#include <cstring>
#include <functional>

#define __global__
#define __device__
#define __grid_constant__
#define __launch_bounds__(...)
#define __forceinline__ inline
#define __shared__ static

struct dim3 {
  unsigned x, y, z;
  dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
};
inline dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {

void run_grid(dim3 grid, dim3 block, const std::function<void()>& kernel);
bool block_barrier(bool vote);
const uint64_t* warp_exchange(unsigned mask, uint64_t own);  // gives the values of all 32 lanes

template <class To, class From>
To same_bits(From value) {
  To result = {};
  std::memcpy(&result, &value, sizeof(To) < sizeof(From) ? sizeof(To) : sizeof(From));
  return result;
}

}  // namespace emulator

using cudaStream_t = void*;
enum cudaError_t { cudaSuccess, cudaErrorInvalidConfiguration };
inline const char* cudaGetErrorString(cudaError_t) { return "invalid configuration"; }

struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  cudaStream_t stream;
};

template <class... Parameters, class... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...),
                               const Arguments&... arguments) {
  const dim3 grid = config->gridDim, block = config->blockDim;
  if (!grid.x || !grid.y || grid.y > 65535 || !block.x || block.x > 1024) return cudaErrorInvalidConfiguration;
  emulator::run_grid(grid, block, [&] { kernel(arguments...); });
  return cudaSuccess;
}

inline void __syncthreads() { emulator::block_barrier(false); }
inline int __syncthreads_or(int vote) { return emulator::block_barrier(vote); }

inline unsigned __ballot_sync(unsigned mask, int vote) {
  const uint64_t* votes = emulator::warp_exchange(mask, vote != 0);
  unsigned bits = 0;
  for (int lane = 0; lane < 32; ++lane) bits |= votes[lane] << lane;
  return bits;
}

template <class T>
T __shfl_sync(unsigned mask, T value, int lane) {
  return emulator::same_bits<T>(emulator::warp_exchange(mask, emulator::same_bits<uint64_t>(value))[lane % 32]);
}

template <class T>
T __shfl_xor_sync(unsigned mask, T value, int flip) {
  return __shfl_sync(mask, value, (threadIdx.x % 32) ^ flip);
}

// Only one fibre runs at a time, so this is atomic as it stands.
template <class T>
T atomicMax(T* address, T value) {
  const T old = *address;
  if (value > old) *address = value;
  return old;
}

inline int __ffs(int bits) { return __builtin_ffs(bits); }
inline int __popc(unsigned bits) { return __builtin_popcount(bits); }
inline int __float_as_int(float value) { return emulator::same_bits<int>(value); }
inline long long __double_as_longlong(double value) { return emulator::same_bits<long long>(value); }
