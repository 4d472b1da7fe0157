// The Python module. Only kernels/cpu/__init__.py calls it, and vouches for every address.
#include <nanobind/nanobind.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <cstring>
#include <optional>
#include <stdexcept>
#include <tuple>
#include <utility>

#if defined(__linux__)
#include <sys/mman.h>
#endif

#include "kernels.h"

namespace nb = nanobind;
using namespace fastbatch;

void bind_watch(nb::module_& m);

namespace {

using Address = std::uintptr_t;
using OrderFields = std::tuple<i64, u32, u32, std::array<u32, 8>, i64, Address, i64>;
using ConversionFields = std::tuple<int, Address, i64>;  // the type or -1; the moments' bytes
using ColumnFields =
    std::tuple<int, i64, i64, i64, i64, i64, int, std::vector<i64>, i64, ConversionFields>;

constexpr i64 kFixed = -2;  // FIXED of kernels/table.py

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
  for (i64 i = 0; i < size; ++i) PyList_SET_ITEM(list.ptr(), i, nb::int_(item(i)).release().ptr());
  return list;
}

// The plan of a list of plain ints, which is what torch's samplers give; else None.
nb::object plan_of_list(const nb::list& list, i64 size, Address selection, Address offsets,
                        i64 levels) {
  std::vector<i64> indices(list.size());
  for (std::size_t i = 0; i < indices.size(); ++i) {
    PyObject* item = PyList_GET_ITEM(list.ptr(), i);
    int overflow = 1;
    if (PyLong_CheckExact(item)) indices[i] = PyLong_AsLongLongAndOverflow(item, &overflow);
    if (overflow) return nb::none();
  }
  const Offsets table{size, at<i64>(selection), at<i64>(offsets), levels};
  return nb::cast(Plan(indices.data(), indices.size(), table, 0));
}

// The samples' items of a sequence. Counting a reference to each is a cache miss, so all are
// fetched first.
nb::list take(const Plan& plan, nb::handle values) {
  const i64 *samples = plan.samples(), count = plan.real();
  const i64 size = PyList_CheckExact(values.ptr()) ? PyList_GET_SIZE(values.ptr()) : 0;
  auto items = nb::steal<nb::list>(PyList_New(count));
  if (!items.is_valid()) throw nb::python_error();
  const bool listed = std::all_of(samples, samples + count, [&](i64 i) { return i < size; });
  for (i64 i = 0; listed && i < count; ++i) {
    FASTBATCH_PREFETCH(PyList_GET_ITEM(values.ptr(), samples[i]));
  }
  for (i64 i = 0; i < count; ++i) {
    PyObject* item = listed ? Py_NewRef(PyList_GET_ITEM(values.ptr(), samples[i]))
                            : PySequence_GetItem(values.ptr(), samples[i]);
    if (!item) throw nb::python_error();
    PyList_SET_ITEM(items.ptr(), i, item);
  }
  return items;
}

Order order_of(const OrderFields& fields) {
  const auto& [n, low_bits, radix, keys, step, tickets, holders] = fields;
  return {n, low_bits, radix, keys, step, at<i64>(tickets), holders};
}

Column column_of(const ColumnFields& fields) {
  const auto& [kind, level, outer, row, stride, out_row, number, shifts, capacity, conversion] =
      fields;
  const auto [to, moments, bytes] = conversion;
  Column column{Kind(kind),
                level,
                outer,
                row,
                stride,
                out_row,
                Number(number),
                shifts,
                capacity,
                nullptr,
                std::vector<double>((bytes + 7) / 8)};
  if (to >= 0 && !(column.convert = converter(Number(number), Number(to)))) {
    throw std::invalid_argument("No such conversion.");
  }
  if (bytes) std::memcpy(column.moments.data(), at<void>(moments), bytes);
  return column;
}

Address address_of(nb::handle data_ptr, nb::handle tensor) {
  return nb::cast<Address>(data_ptr(tensor));
}

// Makes a batch's uninitialized tensors. See `allocator` in __init__.py.
class Outputs {
 public:
  using Fields = std::tuple<nb::object, std::vector<std::pair<i64, i64>>>;

  Outputs(nb::object empty, std::vector<Fields> outputs)
      : empty_(std::move(empty)), outputs_(std::move(outputs)) {}

  // Each size is a constant, plus `total(extent)` unless its extent is kFixed.
  template <class Total>
  nb::list allocate(Total total) const {
    nb::list tensors;
    for (const auto& [dtype, shape] : outputs_) {
      const auto sizes = nb::steal(PyTuple_New(shape.size()));
      const auto strides = nb::steal(PyTuple_New(shape.size()));
      i64 stride = 1;
      for (std::size_t d = shape.size(); d-- > 0;) {
        const auto [constant, extent] = shape[d];
        const i64 size = constant + (extent == kFixed ? 0 : total(extent));
        PyTuple_SET_ITEM(sizes.ptr(), d, nb::int_(size).release().ptr());
        PyTuple_SET_ITEM(strides.ptr(), d, nb::int_(stride).release().ptr());
        stride *= std::max<i64>(size, 1);
      }
      tensors.append(empty_(sizes, strides, dtype));
    }
    return tensors;
  }

 private:
  nb::object empty_;
  std::vector<Fields> outputs_;
};

class Columns {
 public:
  // `table` is the size, the selection or None, the offsets and the levels.
  Columns(const std::vector<ColumnFields>& fields, std::vector<nb::object> sources, Outputs outputs,
          std::tuple<i64, nb::object, nb::object, i64> table, nb::object data_ptr,
          nb::object threads)
      : sources_(std::move(sources)),
        outputs_(std::move(outputs)),
        table_(std::move(table)),
        data_ptr_(std::move(data_ptr)),
        threads_(std::move(threads)) {
    for (const ColumnFields& each : fields) columns_.push_back(column_of(each));
  }

  // `out` is a list of tensors of the right shapes, or None.
  nb::list collate(const Plan& plan, nb::handle out) const {
    const auto total = [&](i64 extent) {
      return extent < plan.levels() ? plan.total(extent) : plan.longest(extent - plan.levels());
    };
    nb::list tensors = out.is_none() ? outputs_.allocate(total) : nb::cast<nb::list>(out);
    std::vector<Task> tasks(columns_.size());
    for (std::size_t i = 0; i < columns_.size(); ++i) {
      const Column& column = columns_[i];
      const i64 rows = column.level < 0 ? plan.real() : plan.total(column.level);
      const bool reads = column.kind == Kind::kCopy || column.kind == Kind::kStack;
      tasks[i] = {&column, nullptr, at<char>(address_of(data_ptr_, tensors[i]))};
      if (reads && rows && column.outer && column.row_bytes) {
        tasks[i].source = at<char>(address_of(data_ptr_, sources_[i]));
        if (!tasks[i].source) throw std::runtime_error("A packed tensor's storage was freed.");
      }
    }
    const i64 bytes = bytes_before(plan, tasks, plan.real());
    const i64 threads = bytes < kParallelBytes ? 1 : std::max<i64>(nb::cast<i64>(threads_()), 1);
    run(bytes, [&] { collate_all(plan, tasks, bytes, threads); });
    return tensors;
  }

  // Plans and collates int64 indices. Returns the tensors and the plan, or None if it is unwanted.
  nb::tuple collate_at(Address indices, i64 count, bool wants_plan) const {
    const auto& [size, selection, offsets, levels] = table_;
    const Address chosen = selection.is_none() ? 0 : address_of(data_ptr_, selection);
    const Address ends = levels ? address_of(data_ptr_, offsets) : 0;
    Plan plan(at<i64>(indices), count, {size, at<i64>(chosen), at<i64>(ends), levels}, 0);
    const nb::list tensors = collate(plan, nb::none());
    return nb::make_tuple(tensors, wants_plan ? nb::cast(std::move(plan)) : nb::none());
  }

 private:
  std::vector<Column> columns_;
  std::vector<nb::object> sources_;
  Outputs outputs_;
  std::tuple<i64, nb::object, nb::object, i64> table_;
  nb::object data_ptr_, threads_;
};

}  // namespace

NB_MODULE(_fastbatch_cpu, m) {
  // A plan lives as long as its batch, which a program may hold until it exits.
  nb::set_leak_warnings(false);

  m.def("sample", [](const OrderFields& order, i64 start, i64 count, Address out) {
    run(count * 8, [&] { sample(order_of(order), start, count, at<i64>(out)); });
  });

  m.def("keys", &keys_of);

  m.def("fill", [](const OrderFields& order, i64 start, i64 end, i64 batch_size, Address costs,
                   const std::vector<i64>& budgets) {
    std::vector<i64> bounds;
    run((end - start) * 8,
        [&] { bounds = fill(order_of(order), start, end, batch_size, at<i64>(costs), budgets); });
    return bounds;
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
              i64 levels, i64 slots) {
             const Offsets table{size, at<i64>(selection), at<i64>(offsets), levels};
             new (self) Plan(at<i64>(indices), count, table, slots);
           })
      .def_static("of_list", &plan_of_list)
      .def_prop_ro("words", &Plan::words)
      .def_prop_ro("slots", &Plan::count)
      .def("take", &take)
      .def_prop_ro("totals",
                   [](const Plan& p) {
                     return list_of(p.levels() + 1,
                                    [&](i64 i) { return p.total(i < p.levels() ? i : -1); });
                   })
      .def("samples",
           [](const Plan& p) { return list_of(p.real(), [&](i64 i) { return p.samples()[i]; }); })
      .def_prop_ro(
          "longest",
          [](const Plan& p) { return list_of(p.levels(), [&](i64 i) { return p.longest(i); }); })
      .def("counts",
           [](const Plan& p, i64 level) {
             if (level < 0 || level >= p.levels()) throw nb::index_error("No such level.");
             const i64* starts = p.starts(level);
             return list_of(p.count(), [&](i64 i) { return starts[i + 1] - starts[i]; });
           })
      .def("write", [](const Plan& p, Address out) {
        std::memcpy(at<i64>(out), p.data(), p.words() * sizeof(i64));
      });

  nb::class_<Outputs>(m, "Outputs")
      .def(nb::init<nb::object, std::vector<Outputs::Fields>>())
      .def("allocate", [](const Outputs& outputs, const std::vector<i64>& totals) {
        return outputs.allocate(
            [&](i64 extent) { return extent < 0 ? totals.back() : totals[extent]; });
      });

  nb::class_<Columns>(m, "Columns")
      .def(nb::init<const std::vector<ColumnFields>&, std::vector<nb::object>, Outputs,
                    std::tuple<i64, nb::object, nb::object, i64>, nb::object, nb::object>())
      .def("collate", &Columns::collate, nb::arg(), nb::arg().none())
      .def("collate_at", &Columns::collate_at);

  bind_watch(m);
}
