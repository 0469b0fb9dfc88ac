# From the top of the checkout: docker build -f deploy/Dockerfile -t tidings .
FROM rust:1-bookworm AS build
WORKDIR /source
COPY . .
RUN cargo install --locked --path cli --root /usr/local

FROM debian:bookworm-slim
COPY --from=build /usr/local/bin/tidings /usr/local/bin/
RUN useradd --uid 7400 --home-dir /var/lib/tidings tidings \
    && install -d -m 700 -o tidings /var/lib/tidings /var/lib/tidings-join
USER 7400
VOLUME /var/lib/tidings
ENV TIDINGS_CONTEXT=/var/lib/tidings/node/context.toml
# Nodes and library clients use port 7400, by UDP or else by TCP. HTTPS is on 7443, and MQTT over TLS on 8883.
EXPOSE 7400/udp 7400/tcp 7443 8883
ENTRYPOINT ["tidings"]
CMD ["serve", "--dir", "/var/lib/tidings/node"]
