#include "soft_nms.h"

#include <algorithm>

#include "cpu/neighbours.h"

namespace detlight {
namespace {

// The boxes still in the running.
template <class T>
class Candidates {
 public:
  static constexpr T kGone = SoftNmsTask<T>::kGone;
  struct Choice {
    Box<T> box;
    T score;
    int64_t index;
  };

  explicit Candidates(int64_t capacity) : pool_(capacity) {}

  void add(const Choice& choice) {
    const int lane = pool_.add(choice.box);
    pool_.blocks.back().scores[lane] = choice.score, pool_.blocks.back().indices[lane] = choice.index;
  }

  void decay_around(const Box<T>& chosen, const SoftNmsTask<T> task) {
    const Box<Vec<T>> box = splat_box(chosen);
    pool_.for_each_overlapping(chosen, [&](Block& block, size_t stretch) {
      block.scores = task.decay(block.scores, iou(box, block.boxes));
      summaries_[stretch].current = false;
    });
  }

  // Of equal scores, the lowest index wins. The index is -1 if nothing is left.
  Choice take_best() {
    Summary all = summarize();
    if (fold_lanes(all.live, std::plus<>()) + kLanes<T> < pool_.size() * 2 / 3) close_gaps(), all = summarize();
    const T score = fold_lanes(all.highest, larger<T>);
    if (score == kGone) return {{}, kGone, -1};

    Block* winner = nullptr;
    int winning_lane = 0;
    for (size_t stretch = 0; stretch < summaries_.size(); ++stretch) {
      if (!any(summaries_[stretch].highest == score)) continue;
      pool_.for_each_in(stretch, [&](Block& block) {
        if (!any(block.scores == score)) return;
        for (int lane = 0; lane < kLanes<T>; ++lane) {
          if (block.scores[lane] != score || (winner && winner->indices[winning_lane] < block.indices[lane])) continue;
          winner = &block, winning_lane = lane;
        }
      });
    }
    const Choice choice = winner->at(winning_lane);
    winner->scores[winning_lane] = kGone;
    summaries_[(winner - pool_.blocks.data()) / pool_.kStretch].current = false;
    return choice;
  }

 private:
  struct Block {
    Box<Vec<T>> boxes;
    Vec<T> scores = splat(kGone);
    IntVec<T> indices;
    Choice at(int lane) const { return {get_lane<T>(boxes, lane), scores[lane], indices[lane]}; }
  };
  struct Summary {
    Vec<T> highest = splat(kGone);
    IntVec<T> live = {};
    bool current = false;
  };

  // Only the stretches whose scores have changed are read again.
  Summary summarize() {
    summaries_.resize(pool_.stretches());
    Summary all;
    for (size_t stretch = 0; stretch < summaries_.size(); ++stretch) {
      if (!summaries_[stretch].current) {
        Vec<T> highest = splat(kGone);
        IntVec<T> live = {};
        pool_.for_each_in(stretch, [&](const Block& block) {
          highest = larger(highest, block.scores), live -= block.scores > kGone;
        });
        summaries_[stretch] = {highest, live, true};
      }
      all.highest = larger(all.highest, summaries_[stretch].highest), all.live += summaries_[stretch].live;
    }
    return all;
  }

  void close_gaps() {
    Candidates remaining(pool_.size());
    for (const Block& block : pool_.blocks) {
      for (int lane = 0; lane < kLanes<T>; ++lane) {
        if (block.scores[lane] > kGone) remaining.add(block.at(lane));
      }
    }
    *this = std::move(remaining);
  }

  BoxBlocks<T, Block> pool_;
  std::vector<Summary> summaries_;  // of the pool's stretches
};

template <class T>
void suppress_segment(const SoftNmsTask<T>& task, int64_t segment) {
  const Box<T>* boxes = task.boxes + segment * task.size;
  const T* scores = task.scores + segment * task.size;
  Candidates<T> pool(task.size);
  for (const int32_t i :
       neighbours_together(boxes, task.size, [&](int32_t i) { return scores[i] > task.score_threshold; })) {
    pool.add({boxes[i], scores[i], i});
  }
  int64_t* keep = task.keep + segment * task.top_k;
  T* kept_scores = task.kept_scores + segment * task.top_k;
  std::fill_n(keep, task.top_k, -1);
  std::fill_n(kept_scores, task.top_k, 0);
  for (int64_t count = 0; count < task.top_k; ++count) {
    const auto choice = pool.take_best();
    if (choice.index < 0) break;
    keep[count] = choice.index, kept_scores[count] = choice.score;
    pool.decay_around(choice.box, task);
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
