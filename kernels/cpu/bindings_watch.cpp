// The part of the Python module that looks for edits in a dataset. Its objects lie all over memory
// and are cold after an epoch of training, so the cost is in cache misses, which Python cannot
// hide.
#include "bindings.h"

using namespace fastbatch;

namespace {

// Calls `visit` on each of the dicts and lists, followed by what it holds, until that says no. It
// reads pointers only: Python would fetch each object from memory to count its references.
template <class Visit>
bool for_each_content(const nb::list& containers, Visit visit) {
  const Py_ssize_t count = NB_LIST_GET_SIZE(containers.ptr());
  for (Py_ssize_t i = 0; i < count; ++i) {
    if (i + 8 < count) FASTBATCH_PREFETCH(NB_LIST_GET_ITEM(containers.ptr(), i + 8));
    PyObject *container = NB_LIST_GET_ITEM(containers.ptr(), i), *key, *value;
    if (!visit(container)) return false;
    if (PyDict_Check(container)) {
      for (Py_ssize_t position = 0; PyDict_Next(container, &position, &key, &value);) {
        if (!visit(key) || !visit(value)) return false;
      }
    } else if (PyList_Check(container)) {
      for (Py_ssize_t k = 0; k < NB_LIST_GET_SIZE(container); ++k) {
        if (!visit(NB_LIST_GET_ITEM(container, k))) return false;
      }
    }
  }
  return true;
}

// What is recorded of a tensor. -1 stands for what need not or cannot be compared.
struct State {
  i64 version, address, elements, requires_grad;
  const char *tensor, *storage;  // what reading these will touch; only ever prefetched
};

bool same_states(const nb::list& tensors, std::uintptr_t states, const nb::str& version) {
  static const nb::handle data_ptr = PyUnicode_InternFromString("data_ptr"),
                          numel = PyUnicode_InternFromString("numel"),
                          requires_grad = PyUnicode_InternFromString("requires_grad");
  constexpr std::size_t kAhead = 8;
  const auto* state = reinterpret_cast<const State*>(states);
  for (std::size_t i = 0, count = tensors.size(); i < count; ++i, ++state) {
    if (i + kAhead < count) {
      FASTBATCH_PREFETCH(NB_LIST_GET_ITEM(tensors.ptr(), i + kAhead));
      for (int at = 0; at < 256; at += 64) FASTBATCH_PREFETCH(state[kAhead].tensor + at);
      FASTBATCH_PREFETCH(state[kAhead].storage);
    }
    const nb::handle t = NB_LIST_GET_ITEM(tensors.ptr(), i);
    if ((state->version >= 0 && nb::cast<i64>(t.attr(version)) != state->version) ||
        (state->address >= 0 && nb::cast<i64>(t.attr(data_ptr)()) != state->address) ||
        (state->elements >= 0 && nb::cast<i64>(t.attr(numel)()) != state->elements) ||
        (state->requires_grad >= 0 &&
         nb::cast<bool>(t.attr(requires_grad)) != state->requires_grad)) {
      return false;
    }
  }
  return true;
}

}  // namespace

void fastbatch::bind_watch(nb::module_& m) {
  m.def("digests",
        [](std::uintptr_t addresses, std::uintptr_t sizes, i64 count, std::uintptr_t out) {
          // With the GIL, so that no other thread frees the memory meanwhile.
          digests(reinterpret_cast<i64*>(addresses), reinterpret_cast<i64*>(sizes), count,
                  reinterpret_cast<i64*>(out));
        });

  m.def("contents", [](const nb::list& containers) {
    nb::list contents;
    for_each_content(containers,
                     [&](PyObject* item) { return contents.append(nb::handle(item)), true; });
    return contents;
  });

  m.def("same_contents", [](const nb::list& containers, const nb::list& contents) {
    Py_ssize_t next = 0, size = NB_LIST_GET_SIZE(contents.ptr());
    const auto same = [&](PyObject* item) {
      return next < size && item == NB_LIST_GET_ITEM(contents.ptr(), next++);
    };
    return for_each_content(containers, same) && next == size;
  });

  m.def("same_states", &same_states);
}
