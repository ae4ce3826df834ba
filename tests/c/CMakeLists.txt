function(add_c_test name source)
  add_executable(${name} ${source} support.c trial.c)
  target_link_libraries(${name} PRIVATE standalone m ${ARGN})
  add_test(NAME ${name} COMMAND ${name})
endfunction()

ferrule_add_library(probe_ops MANIFEST probe/ops.yaml)

# The same kernels on sixteen lanes with byte dot products: AVX-512's shape, on any processor. They are plain C,
# so an emulated processor would add nothing.
if(NOT CMAKE_CROSSCOMPILING)
  block()
    set(CMAKE_SYSTEM_PROCESSOR generic)
    ferrule_add_library(wide_ops MANIFEST ${PROJECT_SOURCE_DIR}/ops/ops.yaml)
    ferrule_add_library(wide_probe_ops MANIFEST probe/ops.yaml)
  endblock()
  foreach(library wide_ops wide_probe_ops)
    target_compile_definitions(${library} PUBLIC FR_PORTABLE_WIDE PRIVATE FR_QUICK_BUILD)
    target_compile_options(${library} PRIVATE -Wno-psabi -O1)
  endforeach()
  set_source_files_properties(${CMAKE_CURRENT_BINARY_DIR}/wide_ops/ferrule_glue.c PROPERTIES COMPILE_OPTIONS -O0)
endif()

# <name>_test on every tier, and <name>_wide_test on sixteen lanes.
function(add_kernel_test name library wide_library)
  add_c_test(${name}_test ${name}_test.c ${library})
  if(TARGET ${wide_library})
    add_c_test(${name}_wide_test ${name}_test.c ${wide_library})
  endif()
endfunction()

add_kernel_test(attention builtin_ops wide_ops)
add_kernel_test(linear builtin_ops wide_ops)
add_kernel_test(operators builtin_ops wide_ops)
add_kernel_test(primitives builtin_ops wide_ops)
add_kernel_test(vec probe_ops wide_probe_ops)
add_c_test(call_test call_test.c probe_ops)
add_c_test(memory_test memory_test.c probe_ops)
add_c_test(hooks_test hooks_test.c probe_ops Threads::Threads)

add_executable(call_from_c ${PROJECT_SOURCE_DIR}/examples/call_from_c/main.c)
target_link_libraries(call_from_c PRIVATE builtin_ops standalone)
add_test(NAME call_from_c COMMAND call_from_c)
set_tests_properties(call_from_c PROPERTIES PASS_REGULAR_EXPRESSION
                     "1.537883 2.537883\n3.533913 4.533913\nrefused: attention: .*start_pos = 3")

# Each public header must compile alone.
file(GLOB headers RELATIVE ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/include/ferrule/*.h)
add_library(header_test OBJECT)
target_link_libraries(header_test PRIVATE headers)
foreach(header IN LISTS headers)
  file(CONFIGURE OUTPUT ${header}.c CONTENT "#include <${header}>\n")
  target_sources(header_test PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/${header}.c)
endforeach()

if(FERRULE_SANITIZE AND CMAKE_C_COMPILER_ID STREQUAL Clang AND NOT FERRULEC)
  list(FILTER compiler_sources EXCLUDE REGEX "/main\\.c$")
  add_executable(fuzz_compiler ../fuzz/fuzz_compiler.c ${compiler_sources})
  target_include_directories(fuzz_compiler PRIVATE ${PROJECT_SOURCE_DIR}/src/compiler)
  target_compile_options(fuzz_compiler PRIVATE -O1 -fsanitize=fuzzer)
  target_link_options(fuzz_compiler PRIVATE -fsanitize=fuzzer)
  target_link_libraries(fuzz_compiler PRIVATE headers ${YAML_LIBRARY})
endif()
