# Shortens the build of llama-cpp-python for the tests. CMake reads this at each of its projects.

# The Python package never loads llama.cpp's common library.
set(LLAMA_BUILD_COMMON OFF)

# All arithmetic is in ggml. The rest only loads files and builds graphs, and is slow to optimize.
if(PROJECT_NAME STREQUAL "ggml")
    unset(CMAKE_CXX_FLAGS_RELEASE)
elseif(NOT MSVC)
    set(CMAKE_CXX_FLAGS_RELEASE "-O0 -DNDEBUG")
endif()
