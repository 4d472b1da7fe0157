// The part of the Python module that looks for edits in a dataset. Its objects lie all over memory
// and are cold after an epoch of training, so the cost is in cache misses, which Python cannot
// hide.
#include <cstring>

#include "bindings.h"

using namespace fastbatch;

namespace {

using u64 = std::uint64_t;

// `Aspect` and one row of `Checks`, in checks.py.
enum Aspect : i64 { kContents, kAttribute, kTensor, kBuffer, kBytes };
struct Check {
  Aspect aspect;
  Address object;  // or the first byte
  i64 detail;      // an attribute's name, or the number of bytes
  u64 value;
  Address behind[2];  // where the object led when it was recorded. They are only prefetched.
};

// `Rows` of checks.py. A row is `pieces` ranges of memory, `stride` apart.
struct Rows {
  i64 address, step, width, pieces, stride;
  const i64* offsets;  // null where each row is one step
  u64* values;
};

// In words: where a tensor has its C++ object, and so on. See tensor_layout.py.
struct {
  i64 tensor, first, last, storage, data, nbytes;
} layout;

constexpr std::size_t kAhead = 12;    // checks
constexpr std::size_t kBlock = 4096;  // checks that are made together

u64 mixed(u64 state, u64 word) { return ((state << 23 | state >> 41) ^ word) * kGolden; }
u64 mixed(u64 state, const void* pointer) { return mixed(state, u64(Address(pointer))); }

// It reads pointers only: Python would fetch each object from memory to count its references.
u64 contents(PyObject* container) {
  u64 state = 1;
  PyObject *key, *value;
  if (PyDict_Check(container)) {
    for (Py_ssize_t position = 0; PyDict_Next(container, &position, &key, &value);) {
      state = mixed(mixed(state, key), value);
    }
  } else {
    for (Py_ssize_t i = 0, size = NB_LIST_GET_SIZE(container); i < size; ++i) {
      const u64 word = Address(NB_LIST_GET_ITEM(container, i)) * kGolden;
      state += (word ^ word >> 32) * (2 * i + 1);  // no item waits for the one before it
    }
  }
  return state;
}

u64 attribute(PyObject* object, PyObject* name) {
  const auto value = nb::steal(PyObject_GenericGetAttr(object, name));
  if (!value.is_valid()) return PyErr_Clear(), 0;
  const u64 word = PyLong_CheckExact(value.ptr()) ? PyLong_AsUnsignedLongLongMask(value.ptr())
                                                  : Address(value.ptr());
  return mixed(mixed(1, Py_TYPE(object)), word);
}

u64 tensor(PyObject* object) {
  const auto* words = at<u64>(reinterpret_cast<const u64*>(object)[layout.tensor]);
  const auto* storage = at<u64>(words[layout.storage]);
  if (!storage) return 0;
  u64 even = storage[layout.data], odd = storage[layout.nbytes];
  for (i64 i = layout.first; i < layout.last; ++i) {
    even = std::exchange(odd, mixed(even, words[i]));
  }
  return mixed(mixed(even, odd), words[layout.last] & 0xFFFF);  // the dtype
}

u64 buffer(PyObject* object) {
  Py_buffer view;
  if (PyObject_GetBuffer(object, &view, PyBUF_RECORDS_RO)) return PyErr_Clear(), 0;
  u64 state = mixed(1, view.buf);
  for (int d = 0; d < view.ndim; ++d) {
    state = mixed(mixed(state, u64(view.shape[d])), u64(view.strides[d]));
  }
  for (const char* c = view.format; *c; ++c) state = mixed(state, u64(*c));
  PyBuffer_Release(&view);
  return state;
}

u64 state_of(const Check& check) {
  auto* object = at<PyObject>(check.object);
  return check.aspect == kContents    ? contents(object)
         : check.aspect == kAttribute ? attribute(object, at<PyObject>(check.detail))
         : check.aspect == kTensor    ? tensor(object)
                                      : buffer(object);
}

// A builtin whose `self` is a table with no `kBytes`. It is called for each batch, for which
// nanobind's own dispatch would take longer than the checks.
PyObject* same_objects(PyObject* table, PyObject*) {
  const char* bytes = PyBytes_AsString(table);
  for (Py_ssize_t done = 0, size = PyBytes_Size(table); done < size; done += sizeof(Check)) {
    Check check;
    std::memcpy(&check, bytes + done, sizeof check);
    if (state_of(check) != check.value) Py_RETURN_FALSE;
  }
  Py_RETURN_TRUE;
}

// Ranges of memory whose digests are wanted together, so that each prefetches the next.
struct Ranges {
  std::vector<i64> addresses, sizes, found;

  void add(i64 address, i64 size) { addresses.push_back(address), sizes.push_back(size); }

  const i64* digested() {
    found.resize(sizes.size());
    digests(addresses.data(), sizes.data(), sizes.size(), found.data());
    addresses.clear(), sizes.clear();
    return found.data();
  }
};

// With `record`, the value is stored. Returns whether it is the stored one.
bool settle(u64& then, u64 now, bool record) { return record ? (then = now, true) : then == now; }

// A dict's fifth and sixth words point to its keys and its values. Were they others, only time
// would be lost.
void note_behind(Check& check) {
  const auto* words = at<Address>(check.object);
  if (check.aspect == kTensor) {
    check.behind[0] = words[layout.tensor];
    check.behind[1] = at<Address>(check.behind[0])[layout.storage];
  } else if (check.aspect == kContents && PyDict_Check(at<PyObject>(check.object))) {
    check.behind[0] = words[4];
  } else if (check.aspect == kAttribute && check.behind[1]) {
    words = at<Address>(check.behind[1]);
    check.behind[0] = words[5] ? words[5] : words[4];
  }
}

FASTBATCH_INLINE void prefetch(const Check& check) {
  FASTBATCH_PREFETCH(at<char>(check.object));
  if (check.aspect == kBytes || !check.behind[0]) return;
  const char *first = at<char>(check.behind[0]), *second = at<char>(check.behind[1]);
  FASTBATCH_PREFETCH(first);
  if (check.aspect == kAttribute) {
    FASTBATCH_PREFETCH(at<char>(check.object) - 32);  // where Python keeps an object's dict
  } else {
    FASTBATCH_PREFETCH(at<char>(check.object) + 32);
    for (int to = 64; to <= 192; to += 64) FASTBATCH_PREFETCH(first + std::min(to, 168));
  }
  if (second) FASTBATCH_PREFETCH(second + 16), FASTBATCH_PREFETCH(second + 48);
}

// No memory is read before the objects that own it are known to be as they were.
bool settle(const std::vector<Check*>& checks, bool record) {
  Ranges ranges;
  for (std::size_t i = 0; i < checks.size(); ++i) {
    if (i + 2 * kAhead < checks.size()) FASTBATCH_PREFETCH(checks[i + 2 * kAhead]);
    if (i + kAhead < checks.size()) prefetch(*checks[i + kAhead]);
    Check& check = *checks[i];
    if (record) note_behind(check);
    if (check.aspect == kBytes) {
      ranges.add(check.object, check.detail);
    } else if (!settle(check.value, state_of(check), record)) {
      return false;
    }
  }
  const i64* digest = ranges.digested();
  return std::all_of(checks.begin(), checks.end(), [&](Check* check) {
    return check->aspect != kBytes || settle(check->value, *digest++, record);
  });
}

// Some of `size` samples. With no `rows`, they are the first `count`.
struct Chosen {
  const i64* rows;
  i64 count, size;

  Chosen(Address rows, i64 count, i64 size) : rows(at<i64>(rows)), count(count), size(size) {
    for (i64 i = 0; rows && i < count; ++i) {
      if (this->rows[i] < -size || this->rows[i] >= size) throw std::out_of_range("No such row.");
    }
  }

  i64 operator[](i64 i) const { return !rows ? i : rows[i] < 0 ? rows[i] + size : rows[i]; }
};

bool same_checks(Address table, Address offsets, Address rows, i64 count, i64 size, bool record) {
  const Chosen chosen(rows, count, size);
  std::vector<Check*> checks;
  for (i64 i = 0; i < count; ++i) {
    const i64* bounds = at<i64>(offsets) + chosen[i];
    for (i64 k = bounds[0]; k < bounds[1]; ++k) checks.push_back(at<Check>(table) + k);
    if (checks.size() >= kBlock || i + 1 == count) {
      if (!settle(checks, record)) return false;
      checks.clear();
    }
  }
  return true;
}

bool same_rows(Address fields, Address rows, i64 count, i64 size, bool record) {
  const Chosen chosen(rows, count, size);
  const Rows& own = *at<Rows>(fields);
  Ranges ranges;
  for (i64 i = 0, done = 0; i < count; ++i) {
    const i64 row = chosen[i], start = own.offsets ? own.offsets[row] : row;
    const i64 steps = own.offsets ? own.offsets[row + 1] - start : 1;
    for (i64 piece = 0; piece < own.pieces; ++piece) {
      ranges.add(own.address + start * own.step + piece * own.stride,
                 steps ? (steps - 1) * own.step + own.width : 0);
    }
    if (ranges.sizes.size() < kBlock && i + 1 < count) continue;
    for (const i64* digest = ranges.digested(); done <= i; ++done) {
      u64 state = 1;
      for (i64 piece = 0; piece < own.pieces; ++piece) state = mixed(state, u64(*digest++));
      if (!settle(own.values[chosen[done]], state, record)) return false;
    }
  }
  return true;
}

bool same_items(const nb::list& items, Address ids, Address rows, i64 count, i64 size) {
  const Chosen chosen(rows, count, size);
  for (i64 i = 0, length = NB_LIST_GET_SIZE(items.ptr()); i < count; ++i) {
    const i64 row = chosen[i];
    if (row >= length || Address(NB_LIST_GET_ITEM(items.ptr(), row)) != at<u64>(ids)[row]) {
      return false;
    }
  }
  return true;
}

}  // namespace

void fastbatch::bind_watch(nb::module_& m) {
  m.def("same_checks", &same_checks);
  m.def("bound_checks", [](const nb::bytes& table) {
    static PyMethodDef method{"same_objects", same_objects, METH_NOARGS, nullptr};
    return nb::steal(PyCFunction_NewEx(&method, table.ptr(), nullptr));
  });
  m.def("same_rows", &same_rows);
  m.def("same_items", &same_items);
  m.def("set_tensor_layout",
        [](i64 tensor, i64 first, i64 last, i64 storage, i64 data, i64 nbytes) {
          layout = {tensor, first, last, storage, data, nbytes};
        });
  m.def("digests",
        [](std::uintptr_t addresses, std::uintptr_t sizes, i64 count, std::uintptr_t out) {
          // With the GIL, so that no other thread frees the memory meanwhile.
          digests(reinterpret_cast<i64*>(addresses), reinterpret_cast<i64*>(sizes), count,
                  reinterpret_cast<i64*>(out));
        });
}
