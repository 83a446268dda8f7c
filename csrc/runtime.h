// All that kernels need from their surroundings. They know nothing of torch: each takes a task, which is a plain
// struct of pointers and sizes, through an overload of `run` that cpu/ and cuda/ both define.
#pragma once

#include <cstdint>
#include <functional>
#include <type_traits>

#ifdef __CUDACC__
#define HOST_DEVICE __host__ __device__ __forceinline__
#else
#define HOST_DEVICE inline
#endif

namespace detlight {

#ifdef DETLIGHT_CUDA
constexpr bool kCuda = true;
#else
constexpr bool kCuda = false;
#endif

// Half-precision features are storage only.
enum class Half : uint16_t {};
enum class BFloat16 : uint16_t {};

// The type in which features of type F are summed, and in which their boxes are given.
template <class F>
using Sum = std::conditional_t<std::is_same_v<F, double>, double, float>;

// The unsigned integer as wide as T.
template <class T>
using Bits = std::conditional_t<sizeof(T) == 8, uint64_t, uint32_t>;

HOST_DEVICE constexpr int64_t divide_up(int64_t value, int64_t divisor) { return (value + divisor - 1) / divisor; }

// Calls body(0) ... body(count - 1) on torch's threads, each of which takes the next index when it is free.
void parallel_for(int64_t count, const std::function<void(int64_t)>& body);
int thread_count();

// For fresh memory. Faulting in a large result 4 KB at a time takes longer than computing it.
void prefer_huge_pages(void* data, size_t bytes);

// torch's current cudaStream_t on the current device.
void* current_stream();

}  // namespace detlight
