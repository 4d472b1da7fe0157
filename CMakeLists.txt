cmake_minimum_required(VERSION 3.18...4.0)
project(fastbatch LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module
  ${SKBUILD_SABI_COMPONENT})
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)

# The module takes addresses and does not link to torch, so one build serves every torch version.
# From Python 3.12 on it keeps to the stable ABI, and so serves every later Python too.
nanobind_add_module(_fastbatch_cpu NOMINSIZE STABLE_ABI
  kernels/cpu/adjust.cpp
  kernels/cpu/bindings.cpp
  kernels/cpu/bindings_images.cpp
  kernels/cpu/bindings_launch.cpp
  kernels/cpu/bindings_neighbors.cpp
  kernels/cpu/bindings_watch.cpp
  kernels/cpu/budget.cpp
  kernels/cpu/collate.cpp
  kernels/cpu/convert.cpp
  kernels/cpu/digest.cpp
  kernels/cpu/extremes.cpp
  kernels/cpu/images.cpp
  kernels/cpu/narrow.cpp
  kernels/cpu/neighbors.cpp
  kernels/cpu/plan.cpp
  kernels/cpu/points.cpp
  kernels/cpu/resize.cpp
  kernels/cpu/sample.cpp
  kernels/cpu/threads.cpp
  kernels/cpu/widen.cpp)
target_link_libraries(_fastbatch_cpu PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
if(NOT MSVC)
  # Fused multiply-adds round differently from torch.
  target_compile_options(_fastbatch_cpu PRIVATE -Wall -Wextra -ffp-contract=off)
  # Or a conversion after a comparison is not vectorized. It changes no value.
  set_source_files_properties(kernels/cpu/adjust.cpp kernels/cpu/narrow.cpp kernels/cpu/resize.cpp
    PROPERTIES COMPILE_OPTIONS -fno-trapping-math)
endif()

# At the top level, where a checkout's source folder cannot shadow it.
install(TARGETS _fastbatch_cpu LIBRARY DESTINATION .)
