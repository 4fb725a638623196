cmake_minimum_required(VERSION 3.18)
project(kvflow LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
option(KVFLOW_WERROR "Treat compiler warnings as errors" OFF)
set(KVFLOW_SANITIZE "" CACHE STRING "A value for -fsanitize, such as address,undefined")

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS */*.cpp)
nanobind_add_module(_native NOMINSIZE NB_SUPPRESS_WARNINGS ${sources})
# The books call one another once per page, across files.
include(CheckIPOSupported)
check_ipo_supported(RESULT can_inline_across_files LANGUAGES CXX)
if(can_inline_across_files AND CMAKE_BUILD_TYPE STREQUAL Release AND NOT KVFLOW_SANITIZE)
  set_property(TARGET _native PROPERTY INTERPROCEDURAL_OPTIMIZATION ON)
endif()
target_include_directories(_native PRIVATE ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(_native PRIVATE Threads::Threads)
target_compile_options(_native PRIVATE -Wall -Wextra $<$<BOOL:${KVFLOW_WERROR}>:-Werror>)
if(KVFLOW_SANITIZE)
  target_compile_options(_native PRIVATE -fsanitize=${KVFLOW_SANITIZE} -fno-sanitize-recover=all
                                         -fno-omit-frame-pointer -g -O1 -D_GLIBCXX_ASSERTIONS)
  target_link_options(_native PRIVATE -fsanitize=${KVFLOW_SANITIZE})
endif()

install(TARGETS _native LIBRARY DESTINATION kvflow)
# pytest imports its plugins at every start. Outside the package, this one loads none of kvflow.
install(FILES ../kvflow/testing/plugin.py DESTINATION . RENAME pytest_kvflow.py)
