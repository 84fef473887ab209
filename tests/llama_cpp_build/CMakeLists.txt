# The library of llama.cpp for the slow tests, which `make .venv/llama.cpp` builds.
cmake_minimum_required(VERSION 3.21)
project(llama_cpp_for_tests C CXX)

set(BUILD_SHARED_LIBS ON)
set(GGML_OPENMP OFF CACHE BOOL "")
set(CMAKE_BUILD_TYPE Release)
add_subdirectory(${LLAMA_SOURCE} llama EXCLUDE_FROM_ALL)
# The kernels are in ggml, and stay optimised. This part builds graphs, and takes several times as long to optimise.
target_compile_options(llama PRIVATE -O0)
