# libort_attention_hip.so: the portable GPU sources and the MFMA kernel, for AMD GPUs.
option(ORT_ATTENTION_HIP "Build the library for AMD GPUs, with hipcc" OFF)
option(ORT_ATTENTION_HIP_EMULATOR "For tests: build the same sources against the lane emulator" OFF)
set(ORT_ATTENTION_HIP_ARCHITECTURES "" CACHE STRING "What ORT_ATTENTION_HIP=ON builds for; empty: those below that hipcc knows")
set(default_hip_architectures gfx90a gfx942 gfx1030 gfx1100)

set(gpu_folder ${PROJECT_SOURCE_DIR}/custom_ops/gpu)
file(GLOB hip_kernels CONFIGURE_DEPENDS ${gpu_folder}/runtime/*.cu ${gpu_folder}/passes/*.cu
     ${gpu_folder}/attention/portable/*.cu ${gpu_folder}/attention/amd/*.cu)

# The host's half of a HIP backend. The caller adds the compiled `hip_kernels` and a runtime.
function(add_hip_backend target architectures)
  string(REGEX REPLACE ":[^;]*" "" names "${architectures}")  # gfx90a:xnack- is a gfx90a
  list(JOIN names " " names)
  file(CONFIGURE OUTPUT ${target}/built_targets.h CONTENT "inline constexpr char kBuiltTargets[] = \"${names}\";\n")
  add_library(${target} STATIC ${gpu_folder}/runtime/backend.cc)
  target_include_directories(${target} PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/${target})
  target_compile_definitions(${target} PUBLIC OA_HIP)
  target_link_libraries(${target} PUBLIC oa_core)
endfunction()

if(ORT_ATTENTION_HIP)
  find_program(HIPCC hipcc HINTS ENV ROCM_PATH PATHS /opt/rocm PATH_SUFFIXES bin REQUIRED)
  find_library(HIP_RUNTIME amdhip64 HINTS ENV ROCM_PATH PATHS /opt/rocm PATH_SUFFIXES lib REQUIRED)
  if(NOT ORT_ATTENTION_HIP_ARCHITECTURES)
    foreach(architecture IN LISTS default_hip_architectures)
      execute_process(COMMAND ${CMAKE_COMMAND} -E env HIP_PLATFORM=amd ${HIPCC} --offload-arch=${architecture}
                              --cuda-device-only -x hip -c /dev/null -o /dev/null
                      RESULT_VARIABLE failed OUTPUT_QUIET ERROR_QUIET)
      if(NOT failed)
        list(APPEND ORT_ATTENTION_HIP_ARCHITECTURES ${architecture})
      endif()
    endforeach()
    if(NOT ORT_ATTENTION_HIP_ARCHITECTURES)
      message(FATAL_ERROR "${HIPCC} compiles for none of ${default_hip_architectures}; set ORT_ATTENTION_HIP_ARCHITECTURES")
    endif()
  endif()
  message(STATUS "ort-attention: HIP for ${ORT_ATTENTION_HIP_ARCHITECTURES}")
  add_hip_backend(oa_hip "${ORT_ATTENTION_HIP_ARCHITECTURES}")
  target_link_libraries(oa_hip PRIVATE ${HIP_RUNTIME})

  # Not CMake's HIP language, which refuses hipcc and does not find Debian's layout.
  list(TRANSFORM ORT_ATTENTION_HIP_ARCHITECTURES PREPEND --offload-arch= OUTPUT_VARIABLE offloads)
  foreach(source IN LISTS hip_kernels)
    cmake_path(GET source STEM stem)
    set(object ${CMAKE_CURRENT_BINARY_DIR}/oa_hip/${stem}.o)
    add_custom_command(
      OUTPUT ${object}
      COMMAND ${CMAKE_COMMAND} -E env HIP_PLATFORM=amd ${CMAKE_CXX_COMPILER_LAUNCHER} ${HIPCC} ${offloads}
              -std=c++17 -O3 -fPIC -fvisibility=hidden -DOA_HIP -include hip/hip_runtime.h
              -I${PROJECT_SOURCE_DIR}/custom_ops -I${CMAKE_CURRENT_BINARY_DIR}/oa_hip -MD -MF ${object}.d -c ${source} -o ${object}
      DEPENDS ${source}
      DEPFILE ${object}.d
      VERBATIM)
    target_sources(oa_hip PRIVATE ${object})
  endforeach()

  add_operator_library(ort_attention_hip)
  add_gpu_backend(ort_attention_hip oa_hip)
  set_target_properties(ort_attention_hip PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
  install(TARGETS ort_attention_hip LIBRARY DESTINATION ort_attention COMPONENT python EXCLUDE_FROM_ALL)
endif()

if(ORT_ATTENTION_HIP_EMULATOR)
  add_subdirectory(tests/amd/emulator emulator)
endif()
