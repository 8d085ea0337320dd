cmake_minimum_required(VERSION 3.24)

file(STRINGS pyproject.toml version_line REGEX "^version = ")
string(REGEX MATCH "[0-9.]+" version "${version_line}")
project(ort_attention VERSION ${version} LANGUAGES CXX)

set(ORT_ATTENTION_CUDA AUTO CACHE STRING "ON: for every supported GPU; OFF; AUTO: for this machine's GPU, if it has one and nvcc")
option(ORT_ATTENTION_PYTHON "Build the Python module" ${SKBUILD})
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

# Links neither ONNX Runtime nor Python, so that a host in any language loads the same file.
add_library(ort_attention MODULE custom_ops/ort/cpu_kernel.cc custom_ops/ort/kernel.cc custom_ops/ort/node.cc
                                 custom_ops/ort/register.cc)
target_link_libraries(ort_attention PRIVATE oa_cpu oa_core)
# nodelete: ONNX Runtime unloads a library with the options that registered it, while sessions may still use it.
target_link_options(ort_attention PRIVATE "LINKER:--version-script=${PROJECT_SOURCE_DIR}/custom_ops/ort/exports.map"
                                          "LINKER:-z,nodelete")
install(TARGETS ort_attention LIBRARY DESTINATION ort_attention)

include(cmake/ChooseCuda.cmake)
if(cuda_architectures)
  enable_language(CUDA)
  add_subdirectory(custom_ops/gpu)
  target_sources(ort_attention PRIVATE custom_ops/ort/gpu_kernel.cc)
  target_compile_definitions(ort_attention PRIVATE OA_WITH_GPU)
  target_link_libraries(ort_attention PRIVATE oa_gpu)
endif()

if(ORT_ATTENTION_PYTHON)
  find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
  find_package(pybind11 CONFIG REQUIRED)
  pybind11_add_module(_native NO_EXTRAS custom_ops/python/native.cc)
  target_link_libraries(_native PRIVATE oa_cpu oa_core)
  list(JOIN cuda_architectures " " architectures_text)
  target_compile_definitions(_native PRIVATE OA_VERSION="${PROJECT_VERSION}"
                                             OA_CUDA_ARCHITECTURES="${architectures_text}")
  install(TARGETS _native LIBRARY DESTINATION ort_attention)
endif()
