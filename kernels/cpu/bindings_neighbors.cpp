// The module's neighbour sampling. See neighbors.py beside it.
#include "bindings.h"
#include "neighbors.h"

namespace fastbatch {
namespace {

using IndicesFields = std::tuple<Address, i64, i64>;
using EdgeTypeFields =
    std::tuple<i64, i64, IndicesFields, IndicesFields, IndicesFields, i64, std::vector<i64>>;

Indices of(const IndicesFields& fields) {
  const auto [address, bytes, stride] = fields;
  return {at<char>(address), bytes, stride};
}

void construct(NeighborSampler* self, const std::vector<i64>& num_nodes,
               const std::vector<EdgeTypeFields>& fields, i64 hops, bool replace) {
  std::vector<EdgeType> types;
  for (const auto& [source, target, colptr, row, perm, max_degree, fanouts] : fields) {
    types.push_back({source, target, {of(colptr), of(row), of(perm)}, max_degree, fanouts});
  }
  new (self) NeighborSampler(num_nodes, std::move(types), hops, replace);
}

auto sample_at(NeighborSampler& self, const std::vector<std::pair<Address, i64>>& given,
               const std::vector<i64>& keys, i64 threads) {
  NeighborSampler::Seeds seeds;
  for (const auto& [address, count] : given) seeds.emplace_back(at<i64>(address), count);
  return self.sample(seeds, keys, threads);
}

void write_at(const NeighborSampler& self, const std::vector<Address>& n_ids,
              const std::vector<Address>& edge_indices, const std::vector<Address>& e_ids,
              i64 threads) {
  for (std::size_t t = 0; t < n_ids.size(); ++t) self.write_nodes(t, at<i64>(n_ids[t]));
  for (std::size_t r = 0; r < e_ids.size(); ++r) {
    self.write_edges(r, at<i64>(edge_indices[r]), at<i64>(e_ids[r]), threads);
  }
}

bool to_csc_at(IndicesFields row, IndicesFields col, IndicesFields colptr, IndicesFields sources,
               IndicesFields perm, i64 edges, i64 targets) {
  return to_csc(of(row), of(col), {of(colptr), of(sources), of(perm)}, edges, targets);
}

}  // namespace

void bind_neighbors(nb::module_& m) {
  using Released = nb::call_guard<nb::gil_scoped_release>;
  m.def("to_csc", &to_csc_at, Released());
  nb::class_<NeighborSampler>(m, "NeighborSampler")
      .def("__init__", &construct)
      .def("sample", &sample_at, Released())
      .def("write", &write_at, Released());
}

}  // namespace fastbatch
