find_program(FLATC flatc REQUIRED)
find_path(FLATBUFFERS_INCLUDE_DIR flatbuffers/flatbuffers.h REQUIRED)

# Makes the header-only target bitfold_<name>_schema from <name>.fbs. Other arguments go to flatc.
function(bitfold_flatbuffers_schema name)
  set(header ${CMAKE_CURRENT_BINARY_DIR}/${name}_generated.h)
  add_custom_command(
    OUTPUT ${header}
    COMMAND ${FLATC} --cpp --scoped-enums ${ARGN} -o ${CMAKE_CURRENT_BINARY_DIR} ${CMAKE_CURRENT_SOURCE_DIR}/${name}.fbs
    DEPENDS ${name}.fbs operators.fbs)
  add_library(bitfold_${name}_schema INTERFACE ${header})
  target_include_directories(bitfold_${name}_schema INTERFACE $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}>)
  target_include_directories(bitfold_${name}_schema SYSTEM INTERFACE $<BUILD_INTERFACE:${PROJECT_BINARY_DIR}>)
endfunction()

bitfold_flatbuffers_schema(operators --gen-object-api --reflect-types)
bitfold_flatbuffers_schema(model)

if(BITFOLD_RUNTIME_ONLY)
  return()
endif()

bitfold_flatbuffers_schema(mnn --gen-object-api)

find_package(Protobuf REQUIRED)

# Makes the library bitfold_<name>_schema from <name>.proto.
function(bitfold_protobuf_schema name)
  protobuf_generate_cpp(source header ${name}.proto)
  add_library(bitfold_${name}_schema STATIC ${source} ${header})
  target_include_directories(bitfold_${name}_schema SYSTEM PUBLIC ${PROJECT_BINARY_DIR})
  target_link_libraries(bitfold_${name}_schema PUBLIC protobuf::libprotobuf-lite)
endfunction()

bitfold_protobuf_schema(onnx)
bitfold_protobuf_schema(paddle)
bitfold_protobuf_schema(mindspore)
