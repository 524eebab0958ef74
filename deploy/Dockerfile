# Builds the images of the coordinator and of two kinds of worker. From the repository's root:
#   docker build -f deploy/Dockerfile --target coordinator|cpp-worker|pytorch-worker .
ARG BASE=debian:12-slim
# The image to compile in. It must be the same release as BASE. Packages that it already has are not
# downloaded again.
ARG BUILD_BASE=${BASE}

FROM ${BUILD_BASE} AS sources
COPY deploy/image/install-packages /usr/local/bin/
COPY requirements/debian.txt /tmp/
RUN install-packages $(grep -v '^#' /tmp/debian.txt)
COPY . /src
WORKDIR /src

FROM sources AS build
RUN cmake -S . -B build -G Ninja -DGRADSYNC_CUDA=OFF \
 && cmake --build build --parallel "$(nproc)" \
 && cmake --install build --strip \
 && ldconfig \
 && cmake -S examples -B build/example -G Ninja -DCMAKE_BUILD_TYPE=Release \
 && cmake --build build/example \
 && deploy/image/collect /out/coordinator /usr/local/bin/gradsyncd /usr/local/bin/gradsyncctl \
 && deploy/image/collect /out/worker build/example/cpp_trainer

FROM ${BASE} AS runtime
RUN useradd --uid 10001 --user-group --create-home gradsync

FROM runtime AS coordinator
COPY --from=build /out/coordinator /usr/local
RUN ldconfig && install -d -m 700 -o gradsync -g gradsync /var/lib/gradsync
USER 10001:10001
ENV GRADSYNC_COORDINATOR=localhost:29470
VOLUME /var/lib/gradsync
EXPOSE 29470 29471
HEALTHCHECK --interval=5s --timeout=10s CMD ["gradsyncctl", "health"]
ENTRYPOINT ["gradsyncd", "--listen", "0.0.0.0:29470", "--data-dir", "/var/lib/gradsync"]

FROM runtime AS cpp-worker
COPY --from=build /out/worker /usr/local
RUN ldconfig
USER 10001:10001
ENTRYPOINT ["cpp_trainer"]

FROM sources AS wheel
# With CUDA=1, nvcc comes from PyPI and the wheel has the GPU transports.
ARG CUDA=
RUN install-packages python3-dev python3-venv \
 && python3 -m venv /opt/tools \
 && /opt/tools/bin/pip install --no-cache-dir --constraint requirements/dev.txt \
      --requirement requirements/wheel.txt \
 && if [ -n "$CUDA" ]; then \
      /opt/tools/bin/pip install --no-cache-dir \
        "$(sed -n 's/^cuda-toolkit==/cuda-toolkit[nvcc,cudart,cccl,crt,nvvm]==/p' requirements/dev.txt)" \
      && export CUDACXX="$(ls /opt/tools/lib/*/site-packages/nvidia/cu*/bin/nvcc)"; \
    fi \
 && export PATH="/opt/tools/bin:$PATH" CMAKE_BUILD_PARALLEL_LEVEL="$(nproc)" \
 && pip wheel --no-build-isolation --no-deps --wheel-dir /tmp/plain . \
 && auditwheel repair --wheel-dir dist /tmp/plain/*.whl

FROM runtime AS pytorch-worker
# Further arguments for pip, such as your script's packages.
ARG PIP_ARGUMENTS=scikit-learn
COPY deploy/image/install-packages /usr/local/bin/
COPY --from=wheel /src/dist /tmp/dist
RUN install-packages python3-venv \
 && python3 -m venv /opt/gradsync \
 && /opt/gradsync/bin/pip install --no-cache-dir /tmp/dist/*.whl ${PIP_ARGUMENTS}
ENV PATH=/opt/gradsync/bin:${PATH}
USER 10001:10001
WORKDIR /home/gradsync
ENTRYPOINT ["gradsync", "run"]
