// The module's resizing and adjusting of images. See images.py beside it.
#include <nanobind/stl/array.h>

#include "bindings.h"
#include "images.h"

namespace fastbatch {
namespace {

using Pair = std::array<i64, 2>;
using Table = std::pair<Address, i64>;  // with its length
using BatchFields = std::tuple<Address, i64, bool>;
using DrawsFields = std::tuple<i64, i64, i64, Address, i64>;

Pictures pictures_of(const BatchFields& fields) {
  return {at<void>(std::get<0>(fields)), std::get<1>(fields), std::get<2>(fields)};
}

Draws draws_of(const DrawsFields& fields) {
  const auto [key, start, step, offsets, stride] = fields;
  return {key, start, step, at<i64>(offsets), stride};
}

void resize_at(i64 channels, Pair given, Pair size, int mode, bool antialias, u32 word,
               std::vector<i64> found, Table sizes, Table pixels, BatchFields batch, Address out,
               DrawsFields draws, i64 threads) {
  const Resize step{channels,
                    given,
                    size,
                    Mode(mode),
                    antialias,
                    word,
                    std::move(found),
                    at<std::int32_t>(sizes.first),
                    sizes.second,
                    at<std::uint8_t>(pixels.first),
                    pixels.second};
  resize(step, pictures_of(batch), at<void>(out), draws_of(draws), threads);
}

void adjust_at(std::array<i64, 3> shape, Address steps, i64 count, i64 width, Address choices,
               Address values, BatchFields batch, DrawsFields draws, i64 threads) {
  const Adjust tables{shape, at<i64>(steps), count, width, at<i64>(choices), at<double>(values)};
  adjust(tables, pictures_of(batch), draws_of(draws), threads);
}

}  // namespace

void bind_images(nb::module_& m) {
  m.def("resize", &resize_at, nb::call_guard<nb::gil_scoped_release>());
  m.def("adjust", &adjust_at, nb::call_guard<nb::gil_scoped_release>());
}

}  // namespace fastbatch
