cmake_minimum_required(VERSION 3.22)
project(classify LANGUAGES CXX)

find_package(bitfold REQUIRED)
add_executable(classify classify.cc)
target_link_libraries(classify PRIVATE bitfold::runtime_min)
