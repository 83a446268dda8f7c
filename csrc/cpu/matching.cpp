// Boxes are taken a chunk at a time. Neighbouring anchors lie close together, so most targets miss a chunk's hull.
#include "matching.h"

#include <algorithm>
#include <vector>

#include "cpu/simd.h"

namespace detlight {
namespace {

constexpr int kChunk = 256;
constexpr int kChunksPerJob = 16;

template <class T>
struct Chunk {
  static constexpr int kVectors = kChunk / kLanes<T>;
  Box<Vec<T>> boxes[kVectors] = {};  // unused lanes hold empty boxes, which overlap nothing
  Box<T> hull = kNoBoxes<T>;
  int64_t image, offset;  // the offset of its first box in the outputs
  int size;

  Chunk(const MatchTask<T>& task, int64_t image, int64_t first)
      : image(image), offset(image * task.size + first), size(smaller<int64_t>(kChunk, task.size - first)) {
    for (int i = 0; i < size; ++i) {
      const Box<T>& box = task.boxes[image * task.box_stride + first + i];
      set_lane(boxes[i / kLanes<T>], i % kLanes<T>, box);
      hull = enclosing(hull, box);
    }
  }
};

// Fills in all but `is_best`, and raises `target_best` to the highest IoUs seen here.
template <class T>
void find_best_targets(const MatchTask<T>& task, const Chunk<T>& chunk, T* target_best) {
  const int64_t first = chunk.image * task.target_count;
  const bool* positive = task.positive + first;
  const int64_t first_positive = std::find(positive, positive + task.target_count, true) - positive;
  Vec<T> best[chunk.kVectors] = {}, cover[chunk.kVectors] = {};
  IntVec<T> index[chunk.kVectors];
  std::fill_n(index, chunk.kVectors, IntVec<T>{} + int32_t(first_positive < task.target_count ? first_positive : 0));

  for (int32_t g = 0; g < task.target_count; ++g) {
    if (!(intersection(chunk.hull, task.targets[first + g]) > 0)) continue;
    const Box<Vec<T>> target = splat_box(task.targets[first + g]);
    if (positive[g]) {
      Vec<T> highest = {};
      for (int v = 0; v < chunk.kVectors; ++v) {
        const Vec<T> overlap = iou(chunk.boxes[v], target);
        index[v] = overlap > best[v] ? IntVec<T>{} + g : index[v];
        best[v] = larger(best[v], overlap);
        highest = larger(highest, overlap);
      }
      target_best[g] = larger(target_best[g], fold_lanes(highest, larger<T>));
    }
    if (task.ignored[first + g]) {
      for (int v = 0; v < chunk.kVectors; ++v) {
        cover[v] = larger(cover[v], share_inside(chunk.boxes[v], target));
      }
    }
  }
  std::memcpy(task.iou + chunk.offset, best, chunk.size * sizeof(T));
  std::memcpy(task.ignored_cover + chunk.offset, cover, chunk.size * sizeof(T));
  for (int i = 0; i < chunk.size; ++i) task.index[chunk.offset + i] = index[i / kLanes<T>][i % kLanes<T>];
  std::fill_n(task.is_best + chunk.offset, chunk.size, false);
}

// Marks the boxes whose IoU with one of `targets` is that target's highest.
template <class T>
void mark_best_boxes(const MatchTask<T>& task, const Chunk<T>& chunk, const std::vector<int64_t>& targets) {
  IntVec<T> ties[chunk.kVectors] = {};
  for (const int64_t g : targets) {
    if (!(intersection(chunk.hull, task.targets[g]) > 0)) continue;
    const Box<Vec<T>> target = splat_box(task.targets[g]);
    for (int v = 0; v < chunk.kVectors; ++v) ties[v] |= iou(chunk.boxes[v], target) == task.target_best[g];
  }
  for (int i = 0; i < chunk.size; ++i) task.is_best[chunk.offset + i] = ties[i / kLanes<T>][i % kLanes<T>];
}

}  // namespace

template <class T>
void run(const MatchTask<T>& task) {
  const int64_t job_size = kChunk * kChunksPerJob, jobs_per_image = divide_up(task.size, job_size);
  const int64_t jobs = task.images * jobs_per_image, targets = task.target_count;
  const auto for_each_chunk = [&](int64_t job, const auto& visit) {
    const int64_t begin = job % jobs_per_image * job_size, end = smaller(task.size, begin + job_size);
    for (int64_t first = begin; first < end; first += kChunk) visit(Chunk<T>(task, job / jobs_per_image, first));
  };

  std::vector<T> job_best(jobs * targets);
  parallel_for(jobs, [&](int64_t job) {
    for_each_chunk(job,
                   [&](const Chunk<T>& chunk) { find_best_targets(task, chunk, job_best.data() + job * targets); });
  });
  for (int64_t job = 0; job < jobs; ++job) {
    T* best = task.target_best + job / jobs_per_image * targets;
    for (int64_t g = 0; g < targets; ++g) best[g] = larger(best[g], job_best[job * targets + g]);
  }
  parallel_for(jobs, [&](int64_t job) {
    std::vector<int64_t> best_here;
    for (int64_t g = 0, at = job / jobs_per_image * targets; g < targets; ++g, ++at) {
      if (task.target_best[at] > 0 && task.target_best[at] == job_best[job * targets + g]) best_here.push_back(at);
    }
    if (!best_here.empty())
      for_each_chunk(job, [&](const Chunk<T>& chunk) { mark_best_boxes(task, chunk, best_here); });
  });
}

template void run(const MatchTask<float>&);
template void run(const MatchTask<double>&);

}  // namespace detlight
