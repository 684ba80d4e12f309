# From the repository's root: docker build -f packaging/docker/Dockerfile -t penstock .
FROM docker.io/library/rust:1.95-bookworm AS build
WORKDIR /source
COPY . .
RUN cargo build --locked --release && packaging/docker/collect-files target/release/penstock /image

# The user and /var/lib/kafka/data are those of Apache's image, so that its volumes and secrets fit.
FROM scratch
COPY --from=build /image/system/ /
COPY --from=build --chown=1000:0 /image/volumes/ /var/lib/
USER 1000:1000
ENV PATH=/usr/bin KAFKA_HTTP_LISTENER=:9644
VOLUME /var/lib/penstock
EXPOSE 9092 9644
HEALTHCHECK --interval=5s --timeout=10s --start-period=60s CMD ["penstock", "ready"]
CMD ["/etc/kafka/docker/run"]
