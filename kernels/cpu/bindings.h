// What the parts of the Python module share. Only kernels/ calls them, and vouches for addresses.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <stdexcept>
#include <string>
#include <tuple>
#include <utility>

#include "kernels.h"

namespace fastbatch {

namespace nb = nanobind;
using Address = std::uintptr_t;

template <class T>
T* at(Address address) {
  return reinterpret_cast<T*>(address);
}

// Read anew for each batch: `share_memory_` and `resize_` move a storage under its tensors.
inline Address address_of(nb::handle tensor) {
  static const nb::handle data_ptr =
      nb::getattr(nb::module_::import_("torch").attr("Tensor"), "data_ptr").release();
  return tensor.is_none() ? 0 : nb::cast<Address>(data_ptr(tensor));
}

// Makes the plans of one table. See `planner` in __init__.py.
struct Planner {
  i64 size;
  nb::object selection, offsets;  // tensors; the first may be None
  i64 levels, slots;

  Plan operator()(const i64* indices, i64 count) const {
    const Address ends = levels ? address_of(offsets) : 0;
    return {indices, count, {size, at<i64>(address_of(selection)), at<i64>(ends), levels}, slots};
  }
};

// Storages that their owner may free or shrink. See `storages` in __init__.py.
struct Storages {
  std::vector<std::tuple<nb::object, i64, std::string>> each;  // nbytes(), the least, an error

  void check() const {
    for (const auto& [nbytes, least, error] : each) {
      if (nb::cast<i64>(nbytes()) < least) throw std::runtime_error(error);
    }
  }
};

// Makes a batch's uninitialized tensors. See `allocator` in __init__.py.
struct Outputs {
  static constexpr i64 kFixed = -2;  // FIXED of kernels/table.py

  nb::object empty;
  // The dtype, the shape, whether the channels are last in memory, and what the second size is
  // rounded up to.
  std::vector<std::tuple<nb::object, std::vector<std::pair<i64, i64>>, bool, i64>> each;

  // Each size is a constant, plus `total(extent)` unless its extent is kFixed.
  template <class Total>
  nb::list allocate(Total total) const {
    nb::list tensors;
    for (const auto& [dtype, shape, channels_last, multiple] : each) {
      const auto sizes = nb::steal(PyTuple_New(shape.size()));
      const auto strides = nb::steal(PyTuple_New(shape.size()));
      i64 stride = 1;
      for (std::size_t k = 0; k < shape.size(); ++k) {
        const std::size_t d = shape.size() - 1 - (channels_last && k < 3 ? (k + 2) % 3 : k);
        const auto [constant, extent] = shape[d];
        const i64 size =
            round_up(constant + (extent == kFixed ? 0 : total(extent)), d == 1 ? multiple : 1);
        NB_TUPLE_SET_ITEM(sizes.ptr(), d, nb::int_(size).release().ptr());
        NB_TUPLE_SET_ITEM(strides.ptr(), d, nb::int_(stride).release().ptr());
        stride *= std::max<i64>(size, 1);
      }
      tensors.append(empty(sizes, strides, dtype));
    }
    return tensors;
  }
};

void bind_images(nb::module_& m);
void bind_launch(nb::module_& m);
void bind_neighbors(nb::module_& m);
void bind_watch(nb::module_& m);

}  // namespace fastbatch
