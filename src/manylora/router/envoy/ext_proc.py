"""The few messages of Envoy's ext_proc protocol that the picker uses.

Only field numbers cross the wire, so a private schema is enough. The published bindings are not a
dependency because they overwrite files of other packages. Enums are declared as plain integers.
"""

from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, struct_pb2

SERVICE = "envoy.service.ext_proc.v3.ExternalProcessor"

NONE, STREAMED, BUFFERED, BUFFERED_PARTIAL, FULL_DUPLEX_STREAMED = range(5)
OVERWRITE = 2

# "*" marks a repeated field, and "|" a member of the message's oneof, which is named "kind".
_SCHEMA = {
    "ProcessingRequest": {
        2: "|HttpHeaders request_headers",
        3: "|HttpHeaders response_headers",
        4: "|HttpBody request_body",
        5: "|HttpBody response_body",
        6: "|Empty request_trailers",
        7: "|Empty response_trailers",
        8: "Metadata metadata_context",
        11: "ProtocolConfiguration protocol_config",
    },
    "ProcessingResponse": {
        1: "|Reply request_headers",
        2: "|Reply response_headers",
        3: "|Reply request_body",
        4: "|Reply response_body",
        5: "|Empty request_trailers",
        6: "|Empty response_trailers",
        7: "|ImmediateResponse immediate_response",
        8: "Struct dynamic_metadata",
    },
    "Empty": {},
    "ProtocolConfiguration": {1: "int32 request_body_mode", 2: "int32 response_body_mode"},
    "HttpHeaders": {1: "HeaderMap headers", 3: "bool end_of_stream"},
    "HeaderMap": {1: "*HeaderValue headers"},
    "HeaderValue": {1: "string key", 2: "bytes value", 3: "bytes raw_value"},
    "HeaderValueOption": {1: "HeaderValue header", 3: "int32 append_action"},
    "HttpBody": {1: "bytes body", 2: "bool end_of_stream"},
    "Reply": {1: "CommonResponse response"},
    "CommonResponse": {
        2: "HeaderMutation header_mutation",
        3: "BodyMutation body_mutation",
        5: "bool clear_route_cache",
    },
    "HeaderMutation": {1: "*HeaderValueOption set_headers"},
    "BodyMutation": {1: "bytes body", 3: "HttpBody streamed_response"},
    "ImmediateResponse": {1: "HttpStatus status", 2: "HeaderMutation headers", 3: "bytes body"},
    "HttpStatus": {1: "int32 code"},
    "Metadata": {1: "*MetadataEntry filter_metadata"},
    "MetadataEntry": {1: "string key", 2: "Struct value"},
}


def _build(*names: str) -> list[Any]:
    package, field_type = "manylora.ext_proc", descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(
        name="manylora/ext_proc.proto",
        package=package,
        syntax="proto3",
        dependency=[struct_pb2.DESCRIPTOR.name],
    )
    for message_name, fields in _SCHEMA.items():
        message = file.message_type.add(name=message_name)
        for number, declaration in fields.items():
            kind, name = declaration.lstrip("*|").split()
            label = (
                field_type.LABEL_REPEATED if declaration[0] == "*" else field_type.LABEL_OPTIONAL
            )
            field = message.field.add(name=name, number=number, label=label)
            if kind.islower():
                field.type = getattr(field_type, f"TYPE_{kind.upper()}")
            else:
                field.type = field_type.TYPE_MESSAGE
                field.type_name = (
                    ".google.protobuf.Struct" if kind == "Struct" else f".{package}.{kind}"
                )
            if declaration[0] == "|":
                field.oneof_index = 0
                if not message.oneof_decl:
                    message.oneof_decl.add(name="kind")
    pool = descriptor_pool.DescriptorPool()
    pool.AddSerializedFile(struct_pb2.DESCRIPTOR.serialized_pb)
    pool.Add(file)
    return [
        message_factory.GetMessageClass(pool.FindMessageTypeByName(f"{package}.{name}"))
        for name in names
    ]


ProcessingRequest, ProcessingResponse = _build("ProcessingRequest", "ProcessingResponse")
