services:
  orders:
    build:
      context: .
      args:
        CUSTOMER: ${SAMPLE_METADATA_CUSTOMER}
    healthcheck:
      test: [CMD, bash, -c, "exec 3<>/dev/tcp/127.0.0.1/8000"]
    networks: [inside]
  shell:
    x-default: true
    image: python:3.12-slim
    command: tail -f /dev/null
    init: true
    depends_on:
      orders:
        condition: service_healthy
    networks: [inside]
networks:
  inside:
    internal: true
