# The replay program, on top of the project's own targets. .ci/arm cross-compiles it.
cmake_minimum_required(VERSION 3.24)
project(replay LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(ORT_ATTENTION_CUDA OFF CACHE STRING "")
add_subdirectory(../.. ort_attention)

add_executable(replay replay.cc)
target_link_libraries(replay PRIVATE oa_cpu oa_core)
