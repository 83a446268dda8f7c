// One thread a box, with the targets passing through shared memory. A second pass finds the boxes that tie for a
// target's highest IoU, which is known only once the first has ended.
#include "matching.h"

#include "cuda/device.cuh"

namespace detlight {
namespace {

constexpr int kThreads = 256;

// Numbers that are not negative are ordered as their bits are.
__device__ __forceinline__ void raise_to(float* highest, float value) {
  atomicMax(reinterpret_cast<int*>(highest), __float_as_int(value));
}

__device__ __forceinline__ void raise_to(double* highest, double value) {
  atomicMax(reinterpret_cast<long long*>(highest), __double_as_longlong(value));
}

template <class T>
struct Target {
  Box<T> box;
  T highest;
  bool positive, ignored;
};

// The box of this thread; past the end it is an empty one, which overlaps nothing.
template <class T>
struct OwnBox {
  int64_t image, offset;
  bool exists;
  Box<T> box = {};

  __device__ explicit OwnBox(const MatchTask<T>& task) {
    const uint32_t blocks_per_image = divide_up(task.size, kThreads);
    const int64_t i = blockIdx.x % blocks_per_image * kThreads + threadIdx.x;
    image = blockIdx.x / blocks_per_image, offset = image * task.size + i, exists = i < task.size;
    if (exists) box = task.boxes[image * task.box_stride + i];
  }
};

// Calls visit(g, target) for each of the image's targets, in order. The whole block must take part.
template <bool WithHighest, class T, class Visit>
__device__ __forceinline__ void for_each_target(const MatchTask<T>& task, int64_t image, Visit visit) {
  __shared__ Target<T> tile[kThreads];
  for (int start = 0; start < task.target_count; start += kThreads) {
    const int count = smaller<int64_t>(kThreads, task.target_count - start);
    __syncthreads();
    if (int(threadIdx.x) < count) {
      const int64_t at = image * task.target_count + start + threadIdx.x;
      tile[threadIdx.x] = {task.targets[at], WithHighest ? task.target_best[at] : T(0), task.positive[at],
                           task.ignored[at]};
    }
    __syncthreads();
    for (int i = 0; i < count; ++i) visit(start + i, tile[i]);
  }
}

template <class T>
__global__ void __launch_bounds__(kThreads) find_best_targets(const __grid_constant__ MatchTask<T> task) {
  const OwnBox<T> own(task);
  T best = -1, cover = 0;
  int index = 0;
  for_each_target<false>(task, own.image, [&](int g, const Target<T>& target) {
    if (target.ignored) cover = larger(cover, share_inside(own.box, target.box));
    if (!target.positive) return;
    const T overlap = iou_or_zero(own.box, target.box);
    if (overlap > best) best = overlap, index = g;
    if (!__ballot_sync(kWholeWarp, overlap > 0)) return;
    const T highest = fold_warp(overlap, [](T a, T b) { return larger(a, b); });
    if (lane_index() == 0) raise_to(task.target_best + own.image * task.target_count + g, highest);
  });
  if (!own.exists) return;
  task.iou[own.offset] = larger(T(0), best);
  task.index[own.offset] = index;
  task.ignored_cover[own.offset] = cover;
}

template <class T>
__global__ void __launch_bounds__(kThreads) mark_best_boxes(const __grid_constant__ MatchTask<T> task) {
  const OwnBox<T> own(task);
  const T best = own.exists ? task.iou[own.offset] : T(0);
  bool ties = false;
  for_each_target<true>(task, own.image, [&](int, const Target<T>& target) {
    if (target.highest > 0 && target.highest <= best) ties |= iou_or_zero(own.box, target.box) == target.highest;
  });
  if (own.exists) task.is_best[own.offset] = ties;
}

}  // namespace

template <class T>
void run(const MatchTask<T>& task) {
  const int64_t blocks = task.images * divide_up(task.size, kThreads);
  launch(find_best_targets<T>, blocks, 1, kThreads, task);
  launch(mark_best_boxes<T>, blocks, 1, kThreads, task);
}

template void run(const MatchTask<float>&);
template void run(const MatchTask<double>&);

}  // namespace detlight
