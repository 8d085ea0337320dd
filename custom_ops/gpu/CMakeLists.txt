set(CMAKE_CUDA_STANDARD 17)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
# Static, so that the library needs no toolkit at run time and loads where there is no GPU.
set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
add_compile_options("$<$<COMPILE_LANGUAGE:CUDA>:-Xfatbin=-compress-all>")

add_library(oa_gpu STATIC backend.cc cache_copy.cu device.cu merge.cu portable_attention.cu prepare.cu rotary.cu
                          widen.cu sm80/choose.cu)
target_link_libraries(oa_gpu PUBLIC oa_core)

# A file for each type and variant, so that they compile side by side.
function(add_instance target family type variant)
  set(file ${CMAKE_CURRENT_BINARY_DIR}/${family}_${type}_${variant}.cu)
  configure_file(${family}/instance.cu.in ${file} @ONLY)
  target_sources(${target} PRIVATE ${file})
endfunction()

add_instance(oa_gpu sm80 float kPlain)
foreach(type Half BFloat16)
  foreach(storage kPlain kInt8 kFloat8 kInt4)
    add_instance(oa_gpu sm80 ${type} ${storage})
  endforeach()
endforeach()

if("90a-real" IN_LIST CMAKE_CUDA_ARCHITECTURES)
  add_library(oa_sm90 OBJECT sm90/choose.cu)
  set_target_properties(oa_sm90 PROPERTIES CUDA_ARCHITECTURES 90a-real)
  target_link_libraries(oa_sm90 PRIVATE oa_core)
  foreach(type Half BFloat16)
    foreach(capped false true)
      add_instance(oa_sm90 sm90 ${type} ${capped})
    endforeach()
  endforeach()
  target_sources(oa_gpu PRIVATE $<TARGET_OBJECTS:oa_sm90>)
  target_compile_definitions(oa_gpu PRIVATE OA_WITH_SM90)
endif()
