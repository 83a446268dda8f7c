// Selective search's hierarchical grouping (Uijlings et al., 2013). detlight/data/selective_search.py describes the
// arrays.
#include <algorithm>
#include <cstdint>
#include <queue>
#include <tuple>
#include <vector>

namespace {

constexpr int kChannels = 3;
constexpr int kColorBins = 25;
constexpr int kTextureBins = 32;  // 8 directions of the gradient times 4 strengths
constexpr int kLanes = 8;
constexpr int kColorLength = 80;  // kChannels * kColorBins, padded to whole lanes
constexpr int kLength = kColorLength + kChannels * kTextureBins;

struct Extent {
  int32_t x1, y1, x2, y2;
  float area() const { return float(x2 - x1) * float(y2 - y1); }
  Extent operator|(const Extent& other) const {
    return {std::min(x1, other.x1), std::min(y1, other.y1), std::max(x2, other.x2), std::max(y2, other.y2)};
  }
};

struct Region {
  Extent box{INT32_MAX, INT32_MAX, 0, 0};
  float size = 0;
  float histograms[kLength] = {};  // colour, then texture; each sums to one
  std::vector<int32_t> neighbours;
};

struct Weights {
  float color, texture, size, fill;
};

// Separate sums let the compiler use vector instructions without reordering a float addition.
float intersection(const float* a, const float* b, int length) {
  float lanes[kLanes] = {}, sum = 0;
  for (int i = 0; i < length; i += kLanes) {
    for (int lane = 0; lane < kLanes; ++lane) lanes[lane] += std::min(a[i + lane], b[i + lane]);
  }
  for (float lane : lanes) sum += lane;
  return sum;
}

float similarity(const Region& a, const Region& b, const Weights& weights, float pixels) {
  const float size = a.size + b.size;
  float sum = weights.size * (1 - size / pixels) + weights.fill * (1 - ((a.box | b.box).area() - size) / pixels);
  if (weights.color) sum += weights.color * intersection(a.histograms, b.histograms, kColorLength);
  if (weights.texture) {
    sum += weights.texture *
           intersection(a.histograms + kColorLength, b.histograms + kColorLength, kLength - kColorLength);
  }
  return sum;
}

std::vector<Region> describe(int32_t height, int32_t width, const int32_t* labels, int32_t count, const uint8_t* colors,
                             const uint8_t* textures) {
  std::vector<Region> regions(count);
  const auto link = [&](int32_t a, int32_t b) {
    if (a == b || (!regions[a].neighbours.empty() && regions[a].neighbours.back() == b)) return;
    regions[a].neighbours.push_back(b);
    regions[b].neighbours.push_back(a);
  };
  for (int32_t y = 0; y < height; ++y) {
    for (int32_t x = 0; x < width; ++x) {
      const int64_t pixel = int64_t(y) * width + x;
      Region& region = regions[labels[pixel]];
      region.box = region.box | Extent{x, y, x + 1, y + 1};
      region.size += 1;
      for (int channel = 0; channel < kChannels; ++channel) {
        region.histograms[channel * kColorBins + colors[pixel * kChannels + channel] * kColorBins / 256] += 1;
        region.histograms[kColorLength + channel * kTextureBins + textures[pixel * kChannels + channel]] += 1;
      }
      if (x > 0) link(labels[pixel], labels[pixel - 1]);
      if (y > 0) link(labels[pixel], labels[pixel - width]);
    }
  }
  for (Region& region : regions) {
    for (float& bin : region.histograms) bin /= kChannels * region.size;
    std::vector<int32_t>& list = region.neighbours;
    std::sort(list.begin(), list.end());
    list.erase(std::unique(list.begin(), list.end()), list.end());
  }
  return regions;
}

// Merges the most alike neighbours until one region is left, appending each union to `regions`.
void merge_all(std::vector<Region>& regions, const Weights& weights, float pixels) {
  const int32_t count = regions.size(), total = 2 * count - 1;
  regions.reserve(total);
  std::vector<bool> merged(total);
  std::vector<int32_t> last_linked(total, -1);
  std::priority_queue<std::tuple<float, int32_t, int32_t>> pairs;
  for (int32_t a = 0; a < count; ++a) {
    for (int32_t b : regions[a].neighbours) {
      if (a < b) pairs.emplace(similarity(regions[a], regions[b], weights, pixels), a, b);
    }
  }
  while (int32_t(regions.size()) < total) {  // a grid of pixels is connected, so a pair is always left
    const auto [value, a, b] = pairs.top();
    pairs.pop();
    if (merged[a] || merged[b]) continue;
    merged[a] = merged[b] = true;
    const int32_t index = regions.size();
    Region& both = regions.emplace_back();
    both.box = regions[a].box | regions[b].box;
    both.size = regions[a].size + regions[b].size;
    const float share = regions[a].size / both.size;
    for (int i = 0; i < kLength; ++i) {
      both.histograms[i] = share * regions[a].histograms[i] + (1 - share) * regions[b].histograms[i];
    }
    for (int32_t part : {a, b}) {
      for (int32_t other : regions[part].neighbours) {
        if (merged[other] || last_linked[other] == index) continue;
        last_linked[other] = index;
        both.neighbours.push_back(other);
        regions[other].neighbours.push_back(index);
        pairs.emplace(similarity(both, regions[other], weights, pixels), other, index);
      }
    }
  }
}

}  // namespace

// Every label in 0..count-1 occurs. For each strategy, `boxes` gets the segments and then their unions in order.
extern "C" void group_segments(int32_t height, int32_t width, const int32_t* labels, int32_t count,
                               const uint8_t* colors, const uint8_t* textures, int32_t strategy_count,
                               const Weights* strategies, Extent* boxes) {
  const std::vector<Region> segments = describe(height, width, labels, count, colors, textures);
  for (int32_t strategy = 0; strategy < strategy_count; ++strategy) {
    std::vector<Region> regions = segments;
    merge_all(regions, strategies[strategy], float(height) * width);
    for (const Region& region : regions) *boxes++ = region.box;
  }
}
