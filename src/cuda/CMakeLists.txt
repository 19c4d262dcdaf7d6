# libhalfstep_cuda.so. Only kernels.cu needs nvcc; the launch code is C.
file(GLOB launch_sources CONFIGURE_DEPENDS *.c)
set(HALFSTEP_LAUNCH_SOURCES ${launch_sources} CACHE INTERNAL "")

find_program(HALFSTEP_NVCC nvcc HINTS ENV CUDA_HOME ENV CUDA_PATH PATH_SUFFIXES bin)
set(release 0)
if(HALFSTEP_NVCC AND CMAKE_SYSTEM_NAME STREQUAL Linux AND NOT CMAKE_CROSSCOMPILING)
  execute_process(COMMAND ${HALFSTEP_NVCC} --version OUTPUT_VARIABLE banner ERROR_QUIET)
  if(banner MATCHES "release ([0-9]+)")
    set(release ${CMAKE_MATCH_1})
  endif()
endif()
set(usable OFF)
if(release GREATER_EQUAL 12)
  set(usable ON)
endif()
# The tests build many trees, and ask for the plug-in in one.
set(wanted ${usable})
if(BUILD_TESTING)
  set(wanted OFF)
endif()
option(HALFSTEP_CUDA "Build the CUDA plug-in, which needs nvcc 12 or newer" ${wanted})
set(HALFSTEP_CUDA_ARCHITECTURES "80;90;100" CACHE STRING "GPUs that get machine code")
if(NOT HALFSTEP_CUDA)
  message(STATUS "halfstep: no CUDA plug-in (HALFSTEP_CUDA is off; it needs nvcc 12 or newer)")
  return()
elseif(NOT usable)
  message(FATAL_ERROR "HALFSTEP_CUDA needs Linux and nvcc 12 or newer. "
                      "Put nvcc on the PATH, or pass -DHALFSTEP_CUDA=OFF.")
endif()

get_filename_component(toolkit ${HALFSTEP_NVCC} REALPATH)
get_filename_component(toolkit ${toolkit}/../.. ABSOLUTE)
file(GLOB targets ${toolkit}/targets/*)
find_path(HALFSTEP_CUDA_INCLUDE cuda_runtime_api.h REQUIRED
          HINTS ${toolkit} ${targets} PATH_SUFFIXES include)
find_library(HALFSTEP_CUDART cudart_static REQUIRED
             HINTS ${toolkit} ${targets} PATH_SUFFIXES lib64 lib)

# All machine code comes from one PTX, for the oldest GPU that nvcc knows. So the source is compiled
# once, and an audit of that PTX covers every GPU.
execute_process(COMMAND ${HALFSTEP_NVCC} --list-gpu-code OUTPUT_VARIABLE known)
string(REGEX MATCHALL "[0-9]+" known "${known}")
list(SORT known COMPARE NATURAL)
list(GET known 0 oldest)
set(codes compute_${oldest})
foreach(architecture IN LISTS HALFSTEP_CUDA_ARCHITECTURES)
  if(architecture IN_LIST known)
    string(APPEND codes ,sm_${architecture})
  else()
    message(STATUS "halfstep: this nvcc has no sm_${architecture}; such a GPU will compile the PTX")
  endif()
endforeach()

if(HALFSTEP_WERROR)
  set(strict -Werror=all-warnings -Xptxas=--warn-on-spills,--warn-on-local-memory-usage,-Werror)
endif()
file(GLOB headers CONFIGURE_DEPENDS *.h ../formats/*.h ../kernel/*.h ../rules/*.h)
file(MAKE_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}/kept)
add_custom_command(OUTPUT kernels.o
  COMMAND ${HALFSTEP_NVCC} -std=c++17 -O2 --fmad=false --ftz=false --prec-div=true --prec-sqrt=true
          -arch=compute_${oldest} -code=${codes} ${strict}
          -Xcompiler=-fPIC,-fno-exceptions,-fno-threadsafe-statics --keep --keep-dir=kept
          -I${PROJECT_SOURCE_DIR}/include -I${PROJECT_SOURCE_DIR}/src
          -c ${CMAKE_CURRENT_SOURCE_DIR}/kernels.cu -o kernels.o
  DEPENDS kernels.cu ${headers} ../lanes/cuda.h ../lanes/inline.h ../lanes/lanes.h ../lanes/warp.h
          ${PROJECT_SOURCE_DIR}/include/halfstep.h
  COMMENT "Compiling the CUDA kernels for ${codes}" VERBATIM)

add_library(halfstep_cuda MODULE ${launch_sources} ${CMAKE_CURRENT_BINARY_DIR}/kernels.o)
target_include_directories(halfstep_cuda SYSTEM PRIVATE ${HALFSTEP_CUDA_INCLUDE})
target_compile_definitions(halfstep_cuda PRIVATE OLDEST_ARCHITECTURE=${oldest})
target_link_libraries(halfstep_cuda PRIVATE halfstep_internal ${HALFSTEP_CUDART} Threads::Threads
                                            m rt ${CMAKE_DL_LIBS})
target_link_options(halfstep_cuda PRIVATE
                    LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
# Beside libhalfstep, which looks for it there.
set_target_properties(halfstep_cuda PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/src)

if(HALFSTEP_PYTHON)
  install(TARGETS halfstep_cuda LIBRARY DESTINATION halfstep)
else()
  include(GNUInstallDirs)
  install(TARGETS halfstep_cuda LIBRARY DESTINATION ${CMAKE_INSTALL_LIBDIR})
endif()
