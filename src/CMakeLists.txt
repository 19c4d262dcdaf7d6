# The same bits on every target need every operation rounded as it is written.
add_library(halfstep_internal INTERFACE)
target_include_directories(halfstep_internal INTERFACE ${PROJECT_SOURCE_DIR}/include
                                                       ${CMAKE_CURRENT_SOURCE_DIR})
target_compile_options(halfstep_internal INTERFACE
  "$<$<COMPILE_LANGUAGE:C>:-fno-fast-math;-ffp-contract=off;-fno-math-errno>")

file(GLOB sources CONFIGURE_DEPENDS cpu/*.c diagnosis/*.c init/*.c step/*.c)
list(FILTER sources EXCLUDE REGEX "/cpu/kernels\\.c$")
add_library(halfstep_objects OBJECT ${sources})
target_link_libraries(halfstep_objects PRIVATE halfstep_internal)
set(objects $<TARGET_OBJECTS:halfstep_objects>)

# Only kernels.c gets an instruction set's flags, so one binary runs on any CPU of its family.
macro(add_cpu_target name)
  string(TOUPPER ${name} upper_name)
  add_library(halfstep_${name} OBJECT cpu/kernels.c)
  target_link_libraries(halfstep_${name} PRIVATE halfstep_internal)
  target_compile_definitions(halfstep_${name} PRIVATE TARGET=${name} LANES_${upper_name})
  # GCC interleaves independent vectors only when asked, and a division's latency needs it.
  target_compile_options(halfstep_${name} PRIVATE ${ARGN}
    "$<$<C_COMPILER_ID:GNU>:-fschedule-insns;-fsched-pressure>")
  list(APPEND objects $<TARGET_OBJECTS:halfstep_${name}>)
endmacro()

include(CheckSymbolExists)
check_symbol_exists(__x86_64__ "" HALFSTEP_X86_64)
check_symbol_exists(__aarch64__ "" HALFSTEP_AARCH64)
add_cpu_target(portable)
if(HALFSTEP_X86_64)
  add_cpu_target(avx2 -mavx2 -mf16c -mfma)
  add_cpu_target(avx512 -mavx512f -mavx512dq -mavx512bw -mavx512vl -mf16c -mfma)
elseif(HALFSTEP_AARCH64)
  add_cpu_target(neon)
endif()

add_library(halfstep SHARED ${objects})
add_library(halfstep_static STATIC ${objects})
set_target_properties(halfstep PROPERTIES VERSION ${PROJECT_VERSION} SOVERSION 0)
set_target_properties(halfstep_static PROPERTIES OUTPUT_NAME halfstep EXPORT_NAME static)
foreach(library halfstep halfstep_static)
  target_include_directories(${library} PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
  target_link_libraries(${library} PRIVATE Threads::Threads m ${CMAKE_DL_LIBS})
endforeach()
add_library(halfstep::halfstep ALIAS halfstep)
add_library(halfstep::static ALIAS halfstep_static)

add_subdirectory(cuda)
