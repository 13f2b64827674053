# The optional native module. If this fails, pyproject.toml has the install go on without it.
cmake_minimum_required(VERSION 3.20...3.31)
project(mlx_expert_pager LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
# Most of the code only joins things up, and compiles far sooner so. The hot files ask for more.
set(CMAKE_CXX_FLAGS_RELEASE "-O1 -DNDEBUG")

find_package(Threads REQUIRED)
find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)

function(ask_python result code)
  execute_process(
    COMMAND ${Python_EXECUTABLE} -c "from importlib.metadata import *; print(${code})"
    OUTPUT_VARIABLE answer OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
  set(${result} "${answer}" PARENT_SCOPE)
endfunction()

ask_python(nanobind_ROOT "distribution('nanobind').locate_file('nanobind/cmake')")
find_package(nanobind CONFIG REQUIRED)

# MLX's own CMake package would demand the CUDA toolkit and cuDNN wherever MLX is its CUDA build.
ask_python(mlx_folder "distribution('mlx').locate_file('mlx')")
ask_python(mlx_version "version('mlx')")
find_library(MLX_LIBRARY mlx PATHS ${mlx_folder}/lib NO_DEFAULT_PATH REQUIRED)

set(native ${PROJECT_SOURCE_DIR}/mlx_expert_pager/native)
nanobind_add_module(
  _native NB_STATIC NOMINSIZE NOSTRIP NB_SUPPRESS_WARNINGS NB_DOMAIN mlx # Shares MLX's Python types.
  ${native}/bindings.cpp ${native}/pager_bindings.cpp ${native}/primitive.cpp
  ${native}/pager/checksum.cpp)
set_source_files_properties(${native}/pager/checksum.cpp PROPERTIES COMPILE_OPTIONS -O3)
target_include_directories(_native SYSTEM PRIVATE ${mlx_folder}/include)
target_link_libraries(_native PRIVATE ${MLX_LIBRARY} Threads::Threads)
target_compile_definitions(_native PRIVATE MEP_MLX_VERSION="${mlx_version}")
# For the second, see `fma` in kernels/simd.h.
target_compile_options(_native PRIVATE -fno-strict-aliasing -ffp-contract=off)

# kernels.cpp, compiled once more with these flags.
function(add_kernels name)
  set(source ${PROJECT_BINARY_DIR}/${name}.cpp)
  file(CONFIGURE OUTPUT ${source} CONTENT "#include \"${native}/kernels/kernels.cpp\"  // NOLINT\n")
  set_source_files_properties(${source} PROPERTIES COMPILE_OPTIONS "-O2;${ARGN}")
  target_sources(_native PRIVATE ${source})
endfunction()

# A Mac computes on Metal, so it gets the pager alone.
if(APPLE)
  set_target_properties(_native PROPERTIES INSTALL_RPATH @loader_path/../../mlx/lib)
else()
  target_compile_definitions(_native PRIVATE MEP_CUDA)
  option(MEP_CPU_KERNELS "Build the fast CPU kernels" ON)
endif()

if(MEP_CPU_KERNELS)
  target_compile_definitions(_native PRIVATE MEP_CPU_KERNELS)
  target_sources(
    _native PRIVATE ${native}/ops.cpp ${native}/ops_bindings.cpp ${native}/kernels/threads.cpp)
  # Slowest first: where objects define the same inline function, the linker keeps the first.
  if(CMAKE_SYSTEM_PROCESSOR STREQUAL x86_64)
    add_kernels(avx2 -mavx2 -mfma -mf16c)
    add_kernels(avx512 -mavx512f -mavx512bw -mavx512vnni -mfma -mf16c)
  else()
    add_kernels(neon)
  endif()
endif()

install(TARGETS _native LIBRARY DESTINATION mlx_expert_pager/native)
