# UNTESTED: this image has never been built. From the root of the repository:
#
#   docker build -f examples/Dockerfile -t penstock .
#   docker run --gpus all -p 127.0.0.1:8080:8080 -v penstock:/cache penstock \
#       serve HuggingFaceTB/SmolLM2-135M-Instruct
#
# Without --gpus it runs on the CPU. For a much quicker build that has no GPU support, add
# --build-arg BUILDER=ubuntu:24.04 --build-arg GPU=none.
ARG BUILDER=nvidia/cuda:12.8.1-devel-ubuntu24.04

FROM ${BUILDER} AS build
ARG GPU=cuda
WORKDIR /source
COPY scripts/packages.sh scripts/
RUN scripts/packages.sh install build package
COPY . .
RUN make package CMAKE_FLAGS=-DPENSTOCK_GPU=${GPU}

FROM ubuntu:24.04
COPY --from=build /source/build-package/*.deb /tmp/
RUN apt-get update && apt-get install -y --no-install-recommends ca-certificates /tmp/*.deb \
    && rm -rf /tmp/*.deb /var/lib/apt/lists/* \
    && install -d -o nobody /cache
USER nobody
ENV XDG_CACHE_HOME=/cache PENSTOCK_HOST=0.0.0.0 NVIDIA_DRIVER_CAPABILITIES=compute,utility
EXPOSE 8080
ENTRYPOINT ["penstock"]
