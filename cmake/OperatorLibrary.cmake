# The library that ONNX Runtime loads. There is one for the CPU and CUDA, and another for the CPU and HIP.
set(ORT_ATTENTION_ORT_HEADERS "" CACHE PATH "Where ONNX Runtime's headers are; makes a GPU build a plugin provider too")

# Links neither ONNX Runtime nor Python, so that a host in any language loads the same file.
function(add_operator_library target)
  set(ort ${PROJECT_SOURCE_DIR}/custom_ops/ort)
  set(kind MODULE)
  if(APPLE)
    set(kind SHARED)  # a module is a bundle there, which not every linker makes
  endif()
  add_library(${target} ${kind} ${ort}/cpu_kernel.cc ${ort}/kernel.cc ${ort}/library.cc ${ort}/node.cc
                                ${ort}/register.cc ${ort}/scratch.cc)
  target_link_libraries(${target} PRIVATE oa_cpu oa_core)
  if(WIN32)
    set_target_properties(${target} PROPERTIES PREFIX lib)
  elseif(NOT APPLE)
    # nodelete: see StayLoaded in library.h.
    target_link_options(${target} PRIVATE "LINKER:--version-script=${ort}/exports.map" "LINKER:-z,nodelete")
  endif()
endfunction()

function(add_gpu_backend target backend)
  set(ort ${PROJECT_SOURCE_DIR}/custom_ops/ort)
  target_sources(${target} PRIVATE ${ort}/gpu_kernel.cc ${ort}/stream_scratch.cc)
  target_compile_definitions(${target} PRIVATE OA_WITH_GPU)
  target_link_libraries(${target} PRIVATE ${backend})
  if(NOT ORT_ATTENTION_ORT_HEADERS)
    return()
  endif()
  find_path(ort_headers onnxruntime_ep_c_api.h PATHS ${ORT_ATTENTION_ORT_HEADERS} NO_DEFAULT_PATH NO_CACHE
            PATH_SUFFIXES include include/onnxruntime include/onnxruntime/core/session)
  if(NOT ort_headers)
    message(FATAL_ERROR "ORT_ATTENTION_ORT_HEADERS must hold the headers of ONNX Runtime 1.24 or later, "
                        "but ${ORT_ATTENTION_ORT_HEADERS} has no onnxruntime_ep_c_api.h")
  endif()
  target_sources(${target} PRIVATE ${ort}/plugin/allocator.cc ${ort}/plugin/copies.cc ${ort}/plugin/factory.cc
                                   ${ort}/plugin/provider.cc)
  target_include_directories(${target} SYSTEM PRIVATE ${ort_headers})
  target_compile_definitions(${target} PRIVATE OA_WITH_PLUGIN OA_VERSION="${PROJECT_VERSION}")
endfunction()
