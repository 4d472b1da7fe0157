// The Python module, and the CPU kernels in it.
#include "bindings.h"

#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>

#include <cstring>
#include <optional>

#include "augment.h"

#if defined(__linux__)
#include <sys/mman.h>
#endif

using namespace fastbatch;

namespace {

using OrderFields = std::tuple<i64, u32, u32, std::array<u32, 8>, i64, Address, i64>;
using ConversionFields = std::tuple<int, Address, i64>;  // the type or -1; the moments' bytes
using StepFields = std::tuple<int, u32, std::vector<i64>, int, Step::Pair, Step::Pair, Step::Pair,
                              int, Step::Pair, Step::Pair, bool>;
using AugmentFields =
    std::tuple<std::vector<StepFields>, Address, Address, i64, std::array<i64, 3>,
               std::array<i64, 3>, i64, i64, i64, i64, bool, std::vector<std::array<float, 4>>>;
using DrawsFields = std::tuple<i64, i64, i64, Address, i64>;
using ColumnFields =
    std::tuple<int, i64, i64, i64, i64, i64, int, i64, std::vector<i64>, std::vector<Spread>, i64,
               ConversionFields, std::pair<Address, i64>, std::optional<AugmentFields>,
               std::tuple<i64, bool, i64>, i64, bool, bool, bool>;

// Taking the GIL back from a busy thread costs milliseconds, so short work keeps it.
constexpr i64 kLongBytes = 1 << 20;
// So large a batch comes fresh from the system, and faulting its pages in costs more than filling
// them.
constexpr i64 kFreshBytes = 1 << 24;

template <class Work>
void run(i64 bytes, Work work) {
  std::optional<nb::gil_scoped_release> release;
  if (bytes >= kLongBytes) release.emplace();
  work();
}

#if defined(__linux__)
// Of the huge pages that lie wholly within these bytes.
void advise(Address start, i64 bytes, int advice) {
  constexpr Address kHugePage = 1 << 21;
  const Address first = (start + kHugePage - 1) / kHugePage * kHugePage;
  const Address end = (start + bytes) / kHugePage * kHugePage;
  if (first < end) madvise(at<void>(first), end - first, advice);
}
#endif

void prefer_huge_pages([[maybe_unused]] Address start, [[maybe_unused]] i64 bytes) {
#if defined(MADV_HUGEPAGE)
  advise(start, bytes, MADV_HUGEPAGE);
#endif
}

template <class Item>
nb::list list_of(i64 size, Item item) {
  auto list = nb::steal<nb::list>(PyList_New(size));
  if (!list.is_valid()) throw nb::python_error();
  for (i64 i = 0; i < size; ++i) NB_LIST_SET_ITEM(list.ptr(), i, nb::int_(item(i)).release().ptr());
  return list;
}

// The plan of a list of plain ints, which is what torch's samplers give; else None.
nb::object plan_of_list(const Planner& planner, const nb::list& list) {
  std::vector<i64> indices(list.size());
  for (std::size_t i = 0; i < indices.size(); ++i) {
    PyObject* item = NB_LIST_GET_ITEM(list.ptr(), i);
    int overflow = 1;
    if (PyLong_CheckExact(item)) indices[i] = PyLong_AsLongLongAndOverflow(item, &overflow);
    if (overflow) return nb::none();
  }
  return nb::cast(planner(indices.data(), indices.size()));
}

// The samples' items of a sequence. Counting a reference to each is a cache miss, so all are
// fetched first.
nb::list take(const Plan& plan, nb::handle values) {
  const i64 *samples = plan.samples(), count = plan.real();
  const i64 size = PyList_CheckExact(values.ptr()) ? NB_LIST_GET_SIZE(values.ptr()) : 0;
  auto items = nb::steal<nb::list>(PyList_New(count));
  if (!items.is_valid()) throw nb::python_error();
  const bool listed = std::all_of(samples, samples + count, [&](i64 i) { return i < size; });
  for (i64 i = 0; listed && i < count; ++i) {
    FASTBATCH_PREFETCH(NB_LIST_GET_ITEM(values.ptr(), samples[i]));
  }
  for (i64 i = 0; i < count; ++i) {
    PyObject* item = listed ? Py_NewRef(NB_LIST_GET_ITEM(values.ptr(), samples[i]))
                            : PySequence_GetItem(values.ptr(), samples[i]);
    if (!item) throw nb::python_error();
    NB_LIST_SET_ITEM(items.ptr(), i, item);
  }
  return items;
}

Order order_of(const OrderFields& fields) {
  const auto& [n, low_bits, radix, keys, step, tickets, holders] = fields;
  return {n, low_bits, radix, keys, step, at<i64>(tickets), holders};
}

// Its tables stay where they are, so Python keeps them alive.
std::shared_ptr<const Augment> augment_of(const AugmentFields& fields) {
  const auto& [each, values, choices, source, shape, strides, data_bytes, value_bytes, entries,
               lookups, channels_last, formulas] = fields;
  std::vector<Step> steps;
  for (const auto& [op, word, gates, axis, size, corner, corners, padding, own_values, own_choices,
                    by_source] : each) {
    steps.push_back({Op(op), word, gates, axis, size, corner, corners, Padding(padding), own_values,
                     own_choices, by_source});
  }
  return std::make_shared<Augment>(Augment{steps, at<char>(values), at<std::int32_t>(choices),
                                           source, shape, strides, data_bytes, value_bytes, entries,
                                           lookups, channels_last, formulas});
}

Column column_of(const ColumnFields& fields) {
  const auto& [kind, level, outer, row, stride, out_row, number, width, shifts, spread, capacity,
               conversion, filler, augment, padding, side, closed, one_hot, repeats] = fields;
  const auto [bits, left, multiple] = padding;
  const auto [to, moments, bytes] = conversion;
  Column column{Kind(kind),
                level,
                outer,
                row,
                stride,
                out_row,
                Number(to < 0 ? number : to),
                width,
                shifts,
                spread,
                capacity,
                nullptr,
                std::vector<double>((bytes + 7) / 8),
                std::vector<char>(at<char>(filler.first), at<char>(filler.first) + filler.second),
                augment ? augment_of(*augment) : nullptr,
                {bits, left, multiple},
                side,
                closed,
                repeats,
                nullptr};
  if (to >= 0) {
    column.convert = (one_hot ? one_hot_mover : converter)(Number(number), Number(to));
    column.widen = one_hot || bytes ? nullptr : widener(Number(number), Number(to));
    if (!column.convert || (!shifts.empty() && !column.widen)) {
      throw std::invalid_argument("No such conversion.");
    }
  }
  if (bytes) std::memcpy(column.moments.data(), at<void>(moments), bytes);
  return column;
}

// Allocates and collates a table's batches.
class Columns {
 public:
  Columns(const std::vector<ColumnFields>& fields, std::vector<nb::object> sources,
          Storages storages, Outputs outputs, Planner planner, nb::object threads)
      : sources_(std::move(sources)),
        storages_(std::move(storages)),
        outputs_(std::move(outputs)),
        planner_(std::move(planner)),
        threads_(std::move(threads)) {
    for (const ColumnFields& each : fields) columns_.push_back(column_of(each));
  }

  // `out` is a list of tensors of the right shapes, or None.
  nb::list collate(const Plan& plan, nb::handle out,
                   const std::optional<DrawsFields>& fields) const {
    const auto [key, start, step, offsets, stride] = fields.value_or(DrawsFields{0, 0, 1, 0, 0});
    const Draws draws{key, start, step, at<i64>(offsets), stride};
    const auto total = [&](i64 extent) {
      return extent < plan.levels() ? plan.total(extent) : plan.longest(extent - plan.levels());
    };
    storages_.check();
    nb::list tensors = out.is_none() ? outputs_.allocate(total) : nb::cast<nb::list>(out);
    std::vector<Task> tasks(columns_.size());
    for (std::size_t i = 0; i < columns_.size(); ++i) {
      const Column& column = columns_[i];
      const i64 rows = column.level < 0 ? plan.real() : plan.total(column.level);
      const bool reads = column.kind == Kind::kCopy || column.kind == Kind::kStack ||
                         column.kind == Kind::kScatter;
      tasks[i] = {&column, nullptr, at<char>(address_of(tensors[i])), &draws};
      if (reads && rows && column.outer && column.row_bytes) {
        tasks[i].source = at<char>(address_of(sources_[i]));
      }
    }
    const i64 bytes = bytes_before(plan, tasks, plan.real());
    for (std::size_t i = 0; bytes >= kFreshBytes && out.is_none() && i < tasks.size(); ++i) {
      prefer_huge_pages(Address(tasks[i].out), nb::cast<i64>(tensors[i].attr("nbytes")));
    }
    const i64 threads = bytes < kParallelBytes ? 1 : std::max<i64>(nb::cast<i64>(threads_()), 1);
    run(bytes, [&] {
      collate_all(plan, tasks, bytes, threads);
      for (const Task& task : tasks) {
        if (task.column->repeats) repeat(plan, task);
      }
    });
    return tensors;
  }

  // Plans and collates int64 indices. Returns the tensors and the plan, or None if it is unwanted.
  nb::tuple collate_at(Address indices, i64 count, bool wants_plan) const {
    Plan plan = planner_(at<i64>(indices), count);
    const nb::list tensors = collate(plan, nb::none(), std::nullopt);
    return nb::make_tuple(tensors, wants_plan ? nb::cast(std::move(plan)) : nb::none());
  }

 private:
  std::vector<Column> columns_;
  std::vector<nb::object> sources_;
  Storages storages_;
  Outputs outputs_;
  Planner planner_;
  nb::object threads_;
};

}  // namespace

NB_MODULE(_fastbatch_cpu, m) {
  // A plan lives as long as its batch, which a program may hold until it exits.
  nb::set_leak_warnings(false);

  m.def("sample", [](const OrderFields& order, i64 start, i64 count, Address out) {
    run(count * 8, [&] { sample(order_of(order), start, count, at<i64>(out)); });
  });

  m.def("keys", &keys_of);

  m.def("streams", [](i64 key, i64 start, i64 step, const std::vector<i64>& offsets, u32 word) {
    const Draws draws{key, start, step, offsets.data(), 1};
    std::vector<std::uint64_t> made;
    for (std::size_t i = 0; i < offsets.size(); ++i) {
      const Key own = draws[i64(i)].stream(word);
      made.push_back(std::uint64_t(own.high) << 32 | own.low);
    }
    return made;
  });

  m.def("fill", [](const OrderFields& order, i64 start, i64 end, i64 batch_size, Address costs,
                   const std::vector<i64>& budgets, i64 padded) {
    std::vector<i64> bounds;
    run((end - start) * 8, [&] {
      bounds = fill(order_of(order), start, end, batch_size, at<i64>(costs), budgets, padded);
    });
    return bounds;
  });

  m.def("extremes", [](int number, Address data, i64 outer, i64 width, Address offsets, i64 count,
                       Address lows, Address highs) {
    run(outer * width * at<i64>(offsets)[count], [&] {
      extremes(Number(number), at<void>(data), outer, width, at<i64>(offsets), count, at<i64>(lows),
               at<i64>(highs));
    });
  });

  m.def("narrow", [](int from, int to, i64 one_hot, Address values, i64 count, Address out) {
    bool holds;
    run(count * 4, [&] {
      holds = narrow(Number(from), Number(to), one_hot, at<void>(values), count, at<void>(out));
    });
    return holds;
  });

  m.def("release", []([[maybe_unused]] Address start, [[maybe_unused]] i64 bytes) {
#if defined(__linux__)
    advise(start, bytes, MADV_DONTNEED);
#endif
  });

  m.def("prefer_huge_pages", &prefer_huge_pages);
  m.def("catch_bus_errors", &catch_bus_errors);

  nb::class_<Plan>(m, "Plan")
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
      .def("counts",
           [](const Plan& p, i64 level) {
             if (level < 0 || level >= p.levels()) throw nb::index_error("No such level.");
             const i64* starts = p.starts(level);
             return list_of(p.count(), [&](i64 i) { return starts[i + 1] - starts[i]; });
           })
      .def("write", [](const Plan& p, Address out) { p.write(at<i64>(out)); });

  nb::class_<Planner>(m, "Planner")
      .def(nb::init<i64, nb::object, nb::object, i64, i64>(), nb::arg(), nb::arg().none(),
           nb::arg(), nb::arg(), nb::arg())
      .def("at",
           [](const Planner& p, Address indices, i64 count) { return p(at<i64>(indices), count); })
      .def("of_list", &plan_of_list);

  nb::class_<Storages>(m, "Storages")
      .def(nb::init<decltype(Storages::each)>())
      .def("check", &Storages::check);

  nb::class_<Outputs>(m, "Outputs").def(nb::init<nb::object, decltype(Outputs::each)>());

  nb::class_<Columns>(m, "Columns")
      .def(nb::init<const std::vector<ColumnFields>&, std::vector<nb::object>, Storages, Outputs,
                    Planner, nb::object>())
      .def("collate", &Columns::collate, nb::arg(), nb::arg().none(), nb::arg().none())
      .def("collate_at", &Columns::collate_at);

  bind_images(m);
  bind_launch(m);
  bind_neighbors(m);
  bind_watch(m);
}
