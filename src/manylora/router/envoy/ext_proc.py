"""The messages of `ext_proc.proto`, read from its compiled form so that users need no compiler.

Unlike generated Python, a descriptor set is tied to no version of protobuf.
"""

from importlib.resources import files
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, struct_pb2

SERVICE = "envoy.service.ext_proc.v3.ExternalProcessor"

# How Envoy sends a body.
BUFFERED = 2
FULL_DUPLEX_STREAMED = 4

# What to do with a header that is already there.
OVERWRITE = 2


def _load_messages() -> dict[str, Any]:
    compiled = (files("manylora.router.envoy") / "ext_proc.binpb").read_bytes()
    [schema] = descriptor_pb2.FileDescriptorSet.FromString(compiled).file
    pool = descriptor_pool.DescriptorPool()
    pool.AddSerializedFile(struct_pb2.DESCRIPTOR.serialized_pb)
    pool.Add(schema)
    return message_factory.GetMessageClassesForFiles([schema.name], pool)


_MESSAGES = _load_messages()
ProcessingRequest = _MESSAGES["manylora.ext_proc.ProcessingRequest"]
ProcessingResponse = _MESSAGES["manylora.ext_proc.ProcessingResponse"]
