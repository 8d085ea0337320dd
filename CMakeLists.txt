cmake_minimum_required(VERSION 3.24)

file(STRINGS pyproject.toml version_line REGEX "^version = ")
string(REGEX MATCH "[0-9.]+" version "${version_line}")
project(ort_attention VERSION ${version} LANGUAGES CXX)

set(ORT_ATTENTION_CUDA AUTO CACHE STRING "ON: for every supported GPU; OFF; AUTO: for this machine's GPU, if it has one and nvcc")
option(ORT_ATTENTION_SANITIZE "Build with the address and undefined-behaviour sanitizers" OFF)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra>")
if(ORT_ATTENTION_SANITIZE)
  add_compile_options(-fsanitize=address,undefined -fno-sanitize-recover=all -fno-omit-frame-pointer)
  add_link_options(-fsanitize=address,undefined)
endif()

file(GLOB core_sources CONFIGURE_DEPENDS custom_ops/core/*.cc)
add_library(oa_core STATIC ${core_sources})
target_include_directories(oa_core PUBLIC custom_ops)

add_subdirectory(custom_ops/cpu)

include(cmake/OperatorLibrary.cmake)
add_operator_library(ort_attention)

include(cmake/ChooseCuda.cmake)
if(cuda_architectures)
  add_subdirectory(custom_ops/gpu)
  add_gpu_backend(ort_attention oa_gpu)
endif()
include(cmake/Hip.cmake)

list(JOIN cuda_architectures " " architectures_text)
target_sources(ort_attention PRIVATE custom_ops/python/exports.cc)
set_property(SOURCE custom_ops/python/exports.cc PROPERTY COMPILE_DEFINITIONS OA_VERSION="${PROJECT_VERSION}"
                                                          OA_CUDA_ARCHITECTURES="${architectures_text}")

include(cmake/Install.cmake)
