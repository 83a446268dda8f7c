// Each round is one vectorised pass over the pool, which decays the scores and finds the next best.
#include "soft_nms.h"

#include <algorithm>
#include <vector>

#include "cpu/simd.h"

namespace detlight {
namespace {

// The boxes still in the running, in their original order, so that the first of equal scores wins.
template <class T>
class Candidates {
 public:
  static constexpr T kGone = SoftNmsTask<T>::kGone;
  struct Choice {
    Box<T> box;
    T score;
    int64_t index;
  };

  void add(const Choice& choice) {
    const int lane = indices_.size() % kLanes<T>;
    if (lane == 0) blocks_.push_back(Block{Box<Vec<T>>{}, splat(kGone)});
    set_lane(blocks_.back().boxes, lane, choice.box);
    blocks_.back().scores[lane] = choice.score;
    indices_.push_back(choice.index);
  }

  // Replaces the scores by rescore(boxes, scores), then takes out the best; its score is kGone if none is left.
  template <class Rescore>
  Choice take_best(const Rescore& rescore) {
    Vec<T> best = splat(kGone);
    IntVec<T> best_block = {}, block_index = {}, live = {};
    for (Block& block : blocks_) {
      const Vec<T> scores = block.scores = rescore(block.boxes, block.scores);
      best_block = scores > best ? block_index : best_block;
      best = larger(best, scores);
      live -= scores > kGone;
      block_index += 1;
    }
    const T score = fold_lanes(best, larger<T>);
    if (score == kGone) return {{}, kGone, -1};
    size_t place = indices_.size();
    for (int lane = 0; lane < kLanes<T>; ++lane) {
      if (best[lane] == score) place = smaller<size_t>(place, best_block[lane] * kLanes<T> + lane);
    }
    const Choice choice = at(place);
    blocks_[place / kLanes<T>].scores[place % kLanes<T>] = kGone;
    if (size_t(fold_lanes(live, std::plus<>())) + kLanes<T> < indices_.size() * 3 / 4) close_gaps();
    return choice;
  }

 private:
  struct Block {
    Box<Vec<T>> boxes;
    Vec<T> scores;
  };

  Choice at(size_t place) const {
    const Block& block = blocks_[place / kLanes<T>];
    return {get_lane<T>(block.boxes, place % kLanes<T>), block.scores[place % kLanes<T>], indices_[place]};
  }

  void close_gaps() {
    Candidates remaining;
    remaining.blocks_.reserve(blocks_.size());
    remaining.indices_.reserve(indices_.size());
    for (size_t place = 0; place < indices_.size(); ++place) {
      if (const Choice choice = at(place); choice.score > kGone) remaining.add(choice);
    }
    *this = std::move(remaining);
  }

  std::vector<Block> blocks_;
  std::vector<int64_t> indices_;
};

template <class T>
void suppress_segment(const SoftNmsTask<T> task, int64_t segment) {
  Candidates<T> pool;
  for (int64_t i = 0, at = segment * task.size; i < task.size; ++i, ++at) {
    if (task.scores[at] > task.score_threshold) pool.add({task.boxes[at], task.scores[at], i});
  }
  int64_t* keep = task.keep + segment * task.top_k;
  T* kept_scores = task.kept_scores + segment * task.top_k;
  std::fill_n(keep, task.top_k, -1);
  std::fill_n(kept_scores, task.top_k, 0);

  auto choice = pool.take_best([](const Box<Vec<T>>&, Vec<T> scores) { return scores; });
  for (int64_t count = 0; count < task.top_k && choice.index >= 0; ++count) {
    keep[count] = choice.index, kept_scores[count] = choice.score;
    choice = pool.take_best([&task, chosen = splat_box(choice.box)](const Box<Vec<T>>& boxes, Vec<T> scores) {
      return task.decay(scores, iou(chosen, boxes));
    });
  }
}

}  // namespace

template <class T>
void run(const SoftNmsTask<T>& task) {
  parallel_for(task.segments, [&](int64_t segment) { suppress_segment(task, segment); });
}

template void run(const SoftNmsTask<float>&);
template void run(const SoftNmsTask<double>&);

}  // namespace detlight
