// For each strip of 1,024 sorted candidates, the whole GPU finds who overlaps whom, and then one block a segment
// decides who stays. Once a segment has its top-k or runs out of candidates, its remaining blocks return at once.
#include "cuda/device.cuh"
#include "nms.h"

namespace detlight {
namespace {

constexpr int kThreads = 256;
constexpr int kBlocksPerStrip = kStrip / kThreads;

// One segment's workspace.
struct Overlaps {
  uint32_t in_strip[kStripWords][kStrip];  // bit b of [w][j]: candidate j overlaps candidate 32 w + b
  uint32_t with_kept[kStripWords][kWarp];  // bit b of [w][s]: candidate 32 w + b overlaps a kept box of slice s
};
static_assert(sizeof(Overlaps) == kNmsWorkspaceWords * sizeof(uint32_t));

// The index of the box at a place in the sorted order, or -1 if it is no candidate.
template <class T>
__device__ int64_t candidate_at(const NmsTask<T>& task, int64_t segment, int64_t place) {
  if (place >= task.size) return -1;
  const int64_t index = task.order[segment * task.size + place];
  return task.is_candidate(task.scores[segment * task.size + index]) ? index : -1;
}

// A thread has one candidate. Its rivals come in tiles of 32, which are dealt out to the slices in blockIdx.y.
template <class T>
__global__ void __launch_bounds__(kThreads) find_overlaps(const __grid_constant__ NmsTask<T> task, int64_t first) {
  __shared__ Box<T> rivals[kWarp];
  __shared__ int64_t rival_groups[kWarp];
  const int64_t segment = blockIdx.x / kBlocksPerStrip, kept = first ? task.counts[segment] : 0;
  if (kept >= task.top_k) return;
  const int block_start = blockIdx.x % kBlocksPerStrip * kThreads, j = block_start + threadIdx.x;
  const int64_t index = candidate_at(task, segment, first + j);
  if (!__syncthreads_or(index >= 0)) return;

  const Box<T>* boxes = task.boxes + segment * task.size;
  const Box<T> box = boxes[larger<int64_t>(index, 0)];
  const int64_t group = task.group(segment, larger<int64_t>(index, 0));
  const auto overlaps_with_tile = [&](auto rival_index) {
    __syncthreads();
    if (threadIdx.x < kWarp) {
      const int64_t rival = rival_index();
      rivals[threadIdx.x] = rival >= 0 ? boxes[rival] : Box<T>{NAN, NAN, NAN, NAN};
      rival_groups[threadIdx.x] = rival >= 0 ? task.group(segment, rival) : 0;
    }
    __syncthreads();
    uint32_t bits = 0;
#pragma unroll 4
    for (int i = 0; i < kWarp; ++i) {
      const Box<T> rival = rivals[i];
      const bool possible = rival_groups[i] == group && (intersection(rival, box) > 0 || task.iou_threshold < 0);
      if (possible && iou(rival, box) > task.iou_threshold) bits |= 1u << i;
    }
    return bits;
  };

  Overlaps& overlaps = reinterpret_cast<Overlaps*>(task.workspace)[segment];
  for (int word = blockIdx.y; word * kWarp < block_start + kThreads && first + word * kWarp < task.size;
       word += gridDim.y) {
    overlaps.in_strip[word][j] =
        overlaps_with_tile([&] { return candidate_at(task, segment, first + word * kWarp + threadIdx.x); });
  }
  uint32_t beaten = 0;
  const int64_t* keep = task.keep + segment * task.top_k;
  const int64_t first_group = task.group(segment, task.order[segment * task.size + first + block_start]);
  for (int64_t last = kept - 1 - blockIdx.y * kWarp; last >= 0; last -= gridDim.y * kWarp) {
    if (task.by_group && task.group(segment, keep[last]) != first_group) break;  // the rest are of earlier groups
    beaten |= overlaps_with_tile([&] { return last >= threadIdx.x ? keep[last - threadIdx.x] : -1; });
  }
  beaten = __ballot_sync(kWholeWarp, beaten);
  if (lane_index() == 0) overlaps.with_kept[j / kWarp][blockIdx.y] = beaten;
}

// Greedy suppression among the 32 lanes. Lane 0 is right at once and each pass settles at least one more, but a
// pass judges all lanes together, so two or three are usually enough.
__device__ __forceinline__ uint32_t settle_warp(bool alive, uint32_t earlier_overlaps) {
  uint32_t kept = __ballot_sync(kWholeWarp, alive), previous;
  do {
    previous = kept;
    kept = __ballot_sync(kWholeWarp, alive && !(earlier_overlaps & previous));
  } while (kept != previous);
  return kept;
}

template <class T>
__global__ void __launch_bounds__(kStrip)
    choose_survivors(const __grid_constant__ NmsTask<T> task, int64_t first, int slices) {
  __shared__ uint32_t kept_words[kStripWords];
  const int64_t segment = blockIdx.x;
  const int j = threadIdx.x, lane = lane_index(), warp = warp_index();
  int64_t* keep = task.keep + segment * task.top_k;
  const int64_t count = first ? task.counts[segment] : 0;
  if (first == 0) {
    for (int64_t i = j; i < task.top_k; i += kStrip) keep[i] = -1;
    if (j == 0) task.counts[segment] = 0;
  }
  if (count >= task.top_k) return;
  const int64_t index = candidate_at(task, segment, first + j);
  bool alive = index >= 0;
  if (!__syncthreads_or(alive)) return;

  const Overlaps& overlaps = reinterpret_cast<const Overlaps*>(task.workspace)[segment];
  if (__ballot_sync(kWholeWarp, alive)) {
    const uint32_t beaten = lane < slices ? overlaps.with_kept[warp][lane] : 0;
    alive &= !(fold_warp(beaten, [](uint32_t a, uint32_t b) { return a | b; }) >> lane & 1);
  }
  uint32_t rivals[kStripWords];  // fetched together, so that the sequential part below never waits for memory
#pragma unroll
  for (int word = 0; word < kStripWords; ++word) rivals[word] = alive && word <= warp ? overlaps.in_strip[word][j] : 0;

  int survivors = 0, place = 0;
#pragma unroll
  for (int word = 0; word < kStripWords; ++word) {
    if (first + word * kWarp >= task.size) break;
    if (word == warp) {
      const uint32_t earlier = (1u << lane) - 1, kept = settle_warp(alive, rivals[word] & earlier);
      alive = kept >> lane & 1;
      place = survivors + __popc(kept & earlier);
      if (lane == 0) kept_words[word] = kept;
    }
    __syncthreads();
    if (word < warp) alive &= !(rivals[word] & kept_words[word]);
    survivors += __popc(kept_words[word]);
  }
  if (alive && count + place < task.top_k) keep[count + place] = index;
  if (j == 0) task.counts[segment] = smaller(task.top_k, count + survivors);
}

}  // namespace

template <class T>
void run(const NmsTask<T>& task) {
  const int slices = int(clamp<int64_t>(128 / larger<int64_t>(task.segments, 1), 2, kWarp));  // enough to fill a GPU
  for (int64_t first = 0; first == 0 || first < task.size; first += kStrip) {
    launch(find_overlaps<T>, task.segments * kBlocksPerStrip, slices, kThreads, task, first);
    launch(choose_survivors<T>, task.segments, 1, kStrip, task, first, slices);
  }
}

template void run(const NmsTask<float>&);
template void run(const NmsTask<double>&);

}  // namespace detlight
