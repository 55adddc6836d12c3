services:
  web:
    build: .
    image: ${REGISTRY}/shop-web
    environment:
      DATABASE_URL: postgresql://postgres@db/postgres
    depends_on:
      db: {condition: service_healthy}
      cache: {condition: service_healthy}
    networks: [front, back]
  db:
    image: ${REGISTRY}/shop-base
    user: postgres
    environment:
      PGDATA: /var/lib/postgresql/data
    command:
      - sh
      - -ec
      - |
        PATH=$$(echo /usr/lib/postgresql/*/bin):$$PATH
        [ -e $$PGDATA ] || { initdb --no-sync --auth=trust; echo 'host all all all trust' >>$$PGDATA/pg_hba.conf; }
        exec postgres -c listen_addresses='*' -c unix_socket_directories=/tmp
    stop_signal: SIGINT
    volumes: [database:/var/lib/postgresql]
    healthcheck: &often
      test: pg_isready -h 127.0.0.1
      interval: 2s
      retries: 60
    networks: [back]
  cache:
    image: ${REGISTRY}/shop-base
    command: redis-server --save '' --protected-mode no
    healthcheck:
      <<: *often
      test: [CMD, redis-cli, ping]
    networks: [back]
  visitor:
    image: ${REGISTRY}/shop-base
    command: sleep infinity
    networks: [front]
networks:
  front:
  back: {internal: true}
volumes:
  database:
