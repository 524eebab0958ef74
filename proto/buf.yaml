version: v2
lint:
  use: [STANDARD, COMMENTS]
breaking:
  use: [FILE]
  # Ranks and a coordinator must be of one release, so only the admin service has to stay as it is.
  ignore: [gradsync/v1/observation.proto, gradsync/v1/operation.proto]
  # worker.proto is of that kind too, but the admin service uses its JobKey and Phase.
  ignore_only:
    FIELD_NO_DELETE: [gradsync/v1/worker.proto]
    MESSAGE_NO_DELETE: [gradsync/v1/worker.proto]
