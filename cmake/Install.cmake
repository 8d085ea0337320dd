# The component `python` is what a wheel holds. A plain `cmake --install` gives what other languages need.
set(wheel_folder ort_attention)
if(SKBUILD_PROJECT_NAME STREQUAL "ort_attention_cuda")
  string(APPEND wheel_folder /cuda-${PROJECT_VERSION})
endif()
install(TARGETS ort_attention LIBRARY DESTINATION ${wheel_folder} COMPONENT python EXCLUDE_FROM_ALL)

# The library is loaded by its path, so a program links only the header's target.
add_library(oa_header INTERFACE)
target_include_directories(oa_header INTERFACE $<INSTALL_INTERFACE:include>)
set_target_properties(oa_header PROPERTIES EXPORT_NAME header)
set_target_properties(ort_attention PROPERTIES EXPORT_NAME library)

set(package_folder lib/cmake/ort_attention)
install(TARGETS ort_attention oa_header EXPORT ort_attention LIBRARY DESTINATION lib)
install(EXPORT ort_attention NAMESPACE ort_attention:: FILE ort_attentionConfig.cmake DESTINATION ${package_folder})
include(CMakePackageConfigHelpers)
write_basic_package_version_file(ort_attentionConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/ort_attentionConfigVersion.cmake DESTINATION ${package_folder})
install(FILES custom_ops/include/ort_attention.h DESTINATION include)
install(FILES LICENSE NOTICE DESTINATION share/doc/ort_attention)
