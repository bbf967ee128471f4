cmake_minimum_required(VERSION 3.18)
project(vllm_accel LANGUAGES CXX)

option(ACCEL_SANITIZE "Build for testing, under ASan and UBSan" OFF)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
if(ACCEL_SANITIZE)
  add_compile_options(-O1 -fsanitize=address,undefined -fno-sanitize-recover=all)
  add_link_options(-fsanitize=address,undefined)
endif()

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
find_package(OpenMP)

nanobind_add_module(_native NOMINSIZE
  csrc/attention.cpp csrc/isa.cpp csrc/linear.cpp csrc/module.cpp csrc/rows.cpp csrc/team.cpp)
target_compile_options(_native PRIVATE -Wall -Wextra)
if(OpenMP_CXX_FOUND)
  target_link_libraries(_native PRIVATE OpenMP::OpenMP_CXX)
endif()

# One source, compiled once for each instruction set. csrc/isa.cpp chooses at run time.
function(add_isa name lanes)
  add_library(${name} OBJECT csrc/isa/table.cpp)
  target_compile_definitions(${name} PRIVATE ACCEL_ISA=${name} ACCEL_LANES=${lanes})
  target_compile_options(${name} PRIVATE -Wall -Wextra -Wno-psabi -ffp-contract=fast ${ARGN})
  target_link_libraries(_native PRIVATE ${name})
endfunction()

add_isa(portable 4)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_isa(avx2 8 -mavx2 -mfma -mf16c)
  if(ACCEL_SANITIZE)
    # Sixteen lanes from baseline instructions, so that any processor can test that width.
    add_isa(avx512 16)
    target_compile_definitions(_native PRIVATE ACCEL_EMULATED_AVX512)
  else()
    add_isa(avx512 16 -mavx512f -mfma -mf16c)
  endif()
  include(CheckCXXSourceCompiles)
  check_cxx_source_compiles(
    [[int main() { return __builtin_cpu_supports("avx512bf16") + __builtin_cpu_is("amdfam19h"); }]]
    HAS_BF16)
  if(HAS_BF16)
    add_isa(avx512_bf16 16 -mavx512f -mavx512bw -mavx512bf16 -mfma -mf16c)
    target_compile_definitions(_native PRIVATE ACCEL_AVX512_BF16)
  endif()
endif()

install(TARGETS _native LIBRARY DESTINATION vllm_accel/kernels/host)
