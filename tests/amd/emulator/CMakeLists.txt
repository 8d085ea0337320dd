# The HIP library as it is, but compiled for the CPU: this folder stands in for AMD's header and runtime.
add_library(hip_emulator SHARED lanes.cc matrix.cc runtime.cc)
set_target_properties(hip_emulator PROPERTIES CXX_VISIBILITY_PRESET default)
target_include_directories(hip_emulator PUBLIC .)
# The checked longjmp refuses to change stacks.
target_compile_options(hip_emulator PRIVATE -U_FORTIFY_SOURCE -fno-semantic-interposition)

add_hip_backend(oa_emulated gfx90a)
target_sources(oa_emulated PRIVATE ${hip_kernels})
set_source_files_properties(${hip_kernels} PROPERTIES LANGUAGE CXX COMPILE_DEFINITIONS "__gfx90a__;__GFX9__")
# A vector access must be aligned, as on a GPU.
target_compile_options(oa_emulated PRIVATE -O2 -fsanitize=alignment,bounds -fsanitize-undefined-trap-on-error
                                           -fno-strict-aliasing -Wno-unknown-pragmas -Wno-sign-compare)
target_link_libraries(oa_emulated PRIVATE hip_emulator)

add_operator_library(ort_attention_emulated)
add_gpu_backend(ort_attention_emulated oa_emulated)
