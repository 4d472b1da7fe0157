// The host's part of a Triton launch: allocating outputs, sizing the grid and packing arguments.
// A small batch costs what this costs. Only kernels/gpu calls it.
#include "bindings.h"

namespace fastbatch {
namespace {

// CUlaunchConfig and cuLaunchKernelEx of cuda.h, so that the module builds with no CUDA.
struct LaunchConfig {
  unsigned grid[3], block[3], shared_bytes;
  void *stream, *attributes;
  unsigned attribute_count;
};
using LaunchKernel = int (*)(const LaunchConfig*, void* function, void** parameters, void** extra);

// A compiled kernel whose arguments are all integers. See `load` in kernels/gpu/launch.py. Of one
// that has 32 bits, the driver reads the low half: CUDA's hosts are little-endian.
struct Kernel {
  nb::object usual;   // (programs, arguments): launches it by Triton's own way
  nb::object stream;  // () -> the current stream, or None if `usual` must be used now
  Address driver, function;
  unsigned threads, shared_bytes;
  std::size_t parameters;  // the arguments, and then null pointers that Triton adds

  void operator()(i64 programs, const std::vector<i64>& arguments) const {
    if (!launched(programs, arguments)) usual(programs, arguments);
  }

  // What the driver refuses goes to Triton, which starts a thread's context or words the error.
  bool launched(i64 programs, const std::vector<i64>& arguments) const {
    const nb::object handle = driver && programs < i64(1) << 31 ? stream() : nb::none();
    if (handle.is_none()) return false;
    void* const current = at<void>(nb::cast<Address>(handle));
    const LaunchConfig config{
        {unsigned(programs), 1, 1}, {threads, 1, 1}, shared_bytes, current, nullptr, 0};
    i64 null = 0;
    std::vector<void*> pointers(parameters, &null);
    for (std::size_t i = 0; i < arguments.size(); ++i) {
      pointers.at(i) = const_cast<i64*>(&arguments[i]);
    }
    int status;
    {
      const nb::gil_scoped_release release;  // the driver blocks while its queue is full
      status = reinterpret_cast<LaunchKernel>(driver)(&config, at<void>(function), pointers.data(),
                                                      nullptr);
    }
    if (PyErr_Occurred()) throw nb::python_error();  // as a simulator reports a fault
    return status == 0;
  }
};

// The collate kernel for some of a table's columns. See `_launch` in kernels/gpu/collator.py.
struct Launch {
  // A column has `outer` runs of tiles, each over `extents[extent] * width + extra` items. If it is
  // stacked, each sample has so many, once the extent is rounded up to its `multiple`, or else 0.
  // If it is square, the extent counts twice.
  using Tiling = std::tuple<i64, i64, i64, i64, i64, i64, bool>;

  Kernel kernel;
  std::vector<nb::object> sources;  // tensors, or the device's addresses of pinned ones
  std::vector<i64> strides, places;
  std::vector<Tiling> tilings;
  i64 check_tile;  // indices for a program, or 0 if none are checked apart
  i64 kept_words;  // of the plan, which those programs copy into the last output
  bool draws;      // whether it takes them

  // Appends where each column's tiles begin, and then the number of programs.
  void add_bounds(const std::vector<i64>& extents, std::vector<i64>& bounds) const {
    const i64 slots = extents.back();
    bounds.push_back(check_tile ? (std::max(slots, kept_words) + check_tile - 1) / check_tile : 0);
    for (const auto& [extent, width, extra, multiple, tile, outer, square] : tilings) {
      const i64 rows = round_up(extents[extent], multiple);
      const i64 items = rows * (square ? rows : 1) * width * (multiple ? slots : 1) + extra;
      bounds.push_back(bounds.back() + (items + tile - 1) / tile * outer);
    }
  }
};

// All launches of a table's batch.
struct Launches {
  std::vector<Launch> launches;
  Outputs outputs;
  Storages storages;
  std::vector<i64> fixed;  // the extents, if the table is padded
  bool stacks;
  nb::object selection;  // on the device, or None
  i64 size;
  Address flag;

  // See Extents in kernels/gpu/groups.py. A table with levels has a plan, unless it is padded.
  std::vector<i64> extents(const Plan* plan, i64 count) const {
    if (!fixed.empty()) return fixed;
    const i64 levels = plan ? plan->levels() : 0;
    std::vector<i64> all(levels * (1 + stacks) + 1, count);
    for (i64 level = 0; level < levels; ++level) {
      all[level] = plan->total(level);
      if (stacks) all[levels + level] = plan->longest(level);
    }
    return all;
  }

  nb::list allocate(const std::vector<i64>& sizes) const {
    return outputs.allocate([&](i64 extent) { return extent < 0 ? sizes.back() : sizes[extent]; });
  }

  // `out` is a list of tensors of the right shapes, or None. The addresses are on the device.
  nb::list collate(const Plan* plan, nb::handle out, Address indices, i64 count,
                   Address device_plan, const std::vector<i64>& draws) const {
    storages.check();
    const std::vector<i64> sizes = extents(plan, count);
    const nb::list tensors = out.is_none() ? allocate(sizes) : nb::cast<nb::list>(out);
    std::vector<i64> arguments;
    arguments.reserve(64);
    for (const Launch& launch : launches) {
      arguments.clear();
      for (const nb::object& source : launch.sources) {
        arguments.push_back(PyLong_Check(source.ptr()) ? nb::cast<i64>(source)
                                                       : address_of(source));
      }
      arguments.insert(arguments.end(), launch.strides.begin(), launch.strides.end());
      for (const i64 place : launch.places) arguments.push_back(address_of(tensors[place]));
      arguments.insert(arguments.end(), sizes.begin(), sizes.end());
      const Address kept = launch.kept_words ? address_of(tensors[tensors.size() - 1]) : 0;
      arguments.insert(arguments.end(), {i64(indices), count, i64(device_plan), i64(kept),
                                         i64(address_of(selection)), size, i64(flag)});
      if (launch.draws) arguments.insert(arguments.end(), draws.begin(), draws.end());
      launch.add_bounds(sizes, arguments);
      if (arguments.back()) launch.kernel(arguments.back(), arguments);
    }
    return tensors;
  }
};

}  // namespace

void bind_launch(nb::module_& m) {
  using Sizes = std::vector<i64>;

  nb::class_<Kernel>(m, "Kernel")
      .def(nb::init<nb::object, nb::object, Address, Address, unsigned, unsigned, std::size_t>())
      .def("__call__", &Kernel::operator());

  nb::class_<Launch>(m, "Launch")
      .def(nb::init<Kernel, std::vector<nb::object>, Sizes, Sizes, std::vector<Launch::Tiling>, i64,
                    i64, bool>());

  nb::class_<Launches>(m, "Launches")
      .def(
          nb::init<std::vector<Launch>, Outputs, Storages, Sizes, bool, nb::object, i64, Address>(),
          nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg().none(), nb::arg(),
          nb::arg())
      .def("collate", &Launches::collate, nb::arg().none(), nb::arg().none(), nb::arg(), nb::arg(),
           nb::arg(), nb::arg());
}

}  // namespace fastbatch
