# Builds session.cpp against ONNX Runtime and an unpacked archive of ort-attention:
#
#   cmake -S examples -B build/examples -DCMAKE_PREFIX_PATH="ARCHIVE;ONNXRUNTIME" && cmake --build build/examples
cmake_minimum_required(VERSION 3.24)
project(session LANGUAGES CXX)

# Not every distribution of ONNX Runtime has a CMake package that finds its headers.
find_path(ort_headers onnxruntime_cxx_api.h PATH_SUFFIXES onnxruntime onnxruntime/core/session REQUIRED)
find_library(ort_library onnxruntime REQUIRED)
find_package(ort_attention 0.2 REQUIRED)

add_executable(session session.cpp)
target_compile_features(session PRIVATE cxx_std_17)
target_include_directories(session PRIVATE ${ort_headers})
target_link_libraries(session PRIVATE ${ort_library} ort_attention::header)
add_custom_command(TARGET session POST_BUILD COMMAND ${CMAKE_COMMAND} -E copy $<TARGET_FILE:ort_attention::library>
                                                     $<TARGET_FILE_DIR:session>)
