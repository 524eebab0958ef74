# No route out, and no port on the host.
networks:
  default:
    internal: true
