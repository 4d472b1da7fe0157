// The Python module. Only kernels/cpu/__init__.py calls it, and vouches for every address.
#include <nanobind/nanobind.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <cstring>
#include <optional>
#include <tuple>

#if defined(__linux__)
#include <sys/mman.h>
#endif

#include "kernels.h"

namespace nb = nanobind;
using namespace fastbatch;

namespace {

using Address = std::uintptr_t;
using ColumnFields = std::tuple<int, i64, i64, i64, i64, int, std::vector<i64>>;

// Taking the GIL back from a busy thread costs milliseconds, so short work keeps it.
constexpr i64 kLongBytes = 1 << 20;

template <class T>
T* at(Address address) {
  return reinterpret_cast<T*>(address);
}

template <class Work>
void run(i64 bytes, Work work) {
  std::optional<nb::gil_scoped_release> release;
  if (bytes >= kLongBytes) release.emplace();
  work();
}

template <class Item>
nb::list list_of(i64 size, Item item) {
  auto list = nb::steal<nb::list>(PyList_New(size));
  if (!list.is_valid()) throw nb::python_error();
  for (i64 i = 0; i < size; ++i) PyList_SetItem(list.ptr(), i, nb::int_(item(i)).release().ptr());
  return list;
}

class Columns {
 public:
  explicit Columns(const std::vector<ColumnFields>& fields) {
    for (const auto& [kind, level, outer, row_bytes, stride_bytes, number, shifts] : fields) {
      columns_.push_back(
          {Kind(kind), level, outer, row_bytes, stride_bytes, Number(number), shifts});
    }
  }

  // `addresses` has every column's source, then every column's output.
  void collate(const Plan& plan, const std::vector<Address>& addresses) const {
    const std::size_t size = columns_.size();
    if (addresses.size() != 2 * size) throw nb::value_error("Expected two addresses a column.");
    i64 bytes = 0;
    for (const Column& c : columns_) bytes += plan.total(c.level) * c.outer * c.row_bytes;
    run(bytes, [&] {
      for (std::size_t i = 0; i < size; ++i) {
        fastbatch::collate(plan, columns_[i], at<char>(addresses[i]),
                           at<char>(addresses[size + i]));
      }
    });
  }

 private:
  std::vector<Column> columns_;
};

}  // namespace

NB_MODULE(_fastbatch_cpu, m) {
  // A plan lives as long as its batch, which a program may hold until it exits.
  nb::set_leak_warnings(false);

  m.def("sample", [](i64 n, u32 low_bits, u32 radix, std::array<u32, 8> keys, i64 start, i64 count,
                     Address out) {
    run(count * 8, [&] { sample({n, low_bits, radix, keys}, start, count, at<i64>(out)); });
  });

  m.def("extremes", [](int number, Address data, i64 outer, i64 width, Address offsets, i64 count,
                       Address lows, Address highs) {
    run(outer * width * at<i64>(offsets)[count], [&] {
      extremes(Number(number), at<void>(data), outer, width, at<i64>(offsets), count, at<i64>(lows),
               at<i64>(highs));
    });
  });

  m.def("prefer_huge_pages", []([[maybe_unused]] Address start, [[maybe_unused]] i64 bytes) {
#if defined(MADV_HUGEPAGE)
    constexpr Address kHugePage = 1 << 21;
    const Address first = (start + kHugePage - 1) / kHugePage * kHugePage;
    const Address end = (start + bytes) / kHugePage * kHugePage;
    if (first < end) madvise(at<void>(first), end - first, MADV_HUGEPAGE);
#endif
  });

  nb::class_<Plan>(m, "Plan")
      .def("__init__",
           [](Plan* self, Address indices, i64 count, i64 size, Address selection, Address offsets,
              i64 levels) {
             new (self)
                 Plan(at<i64>(indices), count, size, at<i64>(selection), at<i64>(offsets), levels);
           })
      .def_prop_ro("words", &Plan::words)
      .def_prop_ro("totals",
                   [](const Plan& p) {
                     return list_of(p.levels() + 1,
                                    [&](i64 i) { return p.total(i < p.levels() ? i : -1); });
                   })
      .def("samples",
           [](const Plan& p) { return list_of(p.count(), [&](i64 i) { return p.samples()[i]; }); })
      .def("counts",
           [](const Plan& p, i64 level) {
             if (level < 0 || level >= p.levels()) throw nb::index_error("No such level.");
             const i64* starts = p.starts(level);
             return list_of(p.count(), [&](i64 i) { return starts[i + 1] - starts[i]; });
           })
      .def("write", [](const Plan& p, Address out) {
        std::memcpy(at<i64>(out), p.data(), p.words() * sizeof(i64));
      });

  nb::class_<Columns>(m, "Columns")
      .def(nb::init<const std::vector<ColumnFields>&>())
      .def("collate", &Columns::collate);
}
