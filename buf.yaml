version: v2
modules:
  - path: protos
    # These are other people's protocols.
    excludes: [protos/grpc, protos/torchft]
lint:
  use: [STANDARD]
  ignore_only:
    # It is not public, and what is stored carries a format version of its own.
    PACKAGE_VERSION_SUFFIX: [protos/regatta/internal]
breaking:
  # What a deployed client, a job file or a stored record would notice, in binary or in JSON.
  use: [WIRE_JSON]
  # These two are only ever binary, so their names may change. The fixtures test what is stored.
  ignore: [protos/regatta/internal/launch.proto, protos/regatta/internal/peer.proto]
