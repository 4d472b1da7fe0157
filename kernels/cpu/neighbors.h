// Neighbour sampling. kernels/neighbors.py defines it, and kernels/csc.py its graph.
#pragma once

#include <algorithm>

#include "kernels.h"

namespace fastbatch {

// A vector of uint8, int16, int32 or int64. The loops over one wait for memory, and so have time
// for a branch that always goes the same way.
struct Indices {
  char* data;  // may be null
  i64 bytes, stride;

  FASTBATCH_INLINE char* address(i64 i) const { return data + i * stride * bytes; }

  FASTBATCH_INLINE i64 operator[](i64 i) const {
    if (bytes == 4) return reinterpret_cast<std::int32_t*>(data)[i * stride];
    if (bytes == 8) return reinterpret_cast<i64*>(data)[i * stride];
    if (bytes == 2) return reinterpret_cast<std::int16_t*>(data)[i * stride];
    return reinterpret_cast<std::uint8_t*>(data)[i * stride];
  }

  FASTBATCH_INLINE void set(i64 i, i64 value) const {
    if (bytes == 4) return void(reinterpret_cast<std::int32_t*>(data)[i * stride] = value);
    if (bytes == 8) return void(reinterpret_cast<i64*>(data)[i * stride] = value);
    if (bytes == 2) return void(reinterpret_cast<std::int16_t*>(data)[i * stride] = value);
    reinterpret_cast<std::uint8_t*>(data)[i * stride] = value;
  }
};

struct Csc {
  Indices colptr, row, perm;
};

// Fills `csc`, whose `colptr` is zeros. If the edges are sorted, it says so and leaves `perm`
// alone.
bool to_csc(Indices row, Indices col, const Csc& csc, i64 edges, i64 targets);

struct EdgeType {
  i64 source, target;
  Csc csc;
  i64 max_degree;
  std::vector<i64> fanouts;
};

// Grows and never shrinks, so that a batch faults no pages in.
template <class T>
class Buffer {
 public:
  // Keeps the first `kept` values.
  T* reserve(i64 size, i64 kept = 0) {
    if (size > capacity_) {
      std::unique_ptr<T[]> larger(new T[size + size / 4]);
      std::copy_n(data_.get(), kept, larger.get());
      data_ = std::move(larger);
      capacity_ = size + size / 4;
    }
    return data_.get();
  }
  T* data() const { return data_.get(); }

 private:
  std::unique_ptr<T[]> data_;
  i64 capacity_ = 0;
};

// Samples one batch at a time, and holds it until the caller has made tensors of its size.
class NeighborSampler {
 public:
  using Counts = std::vector<std::vector<i64>>;
  using Seeds = std::vector<std::pair<const i64*, i64>>;

  NeighborSampler(const std::vector<i64>& num_nodes, std::vector<EdgeType> edge_types, i64 hops,
                  bool replace);

  // `keys` has one for each hop and edge type. Returns the `Counts` of kernels/neighbors.py.
  std::pair<Counts, Counts> sample(const Seeds& seeds, const std::vector<i64>& keys, i64 threads);
  void write_nodes(i64 type, i64* n_id) const;
  void write_edges(i64 type, i64* edge_index, i64* e_id, i64 threads) const;

 private:
  struct Nodes {
    std::vector<u32> seen;  // for each node of the graph: `base` plus its place, or less if none
    u32 base = 1;
    Buffer<u32> ids;
    i64 count = 0;
  };
  struct Edges {
    Buffer<u32> row, col;
    Buffer<i64> places;  // in the CSC
    i64 count = 0;
  };

  void begin(Nodes& nodes, const i64* seeds, i64 count);
  i64 expand(i64 type, i64 hop, i64 first, i64 count, i64 key, i64 threads);

  std::vector<EdgeType> types_;
  i64 hops_;
  bool replace_;
  std::vector<Nodes> nodes_;
  std::vector<Edges> edges_;
  // Of the nodes that are being expanded: their edges in the CSC, and where their samples go.
  Buffer<i64> starts_, degrees_, offsets_;
  std::vector<std::vector<std::uint64_t>> taken_;  // for each thread, a bit for each edge of a node
};

}  // namespace fastbatch
