# Three images, built from the root of a checkout. TARGET is server, worker or worker-cuda:
#
#   docker build -f deploy/containers/Dockerfile --target TARGET -t regatta-TARGET:0.1.0 .

FROM debian:12-slim AS source
RUN apt-get update && apt-get install -y --no-install-recommends ca-certificates curl
WORKDIR /src
COPY . .

FROM source AS cpu-build
RUN ./dev build \
 && .env/bin/cmake --install build --prefix /out/server --component server \
 && .env/bin/cmake --install build --prefix /out/worker --component worker

FROM source AS cuda-build
RUN ./dev build --cuda \
 && .env-cuda/bin/cmake --install build-cuda --prefix /out/worker --component worker

FROM debian:12-slim AS base
# A new Docker volume takes its owner from the folder that it is mounted on.
RUN groupadd --gid 10001 regatta \
 && useradd --uid 10001 --gid 10001 --no-create-home --home-dir /var/cache/regatta regatta \
 && install -d -o 10001 -g 10001 /var/lib/regatta /var/cache/regatta /etc/regatta/credentials /data
ENV PATH=/opt/regatta/bin:/usr/bin:/bin HOME=/var/cache/regatta

FROM base AS worker-base
RUN apt-get update && apt-get install -y --no-install-recommends ca-certificates \
 && rm -rf /var/lib/apt/lists/*
ENV REGATTA_STATE_DIR=/var/lib/regatta/worker REGATTA_DATA_DIR=/data
USER 10001:10001
EXPOSE 29531
CMD ["worker"]

# The coordinator, its client commands and the lighthouse. It has no LibTorch.
FROM base AS server
COPY --from=cpu-build /out/server /opt/regatta
ENV REGATTA_STATE_DIR=/var/lib/regatta/coordinator
USER 10001:10001
EXPOSE 29510 29511 29520 29521
CMD ["coordinator", "serve"]

# The image has CUDA's libraries, and the container's runtime adds the driver. GKE puts that
# outside the loader's path.
FROM worker-base AS worker-cuda
COPY --from=cuda-build /out/worker /opt/regatta
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility LD_LIBRARY_PATH=/usr/local/nvidia/lib64

FROM worker-base AS worker
COPY --from=cpu-build /out/worker /opt/regatta
