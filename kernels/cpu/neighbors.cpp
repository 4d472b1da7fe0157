// Each pass does one kind of random access, so that it can ask for memory far ahead of its use.
#include "neighbors.h"

#include <numeric>

#include "augment.h"

namespace fastbatch {
namespace {

constexpr i64 kAhead = 32;
constexpr i64 kEdgeBytes = 64;  // an edge takes about as long as copying these

// Writes `count` distinct numbers below `degree`. It finds `taken` empty, and leaves it so.
FASTBATCH_INLINE void floyd(Key key, i64 degree, i64 count, std::uint64_t* taken, i64* picks) {
  for (i64 j = 0; j < count; ++j) {
    const i64 last = degree - count + j, drawn = key.below(u32(j), last + 1);
    const i64 pick = picks[j] = taken[drawn >> 6] >> (drawn & 63) & 1 ? last : drawn;
    taken[pick >> 6] |= std::uint64_t(1) << (pick & 63);
  }
  for (i64 j = 0; j < count; ++j) taken[picks[j] >> 6] = 0;
}

template <class T>
void gather(Indices from, const i64* places, i64 begin, i64 end, T* out) {
  for (i64 e = begin; e < end; ++e) {
    FASTBATCH_PREFETCH(from.address(places[std::min(e + kAhead, end - 1)]));
    out[e] = T(from[places[e]]);
  }
}

// Turns nodes of the graph into places in `ids`, to which it adds the new ones. Returns its size.
i64 renumber(u32* row, i64 edges, u32* seen, u32 base, u32* ids, i64 count) {
  for (i64 e = 0; e < edges; ++e) {
    FASTBATCH_PREFETCH(seen + row[std::min(e + kAhead, edges - 1)]);
    // With no branch, since it would be wrong about every other time.
    const u32 node = row[e], mark = seen[node], is_new = mark < base;
    const u32 place = mark - base + ((u32(count) - mark + base) & -is_new);
    seen[node] = base + place;
    row[e] = place;
    ids[count] = node;
    count += is_new;
  }
  return count;
}

}  // namespace

bool to_csc(Indices row, Indices col, const Csc& csc, i64 edges, i64 targets) {
  // Each node's entry is its degree, then where its next edge goes, and so at last its end.
  const Indices next{csc.colptr.address(1), csc.colptr.bytes, 1};
  const auto ahead = [&](i64 e) { return col[std::min(e, edges - 1)]; };
  bool sorted = true;
  for (i64 e = 0, before = 0; e < edges; ++e) {
    FASTBATCH_PREFETCH(next.address(ahead(e + kAhead)));
    const i64 target = col[e];
    next.set(target, next[target] + 1);
    sorted &= before <= target;
    before = target;
  }
  for (i64 node = 0, start = 0; node < targets; ++node) {
    const i64 degree = next[node];
    next.set(node, start);
    start += degree;
  }
  for (i64 e = 0; e < edges; ++e) {
    FASTBATCH_PREFETCH(next.address(ahead(e + 2 * kAhead)));
    const i64 later = next[ahead(e + kAhead)], target = col[e], place = next[target];
    FASTBATCH_PREFETCH(csc.row.address(later));
    FASTBATCH_PREFETCH(csc.perm.address(later));
    next.set(target, place + 1);
    csc.row.set(place, row[e]);
    if (!sorted) csc.perm.set(place, e);
  }
  return sorted;
}

NeighborSampler::NeighborSampler(const std::vector<i64>& num_nodes,
                                 std::vector<EdgeType> edge_types, i64 hops, bool replace)
    : types_(std::move(edge_types)),
      hops_(hops),
      replace_(replace),
      nodes_(num_nodes.size()),
      edges_(types_.size()) {
  for (std::size_t t = 0; t < nodes_.size(); ++t) nodes_[t].seen.resize(num_nodes[t]);
}

void NeighborSampler::begin(Nodes& nodes, const i64* seeds, i64 count) {
  // A higher base forgets the last batch, with no pass over the graph.
  if (nodes.base + nodes.count > 1 << 30) {
    std::fill(nodes.seen.begin(), nodes.seen.end(), 0);
    nodes.base = 1, nodes.count = 0;
  }
  nodes.base += nodes.count;
  nodes.count = 0;
  std::copy_n(seeds, count, nodes.ids.reserve(count));
  for (i64 i = count; i--;) nodes.seen[seeds[i]] = nodes.base + i;
  nodes.count = count;
}

i64 NeighborSampler::expand(i64 type, i64 hop, i64 first, i64 count, i64 key, i64 threads) {
  const EdgeType& own = types_[type];
  const i64 fanout = own.fanouts[hop];
  const bool replace = replace_ && fanout >= 0;
  if (!count || !fanout) return 0;
  const u32* const ids = nodes_[own.target].ids.data() + first;
  i64 *const starts = starts_.reserve(count), *const degrees = degrees_.reserve(count);
  i64 *const offsets = offsets_.reserve(count + 1), total = 0;
  const Indices colptr = own.csc.colptr;
  for (i64 i = 0; i < count; ++i) {
    FASTBATCH_PREFETCH(colptr.address(ids[std::min(i + kAhead, count - 1)]));
    const i64 start = colptr[ids[i]], degree = colptr[i64(ids[i]) + 1] - start;
    starts[i] = start, degrees[i] = degree, offsets[i] = total;
    total += fanout < 0 ? degree : replace ? fanout * (degree > 0) : std::min(degree, fanout);
  }
  offsets[count] = total;

  Edges& edges = edges_[type];
  const i64 done = edges.count;
  u32* const row = edges.row.reserve(done + total, done) + done;
  u32* const col = edges.col.reserve(done + total, done) + done;
  i64* const places = edges.places.reserve(done + total, done) + done;
  taken_.resize(threads);
  for (auto& bits : taken_) bits.resize(std::max<i64>(bits.size(), own.max_degree / 64 + 1));
  const Draws draws{key, 0, 1, nullptr, 0};
  in_parallel(total * kEdgeBytes, threads, [&](i64 part, i64 parts) {
    const auto bound = [&](i64 k) {
      return std::lower_bound(offsets, offsets + count, total * k / parts) - offsets;
    };
    const i64 begin = bound(part), end = bound(part + 1);
    std::uint64_t* const taken = taken_[part].data();
    for (i64 i = begin; i < end; ++i) {
      const i64 size = offsets[i + 1] - offsets[i], degree = degrees[i], start = starts[i];
      i64* const picks = places + offsets[i];
      std::fill_n(col + offsets[i], size, u32(first + i));
      if (!replace && size == degree) {
        std::iota(picks, picks + size, start);
        continue;
      }
      const Key own_key = draws[hop ? ids[i] : i];
      if (!replace) floyd(own_key, degree, size, taken, picks);
      for (i64 j = 0; j < size; ++j) {
        picks[j] = start + (replace ? own_key.below(u32(j), degree) : picks[j]);
      }
    }
    gather(own.csc.row, places, offsets[begin], offsets[end], row);
  });
  edges.count += total;

  Nodes& nodes = nodes_[own.source];
  const i64 most = nodes.count + std::min<i64>(total, nodes.seen.size()) + 1;
  u32* const found = nodes.ids.reserve(most, nodes.count);
  nodes.count = renumber(row, total, nodes.seen.data(), nodes.base, found, nodes.count);
  return total;
}

std::pair<NeighborSampler::Counts, NeighborSampler::Counts> NeighborSampler::sample(
    const Seeds& seeds, const std::vector<i64>& keys, i64 threads) {
  Counts nodes(nodes_.size()), edges(edges_.size());
  for (std::size_t t = 0; t < nodes_.size(); ++t) {
    begin(nodes_[t], seeds[t].first, seeds[t].second);
    nodes[t].push_back(seeds[t].second);
  }
  for (Edges& each : edges_) each.count = 0;
  std::vector<i64> known(nodes_.size());
  for (i64 hop = 0; hop < hops_; ++hop) {
    for (std::size_t t = 0; t < nodes_.size(); ++t) known[t] = nodes_[t].count;
    for (std::size_t r = 0; r < types_.size(); ++r) {
      const i64 target = types_[r].target, count = nodes[target][hop];
      const i64 key = keys[hop * types_.size() + r];
      edges[r].push_back(expand(r, hop, known[target] - count, count, key, threads));
    }
    for (std::size_t t = 0; t < nodes_.size(); ++t) nodes[t].push_back(nodes_[t].count - known[t]);
  }
  return {nodes, edges};
}

void NeighborSampler::write_nodes(i64 type, i64* n_id) const {
  std::copy_n(nodes_[type].ids.data(), nodes_[type].count, n_id);
}

void NeighborSampler::write_edges(i64 type, i64* edge_index, i64* e_id, i64 threads) const {
  const Edges& edges = edges_[type];
  const Indices perm = types_[type].csc.perm;
  in_parallel(edges.count * kEdgeBytes, threads, [&](i64 part, i64 parts) {
    const i64 begin = edges.count * part / parts, end = edges.count * (part + 1) / parts;
    std::copy(edges.row.data() + begin, edges.row.data() + end, edge_index + begin);
    std::copy(edges.col.data() + begin, edges.col.data() + end, edge_index + edges.count + begin);
    if (perm.data) return gather(perm, edges.places.data(), begin, end, e_id);
    std::copy(edges.places.data() + begin, edges.places.data() + end, e_id + begin);
  });
}

}  // namespace fastbatch
