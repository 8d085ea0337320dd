# A toolchain file: Clang with a static libc++, from PyPI's `ziglang`, for the platform that the environment variable
# ORT_ATTENTION_TARGET names. The kernels use vector extensions that MSVC lacks, and GCC misaligns AVX spills on Windows.
set(target "$ENV{ORT_ATTENTION_TARGET}")
if(NOT target)
  set(target x86_64-windows-gnu)
endif()
if(NOT target MATCHES "^(x86_64|aarch64)-(linux|windows|macos)")
  message(FATAL_ERROR "ORT_ATTENTION_TARGET must be a zig target, such as aarch64-linux-gnu.2.28, but is '${target}'")
endif()
set(CMAKE_SYSTEM_PROCESSOR ${CMAKE_MATCH_1})
set(system_linux Linux)
set(system_windows Windows)
set(system_macos Darwin)
set(CMAKE_SYSTEM_NAME ${system_${CMAKE_MATCH_2}})

if(NOT zig)
  find_program(Python_EXECUTABLE NAMES python3 python REQUIRED)
  execute_process(COMMAND ${Python_EXECUTABLE} -c "import ziglang; print(*ziglang.__path__, end='')"
                  OUTPUT_VARIABLE zig_folder COMMAND_ERROR_IS_FATAL ANY)
  find_program(zig zig PATHS ${zig_folder} NO_DEFAULT_PATH REQUIRED)
endif()
set(CMAKE_TRY_COMPILE_PLATFORM_VARIABLES zig)

set(CMAKE_CXX_COMPILER ${zig} c++ -target ${target})
set(CMAKE_CXX_ARCHIVE_CREATE "\"${zig}\" ar qcs <TARGET> <OBJECTS>")
set(CMAKE_CXX_ARCHIVE_FINISH "")
set(CMAKE_INSTALL_NAME_TOOL ${zig})  # never run, but CMake asks for one
set(CMAKE_STRIP "" CACHE FILEPATH "")
set(CMAKE_LINK_DEPENDS_USE_LINKER OFF)
# Without -s, zig adds debugging information. CMake's trial links get these flags too, so libc++ is built only once.
set(CMAKE_CXX_FLAGS_INIT "-s -O2")
