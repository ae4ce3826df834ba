cmake_minimum_required(VERSION 3.25)
project(Ferrule VERSION 0.3.0 DESCRIPTION "PyTorch custom operators in plain C" LANGUAGES C)

if(SKBUILD)
  set(standalone OFF)
  set(CMAKE_INSTALL_LIBDIR lib)
else()
  set(standalone ON)
endif()
option(FERRULE_STANDALONE "Build ferrule.pc and the C tests" ${standalone})
option(FERRULE_WERROR "Treat warnings as errors" OFF)
option(FERRULE_SANITIZE "Build with AddressSanitizer and UndefinedBehaviorSanitizer" OFF)
set(FERRULEC "" CACHE FILEPATH "A ferrulec that runs on this machine; needed when cross-compiling")
set(FERRULE_BUILT_OPS "" CACHE PATH "Another build's builtin_ops folder, to use instead of compiling ops/ again")

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_C_STANDARD 11)
set(CMAKE_C_VISIBILITY_PRESET hidden)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
include(GNUInstallDirs)
include(CMakePackageConfigHelpers)
find_package(Threads REQUIRED)

add_compile_options(-Wall -Wextra -Wpedantic -Wshadow -Wstrict-prototypes -Wmissing-prototypes -Wvla)
if(FERRULE_WERROR)
  add_compile_options(-Werror)
endif()
if(FERRULE_SANITIZE)
  add_compile_options(-g -fsanitize=address,undefined -fno-sanitize-recover=all -fno-omit-frame-pointer)
  add_link_options(-fsanitize=address,undefined)
  add_compile_definitions(FR_QUICK_BUILD)
  # These two are very long, and their speed does not matter here.
  set_source_files_properties(src/hosts/torch/trampolines.c ${PROJECT_BINARY_DIR}/builtin_ops/ferrule_glue.c
                              PROPERTIES COMPILE_OPTIONS -O0)
  # A sanitizer finds nothing in code that cannot run.
  if(CMAKE_SYSTEM_PROCESSOR STREQUAL x86_64 AND NOT CMAKE_CROSSCOMPILING)
    include(CheckCSourceRuns)
    check_c_source_runs("int main(void) { return __builtin_cpu_supports(\"avx512f\") != 0; }" _ferrule_no_avx512)
    add_compile_definitions($<$<BOOL:${_ferrule_no_avx512}>:FR_NO_AVX512>)
  endif()
endif()

add_library(headers INTERFACE)
add_library(Ferrule::headers ALIAS headers)
target_include_directories(headers INTERFACE $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>
                                             $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)

include(cmake/Compiler.cmake)
include(cmake/FerruleLibrary.cmake)

function(add_objects target)
  list(TRANSFORM ARGN APPEND /*.c)
  file(GLOB sources CONFIGURE_DEPENDS ${ARGN})
  add_library(${target} OBJECT ${sources})
  set_target_properties(${target} PROPERTIES POSITION_INDEPENDENT_CODE ON)
  target_link_libraries(${target} PRIVATE headers)
endfunction()

function(add_shared_library target name)
  list(TRANSFORM ARGN REPLACE ".+" "$<TARGET_OBJECTS:\\0>")
  add_library(${target} SHARED ${ARGN})
  add_library(Ferrule::${target} ALIAS ${target})
  set_target_properties(${target} PROPERTIES OUTPUT_NAME ${name} INSTALL_RPATH $ORIGIN)
  # A wheel cannot hold the symbolic links of a versioned library.
  if(NOT SKBUILD)
    set_target_properties(${target} PROPERTIES SOVERSION 1)
  endif()
  target_link_libraries(${target} PUBLIC headers PRIVATE Threads::Threads ${CMAKE_DL_LIBS} m)
  # Threads and frameworks run its code after a dlclose.
  target_link_options(${target} PRIVATE LINKER:-z,nodelete LINKER:--as-needed)
  install(TARGETS ${target} EXPORT FerruleTargets)
endfunction()

add_objects(runtime_objects src/runtime src/program src/hosts/standalone)
add_objects(engine_objects src/engine)
add_objects(common_objects src/hosts/common)
add_objects(torch_objects src/hosts/torch)
add_objects(hosts_objects src/hosts/dlpack src/hosts/node src/hosts/onnx src/hosts/xla)
# PyTorch raises by unwinding through the bridge's frames.
target_compile_options(torch_objects PRIVATE -fexceptions)
# A trampoline only jumps, so it has no frame. Their unwind tables would be 100 kB in every bundle.
if(NOT FERRULE_SANITIZE)
  set_source_files_properties(src/hosts/torch/trampolines.c PROPERTIES COMPILE_OPTIONS
                              "-Os;-foptimize-sibling-calls;-fno-exceptions;-fno-unwind-tables;-fno-asynchronous-unwind-tables")
endif()

add_shared_library(runtime ferrule runtime_objects engine_objects)
add_shared_library(torch_bridge ferrule_torch torch_objects common_objects)
add_shared_library(hosts ferrule_hosts hosts_objects common_objects)
target_link_libraries(torch_bridge PUBLIC runtime)
target_link_libraries(hosts PUBLIC runtime)

# All three in one, less the engine, for a bundle. It keeps to its own functions, whatever other Ferrule the process has.
add_shared_library(bundle ferrule_bundle runtime_objects torch_objects hosts_objects common_objects)
target_link_options(bundle PRIVATE LINKER:-Bsymbolic)

# Linked into each library that is built for the simulated device. Sanitizers cannot follow its fibers' stacks.
file(GLOB simulator_sources CONFIGURE_DEPENDS src/simulator/*.c)
add_library(simulator STATIC ${simulator_sources})
set_target_properties(simulator PROPERTIES OUTPUT_NAME ferrule_simulator POSITION_INDEPENDENT_CODE ON)
target_link_libraries(simulator PRIVATE headers)
target_compile_options(simulator PRIVATE -fno-sanitize=all)
install(TARGETS simulator)

set(ops_destination ${CMAKE_INSTALL_LIBDIR}/ferrule/ops)
if(FERRULE_BUILT_OPS)
  add_library(builtin_ops SHARED IMPORTED)
  set_target_properties(builtin_ops PROPERTIES IMPORTED_LOCATION ${FERRULE_BUILT_OPS}/libferrule_ops.so
                                               INTERFACE_COMPILE_OPTIONS -iquote${FERRULE_BUILT_OPS}
                                               INTERFACE_LINK_LIBRARIES headers)
  install(DIRECTORY ${FERRULE_BUILT_OPS}/ DESTINATION ${ops_destination} REGEX "(_glue\\.c|/ferrule\\.h)$" EXCLUDE)
else()
  ferrule_add_library(builtin_ops MANIFEST ops/ops.yaml DESTINATION ${ops_destination})
endif()
# For builtins.h.
install(FILES $<TARGET_FILE_DIR:builtin_ops>/ferrule_calls.h DESTINATION ${CMAKE_INSTALL_INCLUDEDIR}/ferrule)

if(FERRULE_STANDALONE)
  file(RELATIVE_PATH pkgconfig_to_include ${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig ${CMAKE_INSTALL_FULL_INCLUDEDIR})
  configure_file(cmake/ferrule.pc.in ferrule.pc @ONLY)
  install(FILES ${PROJECT_BINARY_DIR}/ferrule.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
  enable_testing()
  add_subdirectory(tests/c)
endif()

set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/Ferrule)
configure_package_config_file(cmake/FerruleConfig.cmake.in FerruleConfig.cmake
                              INSTALL_DESTINATION ${package_folder} PATH_VARS CMAKE_INSTALL_BINDIR)
write_basic_package_version_file(FerruleConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(TARGETS headers EXPORT FerruleTargets)
install(EXPORT FerruleTargets NAMESPACE Ferrule:: DESTINATION ${package_folder})
install(FILES ${PROJECT_BINARY_DIR}/FerruleConfig.cmake ${PROJECT_BINARY_DIR}/FerruleConfigVersion.cmake
              cmake/FerruleLibrary.cmake cmake/FerruleKeepApart.cmake DESTINATION ${package_folder})
install(DIRECTORY include/ferrule TYPE INCLUDE)
# Each bundle takes a copy.
install(FILES LICENSE DESTINATION share/licenses/ferrule)
# The built-in CUDA kernels ship as source, so that neither building nor installing Ferrule needs nvcc.
install(DIRECTORY ops DESTINATION ${CMAKE_INSTALL_DATADIR}/ferrule FILES_MATCHING REGEX "\\.(yaml|cu|cuh|h)$" PATTERN __pycache__ EXCLUDE)
