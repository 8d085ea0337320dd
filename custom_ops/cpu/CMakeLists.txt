# oa_cpu: the CPU backend. kernels/ is compiled once for each instruction set, and the rest once for all.
find_package(Threads REQUIRED)

add_library(oa_cpu STATIC backend.cc bulk.cc key_tiles.cc limits.cc machine.cc parallel.cc reaches.cc
                          schedule.cc)
target_link_libraries(oa_cpu PUBLIC oa_core Threads::Threads)

function(oa_add_isa name)
  set(target oa_cpu_${name})
  string(TOUPPER ${name} upper)
  add_library(
    ${target} OBJECT
    kernels/append.cc
    kernels/attention.cc
    kernels/exports.cc
    kernels/decode.cc
    kernels/probes.cc
    kernels/queries.cc
    kernels/results.cc
    kernels/rotary.cc
    kernels/rows.cc
    kernels/rowwise.cc
    kernels/prefill.cc)
  target_link_libraries(${target} PRIVATE oa_core)
  target_compile_definitions(${target} PRIVATE OA_ISA=${name} OA_SIMD_${upper})
  # Optimised in every build type: see simd/simd.h on inlining. Products are fused only where the source says so.
  target_compile_options(${target} PRIVATE -O2 -ffp-contract=off -fno-math-errno ${ARGN})
  # One translation unit, because parsing the intrinsics takes longer than compiling most of these files.
  set_target_properties(${target} PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
  target_sources(oa_cpu PRIVATE $<TARGET_OBJECTS:${target}>)
endfunction()

oa_add_isa(scalar)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
  oa_add_isa(avx2 -mavx2 -mfma -mf16c)
  oa_add_isa(avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512bf16 -mfma -mf16c -mbmi2)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64)$")
  oa_add_isa(neon)
endif()
