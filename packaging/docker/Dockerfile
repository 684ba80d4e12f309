# From the repository's root: docker build -f packaging/docker/Dockerfile -t penstock .
FROM rust:1.95-bookworm AS build
WORKDIR /source
COPY . .
RUN cargo build --locked --release && strip target/release/penstock

FROM debian:bookworm-slim
RUN useradd --system --uid 900 --user-group penstock && install -d -o penstock -g penstock /var/lib/penstock
COPY --from=build /source/target/release/penstock /usr/bin/penstock
USER penstock
ENV KAFKA_LOG_DIRS=/var/lib/penstock \
    KAFKA_LISTENERS=PLAINTEXT://:9092 \
    KAFKA_ADVERTISED_LISTENERS=PLAINTEXT://localhost:9092 \
    KAFKA_HTTP_LISTENER=:9644
VOLUME /var/lib/penstock
EXPOSE 9092 9644
ENTRYPOINT ["penstock"]
CMD ["start"]
