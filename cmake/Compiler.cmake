# Builds ferrulec. Sets FERRULE_PLANNER, which runs while configuring, and FERRULE_GENERATOR, which runs
# while building.
if(FERRULEC)
  set(FERRULE_PLANNER ${FERRULEC})
  set(FERRULE_GENERATOR ${FERRULEC})
  return()
elseif(CMAKE_CROSSCOMPILING)
  message(FATAL_ERROR "Build Ferrule for this machine first, and pass -DFERRULEC=<that build>/ferrulec")
endif()

find_path(YAML_INCLUDE_DIR yaml.h)
find_library(YAML_LIBRARY NAMES libyaml.a yaml)
if(NOT YAML_INCLUDE_DIR OR NOT YAML_LIBRARY)
  message(FATAL_ERROR "libyaml's headers are missing. Install libyaml-dev (Debian, Ubuntu) or libyaml-devel (Fedora).")
endif()

file(GLOB compiler_sources CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/src/compiler/*.c)
add_executable(ferrulec ${compiler_sources})
target_include_directories(ferrulec SYSTEM PRIVATE ${YAML_INCLUDE_DIR})
target_link_libraries(ferrulec PRIVATE headers ${YAML_LIBRARY})
target_compile_definitions(ferrulec PRIVATE FERRULE_VERSION="${PROJECT_VERSION}")
install(TARGETS ferrulec)
if(SKBUILD)
  install(TARGETS ferrulec DESTINATION ${SKBUILD_SCRIPTS_DIR})
endif()
set(FERRULE_GENERATOR ferrulec)

# libyaml's licence asks that its notice go wherever its code does. Systems that have libyaml.a keep one here.
if(YAML_LIBRARY MATCHES "\\.a$")
  find_file(YAML_NOTICE NAMES copyright License LICENSE NO_DEFAULT_PATH PATHS ${YAML_INCLUDE_DIR}/../share
            PATH_SUFFIXES doc/libyaml-dev licenses/libyaml)
  if(YAML_NOTICE)
    file(REAL_PATH ${YAML_NOTICE} notice)
    install(FILES ${notice} DESTINATION share/licenses/ferrule RENAME libyaml.txt)
  else()
    message(WARNING "libyaml's licence was not found. Before you publish this build, name it with -DYAML_NOTICE=FILE.")
  endif()
endif()

# A manifest lists its own sources, which CMake must know before anything is built.
set(FERRULE_PLANNER ${PROJECT_BINARY_DIR}/ferrulec-bootstrap)
foreach(source IN LISTS compiler_sources)
  if(${source} IS_NEWER_THAN ${FERRULE_PLANNER})
    try_compile(built SOURCES ${compiler_sources} NO_CACHE
                CMAKE_FLAGS "-DINCLUDE_DIRECTORIES=${PROJECT_SOURCE_DIR}/include;${YAML_INCLUDE_DIR}"
                LINK_LIBRARIES ${YAML_LIBRARY}
                COPY_FILE ${FERRULE_PLANNER} OUTPUT_VARIABLE log)
    if(NOT built)
      message(FATAL_ERROR "Cannot build ferrulec:\n${log}")
    endif()
    break()
  endif()
endforeach()
